"""Learning what a step makes of each byte, and of a value's layout. Any process.

A step really runs on a *miniature*: a small object of the same class and layout that holds each
byte in each channel. Miniatures share memory where the real values would, so views and writes need
no imitation. A step runs on copies of them, so its outcome also serves later samples.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np
import torch

from stoker import torch_internals
from stoker.compiler.lazy import scope
from stoker.kernels.pixels import Array

MAX_CHANNELS = 4
_FRAMES, _ROWS, _COLUMNS = 5, 8, 32
"""A miniature's lengths, which tell its axes apart. Its channels are as many as the real ones."""
_PLACES = {_FRAMES: 0, _ROWS: 2, _COLUMNS: 3}
_RAMP = np.arange(256, dtype=np.uint8).reshape(_ROWS, _COLUMNS)
_MAX_VIEWS = 32
FLOATS = {torch.float32, torch.float64, np.dtype(np.float32), np.dtype(np.float64)}
Step = Callable[[Any], Any]


def as_array(value: Any, *, stays_resizable: bool = False) -> Array:
    """Return an array over a value's memory. The quick way forbids resizing a tensor."""
    if type(value) is np.ndarray:
        return value
    tensor = value if type(value) is torch.Tensor else value.as_subclass(torch.Tensor)
    return np.from_dlpack(tensor) if stays_resizable else tensor.numpy()


@functools.cache
def _arrangement(shape: tuple[int, ...]) -> tuple[list[int], tuple[Any, ...]]:
    places = [_PLACES.get(length, 1) for length in shape]
    order = sorted(range(len(shape)), key=places.__getitem__)
    return order, tuple(slice(None) if place in places else None for place in range(4))


def planes_of(array: Array, shape: tuple[int, ...]) -> Array:
    """Return a view by frame, channel, row and column, given the shape of the array's miniature."""
    order, new_axes = _arrangement(shape)
    planes: Array = array.transpose(order)[new_axes]
    return planes


def _ramps(shape: tuple[int, ...], strides: tuple[int, ...]) -> Array:
    """Return a miniature of bytes with that layout."""
    spans = [stride * (length - 1) for length, stride in zip(shape, strides, strict=True)]
    start = -sum(span for span in spans if span < 0)
    array = np.ndarray(shape, np.uint8, bytearray(1 + sum(map(abs, spans))), start, strides)
    planes_of(array, shape)[...] = _RAMP
    return array


def small_layout(source: Array) -> tuple[tuple[int, ...], tuple[int, ...]] | None:
    """Return a miniature's shape, and strides of the same order, signs and gaps, if it has any."""
    lengths = [_COLUMNS, _ROWS, _FRAMES]
    shape, strides = [*source.shape], [*source.strides]
    real_extent = extent = 1
    for axis in sorted(range(source.ndim), key=lambda x: abs(strides[x])):
        length, stride = shape[axis], abs(strides[axis])
        if length < 2 or stride < real_extent or (length > MAX_CHANNELS and not lengths):
            return None
        shape[axis] = length if length <= MAX_CHANNELS else lengths.pop(0)
        extent += stride > real_extent
        strides[axis] = extent if strides[axis] > 0 else -extent
        real_extent, extent = stride * length, extent * shape[axis]
    channel_axes = sum(length <= MAX_CHANNELS for length in shape)
    return ((*shape,), (*strides,)) if len(lengths) < 2 and channel_axes < 2 else None


class Miniatures:
    """The miniatures of a value and of its views at one moment. Nothing writes to them."""

    def __init__(self, values: list[Any], views: tuple[tuple[int, Step], ...] = ()) -> None:
        """`views` has, for each value but the first, its base's place and the step from that."""
        self.values, self.views = values, views
        self.outcomes: Outcomes = {}
        self._tables: dict[tuple[int, frozenset[int]], Array] = {}

    def copies(self) -> list[Any]:
        first = self.values[0]
        values = [first.copy("K") if type(first) is np.ndarray else first.clone()]
        for place, step in self.views:
            values.append(step(values[place]))
        return values

    def table(self, place: int, backwards: frozenset[int]) -> Array:
        """Return the bits of a value's 256 items for each channel."""
        if (table := self._tables.get((place, backwards))) is None:
            miniature = as_array(self.values[place])
            axes = tuple(_PLACES[length] for length in backwards)
            items = np.flip(planes_of(miniature, miniature.shape), axes)[0].copy().reshape(-1, 256)
            table = self._tables[place, backwards] = items.view(f"i{miniature.itemsize}")
        return table


class Outcome(NamedTuple):
    """What a step has made of a miniature."""

    afterwards: Miniatures
    """The miniatures of the argument's memory, which the step may have written to or viewed."""
    result: Miniatures
    """The miniatures of the result's memory, which may be the same."""
    place: int
    order: list[int]
    """The argument's axis for each of the result's."""
    reversed_axes: tuple[int, ...] = ()


Outcomes = dict[Hashable, Outcome | None]
"""The outcomes of steps by their keys. None says that a step cannot be deferred."""


def is_plain_tensor(tensor: Any) -> bool:
    is_special = tensor.requires_grad or tensor.is_neg() or any(getattr(tensor, "names", ()))
    return torch_internals.is_plain(tensor) and not (is_special or vars(tensor))


def _floats_from(step: Step, miniature: Any) -> Any:
    """Return the step's result if that can be a miniature, and else None."""
    try:
        with np.errstate(all="raise"):
            result = step(miniature)
    except Exception:
        return None  # and the real value meets the same error
    if type(result) not in scope.ARRAY_KINDS or result.dtype not in FLOATS:
        return None
    if sorted(result.shape) != sorted(miniature.shape):
        return None
    is_plain = type(result) is np.ndarray or is_plain_tensor(result)
    return result if is_plain and np.isfinite(as_array(result)).all() else None


def _order(before: Any, after: Any) -> list[int]:
    return [*map(before.shape.index, after.shape)]


def first_outcome(kind: type, layout: Any, step: Step) -> Outcome | None:
    """Run a step on bytes of that class and layout. Return None if it cannot be deferred."""
    before = _ramps(*layout)
    after = _floats_from(step, before if kind is np.ndarray else _tensor_over(before, kind))
    if after is None:
        return None
    return Outcome(result := Miniatures([after]), result, 0, _order(before, after))


def _tensor_over(array: Any, kind: Any = torch.Tensor) -> Any:
    return torch.from_numpy(array).as_subclass(kind)


def _version(miniature: Any) -> int:
    return 0 if type(miniature) is np.ndarray else torch_internals.version(miniature)


def _reversed_axes(step: Step, like: Any) -> tuple[int, ...]:
    """Return the axes of its argument that a step reverses, if it only moves items."""
    shape = tuple(like.shape)
    places = np.arange(np.prod(shape), dtype=np.int32).reshape(shape)
    moved = step(places if type(like) is np.ndarray else _tensor_over(places))
    corner = np.unravel_index(int(moved[(0,) * len(shape)]), shape)
    return tuple(axis for axis, place in enumerate(corner) if place)


def next_outcome(before: Miniatures, place: int, step: Step, *, moves: bool) -> Outcome | None:
    """Run a step on one of the miniatures. `moves` says that it may reverse axes."""
    values = before.copies()
    argument, memory = values[place], as_array(values[0])
    version = _version(argument)
    if len(values) > _MAX_VIEWS or (after := _floats_from(step, argument)) is None:
        return None
    axes = _order(argument, after), _reversed_axes(step, argument) if moves else ()
    is_written = memory.tobytes() != as_array(before.values[0]).tobytes()
    afterwards = Miniatures(values, before.views) if is_written else before
    if after is argument:
        return Outcome(afterwards, afterwards, place, *axes)
    if not np.may_share_memory(as_array(after), memory):
        return Outcome(afterwards, Miniatures([after]), 0, *axes)
    if is_written or _version(argument) != version:  # a view's step runs again, so must not write
        return None
    afterwards = Miniatures([*values, after], (*before.views, (place, step)))
    return Outcome(afterwards, afterwards, len(values), *axes)
