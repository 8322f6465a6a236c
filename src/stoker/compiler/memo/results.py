"""Describing a call's result, and how it is related to the arguments. Any process.

A description is an *entry*: a list of JSON values, from which a later epoch makes the proxy.
"""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from stoker.compiler.memo import records

RELATION, SECONDS, SIZE, KIND, DTYPE, SHAPE, OFFSET = range(7)
DESCRIPTION, DATA = KIND, DTYPE
"""The fields of an entry that holds its value."""

SMALL = "small"
"""The entry holds the result, which the dataset gets as a real value."""
NEW = "new"
VIEW = "view"
"""The result shares the memory of the first argument."""
DERIVED = "derived"
"""The result depends on only the first argument, and may or may not share its memory."""
SAME = "same"
"""The result is the first argument, which may have changed."""
NOTHING = "nothing"
"""The result is None, and the first argument has changed."""

_SMALL_BYTES = 128
_MAX_ITEMS = 64
_IMMUTABLE = {int, float, bool, str, bytes, type(None), torch.dtype, torch.Size}
_CONTAINERS = list, tuple, dict
_ARRAY = {np.ndarray}
_kinds: dict[str, type] = {}

HELD: dict[type, Callable[[Any], Any]] = {}
"""A function for each class of handle, which gives the arrays that a result could be a view of."""
SPANS: dict[type, Callable[[Any], list[range] | None]] = {}
"""A function for each class with a record format, which gives the addresses of its memory."""


def _is_immutable(value: Any) -> bool:
    if type(value) is tuple:
        return len(value) <= _MAX_ITEMS and all(map(_is_immutable, value))
    return type(value) in _IMMUTABLE or (isinstance(value, np.generic) and value.dtype.kind != "V")


def _items(container: Any) -> Any:
    return container.values() if type(container) is dict else container


def _spans(value: Any, depth: int = 3) -> list[range] | None:
    """Return the addresses of a value's arrays and tensors, or None if it may have others."""
    kind = type(value)
    if kind is np.ndarray or kind is torch.Tensor:
        is_plain = (
            not value.dtype.hasobject if kind is np.ndarray else records.is_plain_tensor(value)
        )
        return [found] if is_plain and (found := records.span(value)) else None
    if kind in SPANS:
        return SPANS[kind](value)
    if kind not in _CONTAINERS:
        return [] if _is_immutable(value) else None
    if len(value) > _MAX_ITEMS or not depth:
        return None
    parts = [_spans(x, depth - 1) for x in _items(value)]
    return None if None in parts else [x for part in parts for x in part or ()]


def _input_spans(value: Any) -> list[range] | None:
    if (held := HELD.get(type(value))) is None:
        return _spans(value)
    parts = [*map(_spans, held(value))]
    return None if None in parts else [x for part in parts for x in part or ()]


def relation(result: Any, inputs: list[Any], *, is_fresh: bool, may_view: bool) -> str | None:
    """Return how a pure call's result is related to the objects that it could reach, if known.

    `is_fresh` is what the registry says, and `may_view` whether the only input is the first.
    """
    if type(result) is np.ndarray and _ARRAY.issuperset(map(type, inputs)):  # the usual case
        if result.base is None and result.flags.owndata and id(result) not in map(id, inputs):
            return NEW
        if may_view and result.base is inputs[0] and result.size:
            return VIEW
    if _is_immutable(result):
        return NEW
    own, others = _spans(result), [*map(_input_spans, inputs)]
    known = [x for spans in others for x in spans or ()]
    shared = [any(x.start < y.stop and y.start < x.stop for y in known) for x in own or ()]
    if any(shared):
        return (VIEW if all(shared) else DERIVED) if may_view else None
    parts = result if type(result) is tuple else [result]
    has_only_arrays = own is not None and not any(type(x) in _CONTAINERS for x in parts)
    if is_fresh or (has_only_arrays and None not in others):
        return NEW
    return DERIVED if may_view else None


def size_of(value: Any, depth: int = 3) -> int:
    """Estimate the size of a value's record."""
    if type(value) is np.ndarray:
        return value.nbytes
    if type(value) is torch.Tensor:  # a sparse one has no `nbytes`
        return value.numel() * value.element_size()
    if type(value) in _CONTAINERS and depth:
        first = [size_of(x, depth - 1) for x, _ in zip(_items(value), range(8), strict=False)]
        return sum(first) * len(value) // max(1, len(first))
    if hasattr(type(value), "getbands"):
        return int(value.width * value.height * len(value.getbands()))
    return len(value) if type(value) in (str, bytes) else 8


def small_entry(result: Any) -> list[Any] | None:
    """Return the entry that holds a new result, or None if that is too big or has no record."""
    if size_of(result) > _SMALL_BYTES or (is_handle(type(result)) and not _is_immutable(result)):
        return None
    try:
        description, parts = records.describe(result)
    except ValueError:
        return None
    return [SMALL, 0.0, 0, description, b"".join(parts).hex()]


def value_in(entry: list[Any]) -> Any:
    return records.build(entry[DESCRIPTION], bytes.fromhex(entry[DATA]))


def proxy_entry(how: str, result: Any) -> list[Any] | None:
    """Return the entry from which a proxy is made, or None if none could present the result."""
    kind, dtype, shape = type(result), None, ()
    name = f"{kind.__module__} {kind.__qualname__}"
    if kind is np.ndarray:
        try:
            dtype, shape = records.plain_dtype(result.dtype), result.shape
        except ValueError:
            return None
    elif kind is torch.Tensor:
        if not records.is_plain_tensor(result):
            return None
        dtype, shape = str(result.dtype).partition(".")[2], result.shape
    elif kind in _CONTAINERS:
        shape = (len(result),)  # type: ignore[assignment]
    return (
        [how, 0.0, size_of(result), name, dtype, [*shape], None]
        if kind_named(name) is kind
        else None
    )


def offset_in(value: Any, whole: Any) -> int | None:
    """Return where a contiguous tensor's bytes begin in the record of its root, or else None."""
    if type(value) is not torch.Tensor or type(whole) not in (torch.Tensor, np.ndarray):
        return None
    if value.stride() != torch.empty(value.shape, device="meta").stride():
        return None
    return value.data_ptr() - records.span(whole).start


def is_handle(kind: type) -> bool:
    return not records.has_format(kind)


def kind_named(name: str) -> type | None:
    """Return the class that an entry names, if its module has been imported."""
    if name not in _kinds:
        module, kind = name.split()
        if isinstance(found := getattr(sys.modules.get(module), "__dict__", {}).get(kind), type):
            _kinds[name] = found
    return _kinds.get(name)
