"""Freezing a call's arguments, and describing them for its key. Any process."""

import contextlib
import enum
import functools
import pathlib
import struct
from collections.abc import Callable, Container
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import xxhash

from stoker.compiler.graph.sources import Source
from stoker.compiler.lazy.values import PROXIES, LazyContainer, is_pending, materialise
from stoker.compiler.memo import records
from stoker.compiler.memo.calls import Frozen, Ref
from stoker.compiler.memo.results import size_of
from stoker.compiler.memo.tracked import Memory, Tracked
from stoker.introspect.libraries import is_unpatched

if TYPE_CHECKING:
    from stoker.compiler.memo.keeping import Manifest

_ATOMS = {int, bool, str, type(None), type(...), range, type(pathlib.Path())}
_ATOMS |= {torch.dtype, torch.device, torch.Size, torch.memory_format}
"""The immutable classes whose `repr` tells all their values apart."""
_TYPES = {int, float, bool, complex, str, *np.sctypeDict.values()}
_REDUCTIONS = {id(x): x for x in (np.max, np.min, np.amax, np.amin, np.mean, np.median, np.sum)}
"""The functions that may be arguments, as in `power_to_db(x, ref=np.max)`."""
_BOUNDS = {int, type(None)}
_new_tuple = tuple.__new__  # several times quicker than a named tuple's own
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
    if kind is slice:
        bounds = value.start, value.stop, value.step
        is_plain = _BOUNDS.issuperset(map(type, bounds))
        return f"slice{bounds if is_plain else [*map(constant_text, bounds)]}"
    if kind is float:  # `repr` tells 1 from 1.0 and 0.0 from -0.0, but not one NaN from another
        return repr(value) if value == value else f"nan({struct.pack('<d', value).hex()})"
    if kind in _ATOMS or (kind is type and value in _TYPES):
        return repr(value)
    if kind is bytes:
        return f"bytes({xxhash.xxh3_128_hexdigest(value)})"
    if issubclass(kind, enum.Enum):
        return f"{kind.__module__}.{kind.__qualname__}({constant_text(value.value)})"
    if issubclass(kind, np.dtype) and value.kind in "biufc" and value.metadata is None:
        return f"dtype({value.str} {value.char})"
    if kind in _TYPES and issubclass(kind, (np.number, np.bool_, np.str_)):
        return f"{kind.__name__}({value.tobytes().hex()})"
    if id(value) in _REDUCTIONS and is_unpatched(value):
        return f"function({value.__name__})"
    raise Unkeyable


class Inputs:
    """What the arguments of one call refer to. `takes_images` says that it copies any it gets."""

    files: tuple[Frozen, ...] = ()
    own_sources: tuple[Source, ...] = ()
    """The files that the call gets itself, and not through another call's result."""
    _copies: tuple[Frozen, ...] = ()
    is_too_big = False
    """Whether a real object was refused for its size."""
    has_only_arrays = True
    """Whether all that is tracked or copied is a NumPy array."""
    has_handles = False
    manifest: "Manifest | None" = None
    """The manifest that the call would join, if it has an input that is new in this sample."""

    def __init__(self, *, takes_images: bool, max_bytes: int = _MAX_COPIED_BYTES) -> None:
        self.takes_images, self._room = takes_images, max_bytes
        self.refs: list[Ref] = []
        self.memories: list[Memory] = []
        self.copied: list[Any] = []
        """The real arrays, tensors and images."""

    def freeze_all(self, arguments: Any, keywords: Any) -> tuple[str, list[Any], dict[str, Any]]:
        """Return the text of the arguments, and copies of them that nothing else can change."""
        texts: list[str] = []
        positional, named = [], {}
        try:
            for value in arguments:
                is_tracked = type(value) is Tracked and value.value is None
                positional += [
                    self._refer(value, texts) if is_tracked else self._freeze(value, texts)
                ]
            for name in keywords:
                named[name] = self._freeze(keywords[name], texts)
                texts[-1] = f"{name}={texts[-1]}"
        except ValueError:
            raise Unkeyable from None
        return ", ".join(texts), positional, named

    def current(self, frozen: Any) -> Any:
        """Return the object that a `Ref` or a `Frozen` stands for, at the dataset's line."""
        if type(frozen) is not Ref:
            return frozen.now()
        root = frozen.value.parent or frozen.value
        for memory in self.memories:
            if memory.root is root:
                break
        return memory.object_of(frozen.value)

    def _freeze(self, value: Any, texts: list[str], depth: int = 0) -> Any:
        kind = type(value)
        if kind in _ATOMS:
            texts += [f"{value!r}"]
            return value
        if kind is list or kind is tuple or kind is dict:
            return self._freeze_items(value, texts, depth + 1)
        if kind is Tracked and value.value is None:
            return self._refer(value, texts)
        if kind in PROXIES:
            return self._freeze(self._stand_for(value), texts, depth)
        if kind in COPIED_KINDS:
            value = self._copy(value)
        elif kind is not Frozen:
            texts += [constant_text(value)]
            return value
        if value.source is not None:
            self.files += (value,)
            self.own_sources += (value.source,)
        texts += [value.text]
        return value

    def _refer(self, proxy: Tracked, texts: list[str]) -> Ref:
        memory, call, number = proxy.memory, proxy.call, ""
        version = memory.version
        if memory in self.memories:  # a result may depend on whether two arguments share memory
            number = f"{self.memories.index(memory)}"
        else:
            self.memories += [memory]
            if not self.files:
                self.files = version.files
            elif version.files is not self.files:
                self.files += tuple(x for x in version.files if x not in self.files)
            self.has_handles |= memory.root.is_handle
        self.has_only_arrays &= proxy.kind is np.ndarray
        manifest = version.manifest
        if manifest is not None and (self.manifest is None or manifest.rank > self.manifest.rank):
            self.manifest = manifest
        texts += [f"@{number} {version.key} {call.key}"]
        self.refs += [ref := _new_tuple(Ref, (call, version))]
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
        self.has_only_arrays &= type(value) is np.ndarray
        self.copied.append(value)
        if len(self.copied) > 1:
            records.describe(self.copied)  # which refuses two that share memory
        self._copies += (frozen := _copy_of(value),)
        return frozen

    def are_unchanged(self) -> bool:
        """Return whether the real objects still match the key. Another process may share them."""
        with contextlib.suppress(ValueError):  # one has gained state that no record holds
            return all(_copy_of(x.now()).text == x.text for x in self._copies)
        return False


def _copy_of(value: Any) -> Frozen:
    if type(value) is np.ndarray and value.flags.owndata and value.flags.carray and value.size:
        # The usual case, and several times quicker than a record.
        layout = records.plain_dtype(value.dtype), value.shape, value.strides
        data = value.tobytes()
        text = f"array({layout} {xxhash.xxh3_128_hexdigest(data)})"
        return Frozen(text, text, lambda: value, functools.partial(_array_of, layout, data))
    record = b"".join(records.encode(value))
    text = f"copy({xxhash.xxh3_128_hexdigest(record)})"
    return Frozen(text, text, lambda: value, functools.partial(records.decode, record))


def _array_of(layout: Any, data: bytes) -> Any:
    return records.build(["strided", [*layout, 0, len(data), True, True]], data)


def signature(value: Any, small: Container[int] = ()) -> Any:
    """Return what a site must get each time, for its frozen arguments not to be random.

    That is all but the contents of files, of text and of the results of traced calls. `small` has
    the ids of the results that the dataset got as real values, such as `x.mean()`.
    """
    kind = type(value)
    if kind is Ref:
        return value.value.site, value.version.site
    if kind is Frozen:
        return None if value.source is None and id(value.now()) in small else value.recipe
    if kind is list or kind is tuple or kind is dict:
        return [signature(x, small) for x in (value.values() if kind is dict else value)]
    return None if kind is str or kind is bytes or id(value) in small else constant_text(value)
