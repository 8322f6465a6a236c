"""Proxies for float arrays and tensors that are computed from bytes, value by value. Any process.

Each step really runs, at its line, on a *miniature*: a small object of the same class and layout
that holds each byte in each channel. The miniature is then the table for a private copy of the
bytes. Miniatures share memory where the real values would, so views and writes need no imitation.
"""

import functools
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch

from stoker.compiler.lazy.values import Proxy, materialise
from stoker.kernels import pixels
from stoker.kernels.pixels import Array

MAX_CHANNELS = 4
_FRAMES, _ROWS, _COLUMNS = 5, 8, 32
"""A miniature's lengths, which tell its axes apart. Its channels are as many as the real ones."""
_PLACES = {_FRAMES: 0, _ROWS: 2, _COLUMNS: 3}
_RAMP = np.arange(256, dtype=np.uint8).reshape(_ROWS, _COLUMNS)
_OWN_PASSES = 2
MIN_SAVING = 1_500_000
"""How many visits to an item a chain must save, to repay the Python that defers it."""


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


def _planes(array: Array, shape: tuple[int, ...]) -> Array:
    """Return a view by frame, channel, row and column, given the shape of the array's miniature."""
    order, new_axes = _arrangement(shape)
    planes: Array = array.transpose(order)[new_axes]
    return planes


def _ramps(shape: tuple[int, ...], strides: list[int]) -> Array:
    spans = [stride * (length - 1) for length, stride in zip(shape, strides, strict=True)]
    start = -sum(span for span in spans if span < 0)
    ramps = np.ndarray(shape, np.uint8, bytearray(1 + sum(map(abs, spans))), start, strides)
    _planes(ramps, shape)[...] = _RAMP
    return ramps


def miniature_of(source: Array) -> Array | None:
    """Return a miniature whose strides have the same order, signs and gaps, if there can be one."""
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
    return _ramps((*shape,), strides) if len(lengths) < 2 and channel_axes < 2 else None


def private_copy(source: Array) -> Array:
    """Copy an array along its memory, since a reversed axis of channels would be very slow."""
    backwards = tuple(slice(None, None, 1 if stride > 0 else -1) for stride in source.strides)
    return source[backwards].copy("K")[backwards]


class Tally:
    """How the chains that begin at one place have fared. It steers time, and never the data."""

    fruitless = 0
    """How many have begun since the last that gained."""
    has_gained = False


class Chain(NamedTuple):
    """What a mapped value is computed from."""

    source: Array
    """The bytes, in the value's shape."""
    backwards: frozenset[int]
    """The lengths of the miniature's axes that have been reversed."""
    passes: int
    """The rough number of passes that the steps would have made."""
    tally: Tally

    def end(self, saved_copies: int) -> None:
        if (self.passes + 2 * saved_copies - _OWN_PASSES) * self.source.size >= MIN_SAVING:
            self.tally.fruitless, self.tally.has_gained = 0, True


class _Probe(NamedTuple):
    kind: type
    tensor: torch.Tensor


class MappedMemory:
    """The memory that a mapped value shares with its views."""

    is_cropped = False
    """Whether a view lacks part of it. A write to a miniature could then reach too much."""
    last_step: Any = None
    """The latest step that may have written to it."""

    def __init__(self, miniature: Any) -> None:
        self.array = as_array(miniature)
        self.proxies: list[weakref.ref[MappedValue]] = []

    def restore(self, contents: bytes) -> None:
        """Undo the writes to the miniature since it had those contents."""
        self.array[...] = np.frombuffer(contents, self.array.dtype).reshape(self.array.shape)


class MappedValue(Proxy):
    """Presents a new value, or the view that `step` makes of `viewed`."""

    device = torch.device("cpu")

    def __init__(
        self, miniature: Any, chain: Chain, viewed: "MappedValue | None" = None, step: Any = None
    ) -> None:
        self.miniature, self.chain, self._viewed, self._step = miniature, chain, viewed, step
        self.kind, self.dtype, self.ndim = type(miniature), miniature.dtype, miniature.ndim
        self.block: MappedMemory = MappedMemory(miniature) if viewed is None else viewed.block
        self.block.proxies.append(weakref.ref(self))
        self.held_bytes = chain.source.nbytes
        if self.kind is torch.Tensor:  # only these go straight to a row of the batch
            self.probe = _Probe(self.kind, miniature)

    @property
    def fields(self) -> frozenset[str]:  # type: ignore[override]
        return frozenset({"shape", "ndim", "dtype", *["device"] * (self.kind is not np.ndarray)})

    @property
    def shape(self) -> Any:
        shape = self.chain.source.shape
        return shape if self.kind is np.ndarray else torch.Size(shape)

    def length(self) -> int:
        return len(self.chain.source)

    def parts(self) -> Iterable[Any]:
        return [self.block.last_step]

    def example(self) -> Any:
        return self.miniature

    def _renderer(self, target: Array) -> Callable[[], None]:
        miniature = as_array(self.miniature)
        shape, bits = miniature.shape, f"i{miniature.itemsize}"
        axes = tuple(_PLACES[length] for length in self.chain.backwards)
        table = np.flip(_planes(miniature, shape), axes)[0].copy().reshape(-1, 256).view(bits)
        source, target = _planes(self.chain.source, shape), _planes(target.view(bits), shape)
        if target.strides[2] < target.strides[3]:
            source, target = source.swapaxes(2, 3), target.swapaxes(2, 3)
        return functools.partial(pixels.lookup, source, table, target)

    def writer(self, target: torch.Tensor) -> Callable[[], None]:
        """Return a function that renders the tensor into `target`, on any thread."""
        self.chain.end(saved_copies=1)
        return self._renderer(target.numpy())

    def rendered(self) -> Any:
        """Return the values in new memory, with the axes in the miniature's order."""
        if self.kind is np.ndarray:
            self._renderer(array := np.empty_like(self.miniature, shape=self.shape))()
            return array
        order = np.argsort(self.miniature.stride())[::-1].tolist()
        with torch.inference_mode(False):  # as at the step's line
            tensor = torch.empty_permuted(self.shape, order, dtype=self.dtype, device="cpu")
            self._renderer(torch.from_dlpack(tensor).numpy())()  # type: ignore[attr-defined]
            return tensor if self.kind is torch.Tensor else tensor.as_subclass(self.kind)

    def compute(self) -> Any:
        """Materialise every proxy of the memory, before other code can change any of them."""
        for proxy in [live for reference in self.block.proxies if (live := reference())]:
            if proxy._viewed is None:
                proxy.value = proxy.rendered()
            else:
                with torch.inference_mode(False):
                    proxy.value = proxy._step(materialise(proxy._viewed))
        self.chain.end(saved_copies=0)
        return self.value
