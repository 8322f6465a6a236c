"""Proxies for float arrays and tensors that are computed from bytes, value by value. Any process.

Such a value is a private copy of the bytes, and a miniature that is the table for them.
"""

import functools
import weakref
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch

from stoker.compiler.lazy.values import Proxy, materialise
from stoker.compiler.lowerings.miniatures import Miniatures, Outcome, Outcomes, planes_of
from stoker.kernels import pixels
from stoker.kernels.pixels import Array

_MAX_OUTCOMES = 128
"""How many are kept for one place. Random arguments would make one for each sample."""
_OWN_PASSES = 2
MIN_SAVING = 600_000
"""How many visits to an item a chain must save, to repay the Python that defers it."""


def private_copy(source: Array) -> Array:
    """Copy an array along its memory, since a reversed axis of channels would be very slow."""
    backwards = tuple(slice(None, None, 1 if stride > 0 else -1) for stride in source.strides)
    return source[backwards].copy("K")[backwards]


class Tally:
    """What is known of the chains that begin at one place."""

    tries, has_gained = 0, False
    """How many have begun, and whether one has paid. These steer time, and never the data."""

    def __init__(self) -> None:
        self.outcomes: Outcomes = {}
        self._room = _MAX_OUTCOMES

    def recall(self, known: Outcomes, key: Hashable, find: Callable[[], Any]) -> Outcome | None:
        """Return a step's outcome, from `known` if possible. One with the key None is not kept."""
        if key in known:
            return known[key]
        outcome: Outcome | None = find()
        if key is not None and self._room:
            known[key], self._room = outcome, self._room - 1
        return outcome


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
            self.tally.has_gained = True


class _Probe(NamedTuple):
    kind: type
    tensor: torch.Tensor


class MappedMemory:
    """The memory that a mapped value shares with its views."""

    is_cropped = False
    """Whether a view lacks part of it. A write to a miniature could then reach too much."""

    def __init__(self, miniatures: Miniatures) -> None:
        self.miniatures = miniatures
        self.proxies: list[weakref.ref[MappedValue]] = []


class MappedValue(Proxy):
    """Presents a step's result: a new value, or the view that `step` makes of `viewed`."""

    device = torch.device("cpu")

    def __init__(
        self, outcome: Outcome, chain: Chain, viewed: "MappedValue | None" = None, step: Any = None
    ) -> None:
        self.place, self.chain, self._viewed, self._step = outcome.place, chain, viewed, step
        miniature = outcome.result.values[self.place]
        self.kind, self.dtype, self.ndim = type(miniature), miniature.dtype, len(outcome.order)
        self.block: MappedMemory = MappedMemory(outcome.result) if viewed is None else viewed.block
        self.block.proxies.append(weakref.ref(self))
        self.held_bytes = chain.source.nbytes
        if self.kind is torch.Tensor:  # only these go straight to a row of the batch
            self.probe = _Probe(self.kind, miniature)

    @property
    def miniature(self) -> Any:
        return self.block.miniatures.values[self.place]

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
        return [self.block.miniatures]

    def example(self) -> Any:
        return self.miniature

    def _renderer(self, target: Array) -> Callable[[], None]:
        table = self.block.miniatures.table(self.place, self.chain.backwards)
        shape = tuple(self.miniature.shape)
        source, target = (
            planes_of(self.chain.source, shape),
            planes_of(target.view(table.dtype), shape),
        )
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
