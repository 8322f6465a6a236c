"""Freezing a call's arguments, and describing them for its key. Any process."""

import enum
import functools
import pathlib
import struct
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import xxhash

from stoker.compiler.graph.sources import Source
from stoker.compiler.lazy.values import PROXIES, LazyContainer, is_pending, materialise
from stoker.compiler.memo import records
from stoker.compiler.memo.calls import Frozen, Ref
from stoker.compiler.memo.results import size_of
from stoker.compiler.memo.tracked import Memory, Tracked

_ATOMS = {int, bool, str, type(None), type(...), range, type(pathlib.Path())}
_ATOMS |= {torch.dtype, torch.device, torch.Size, torch.memory_format}
"""The immutable classes whose `repr` tells all their values apart."""
_TYPES = {int, float, bool, complex, str, *np.sctypeDict.values()}
_MAX_ITEMS = 1024
_MAX_DEPTH = 6
_MAX_COPIED_BYTES = 64 << 20

COPIED_KINDS: set[type] = {np.ndarray, torch.Tensor}
"""The classes of the real objects that are keyed by their contents."""
FREEZERS: dict[type, Callable[[Any, "Inputs"], Any]] = {}
"""The functions that turn other classes of proxy into a `Frozen` or a `Tracked`, or None."""


class Unkeyable(Exception):
    """An argument has state that a key cannot cover."""


def constant_text(value: Any) -> str:
    """Describe an immutable value with its type, or raise `Unkeyable`."""
    kind = type(value)
    if kind is float:  # `repr` tells 1 from 1.0 and 0.0 from -0.0, but not one NaN from another
        return repr(value) if value == value else f"nan({struct.pack('<d', value).hex()})"
    if kind in _ATOMS or (kind is type and value in _TYPES):
        return repr(value)
    if kind is bytes:
        return f"bytes({xxhash.xxh3_128_hexdigest(value)})"
    if kind is slice:
        return f"slice({' '.join(map(constant_text, (value.start, value.stop, value.step)))})"
    if issubclass(kind, enum.Enum):
        return f"{kind.__module__}.{kind.__qualname__}({constant_text(value.value)})"
    if issubclass(kind, np.dtype) and value.kind in "biufc" and value.metadata is None:
        return f"dtype({value.str} {value.char})"
    if kind in _TYPES and issubclass(kind, (np.number, np.bool_, np.str_)):
        return f"{kind.__name__}({value.tobytes().hex()})"
    raise Unkeyable


class Inputs:
    """What the arguments of one call refer to. `takes_images` says that it copies any it gets."""

    def __init__(self, *, takes_images: bool, max_bytes: int = _MAX_COPIED_BYTES) -> None:
        self.takes_images, self._room = takes_images, max_bytes
        self.refs: list[Ref] = []
        self.memories: list[Memory] = []
        self.files: tuple[Frozen, ...] = ()
        self.own_sources: list[Source] = []
        """The files that the call gets itself, and not through another call's result."""
        self.copied: list[Any] = []
        """The real arrays, tensors and images."""
        self.is_too_big = False
        """Whether a real object was refused for its size."""

    def freeze_all(self, arguments: Any, keywords: Any) -> tuple[str, list[Any], dict[str, Any]]:
        """Return the text of the arguments, and copies of them that nothing else can change."""
        texts: list[str] = []
        try:
            positional = [self._freeze(x, texts, 0) for x in arguments]
            named = {}
            for name, value in keywords.items():
                named[name] = self._freeze(value, texts, 0)
                texts[-1] = f"{name}={texts[-1]}"
        except ValueError:
            raise Unkeyable from None
        return ", ".join(texts), positional, named

    def _freeze(self, value: Any, texts: list[str], depth: int) -> Any:
        kind = type(value)
        if kind is Tracked and value.value is None:
            return self._refer(value, texts)
        if kind is list or kind is tuple or kind is dict:
            return self._freeze_items(value, texts, depth + 1)
        if kind in PROXIES:
            return self._freeze(self._stand_for(value), texts, depth)
        if kind in COPIED_KINDS:
            value = self._copy(value)
        elif kind is not Frozen:
            texts.append(constant_text(value))
            return value
        if value.source is not None:
            self.files += (value,)
            self.own_sources.append(value.source)
        texts.append(value.text)
        return value

    def _refer(self, proxy: Tracked, texts: list[str]) -> Ref:
        memory, call = proxy.memory, proxy.call
        if memory not in self.memories:
            self.memories.append(memory)
            self.files += tuple(x for x in memory.version.files if x not in self.files)
        # A result may depend on whether two arguments share memory, so the memory has a number.
        texts.append(f"@{self.memories.index(memory)} {memory.version.key} {call.key}")
        self.refs.append(ref := Ref(call, memory.version))
        return ref

    def _stand_for(self, proxy: Any) -> Any:
        if not is_pending(proxy):
            return materialise(proxy)
        if type(proxy) is LazyContainer:
            return proxy.items
        freezer = FREEZERS.get(type(proxy))
        if freezer is None or (found := freezer(proxy, self)) is None:
            raise Unkeyable
        return found

    def _freeze_items(self, items: Any, texts: list[str], depth: int) -> Any:
        kind = type(items)
        if len(items) > _MAX_ITEMS or depth > _MAX_DEPTH:
            raise Unkeyable
        if kind is not dict and _ATOMS.issuperset(map(type, items)):
            texts.append(repr(items))
            return kind(items)
        own: list[str] = []
        values = [self._freeze(x, own, depth) for x in (items.values() if kind is dict else items)]
        if kind is dict:
            own += map(constant_text, items)
        texts.append(f"{kind.__name__}({', '.join(own)})")
        return dict(zip(items, values, strict=True)) if kind is dict else kind(values)

    def _copy(self, value: Any) -> Frozen:
        if (size := size_of(value)) > self._room:
            self.is_too_big = True
            raise Unkeyable
        self._room -= size
        self.copied.append(value)
        if len(self.copied) > 1:
            records.describe(self.copied)  # which refuses two that share memory
        record = b"".join(records.encode(value))
        text = f"copy({xxhash.xxh3_128_hexdigest(record)})"
        return Frozen(text, text, lambda: value, functools.partial(records.decode, record))


def signature(value: Any) -> Any:
    """Return what a site must get each time, for its frozen arguments not to be random.

    That is all but the contents of files, of text and of tracked values.
    """
    kind = type(value)
    if kind is Ref:
        return value.value.site, value.version.site
    if kind is Frozen:
        return value.recipe
    if kind is list or kind is tuple or kind is dict:
        return [*map(signature, value.values() if kind is dict else value)]
    return None if kind is str or kind is bytes else constant_text(value)
