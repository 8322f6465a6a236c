"""An epoch's batches of indices, numbered, and which have been delivered. Runs in the trainer."""

import contextlib
import itertools
from collections import deque
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np
import torch
from xxhash import xxh3_64_hexdigest

from stoker.engine.sampling.steering import SteeringWatch
from stoker.fetch.cursors import StateKeeper
from stoker.metrics import plain_index
from stoker.plan.state import Cursor

BLOCK = 64
LOOKAHEAD = 128
"""The dynamic schedule reads this far past the last delivery, whatever the worker count."""

Isolation = Callable[[int], AbstractContextManager[Any]]
"""A function that sets the random states for reading the block that starts at a batch number."""


class _Raised(NamedTuple):
    error: Exception


def _own_copy(indices: Any) -> Any:
    """Copy the indices, since a sampler may reuse its list or reshuffle its array."""
    if type(indices) is list or isinstance(indices, np.ndarray):
        return indices.copy()
    return indices.clone() if isinstance(indices, torch.Tensor) else indices


def witness(indices: Any, batched: bool) -> str | None:
    """Return a digest of the indices, or None if their text differs between processes."""
    try:
        listed = [plain_index(index) for index in (indices if batched else [indices])]
    except TypeError:
        return None
    text = repr(listed)
    return None if " at 0x" in text else xxh3_64_hexdigest(text.encode())


def sliced(
    sampler: Any, begin: Callable[[], tuple[Any, Callable[[], object]]], as_arrays: bool
) -> Iterator[Any]:
    """Yield a `BatchSampler`'s batches. `begin` returns all indices, and a function for the end."""
    size, drop_last = sampler.batch_size, sampler.drop_last
    (order, end), start = begin(), 0
    while start + size <= len(order):
        yield order[start : start + size] if as_arrays else order[start : start + size].tolist()
        start, size = start + size, size if drop_last else sampler.batch_size
    end()
    if start < len(order) and not drop_last:
        yield order[start:] if as_arrays else order[start:].tolist()


class IndexQueue:
    """Numbers the sampler's batches, and tracks which have been delivered.

    Without `isolation`, each `draw` is one `next()` on the sampler, as under torch.
    """

    def __init__(
        self, sampler: Iterator[Any], keeper: StateKeeper, start: int, full: int | None
    ) -> None:
        self.isolation: Isolation | None = None
        self.draws_at_random = True
        """Whether the sampler may use the global generators after its first batch."""
        self.reads_ahead = False
        self.watch: SteeringWatch | None = None
        self.ended = False
        self.read = self.drawn = self.delivered = start
        """How many batches have come from the sampler, gone out, and reached the user in a row."""
        self.shortfall = 0
        """How many batches fewer than a whole epoch there are, where the rest was divided anew."""
        self.also_delivered: dict[int, Any] = {}
        self.last_indices: Any = None
        """The indices of batch `delivered - 1`."""
        self.last_number: int | None = None
        """The batch that was delivered last."""
        self._sampler, self._keeper = sampler, keeper
        self._full = full
        self.makes_lists = False
        """Whether a batch that is a set, an iterator or the like is turned into a list."""
        self._buffer: deque[Any] = deque()
        self._states: deque[tuple[int, str]] = deque()
        self._passed: set[int] = set()

    def _pull(self) -> Any:
        try:
            indices = next(self._sampler)
        except StopIteration:
            self.ended = True
            raise
        self.read += 1
        if self.makes_lists and not isinstance(indices, (list, tuple, np.ndarray, torch.Tensor)):
            indices = list(indices)
        # A short batch has run into the sampler's end, and its state may be the next epoch's.
        takes = self._keeper.holders and (self._full is None or len(indices) == self._full)
        if takes and (state := self._keeper.take()) is not None:
            self._states.append((self.read, state))
        return indices

    def fill(self, count: int) -> None:
        """Read ahead under the present random states. An error waits for its turn."""
        try:
            for _ in range(count if not self.ended else 0):
                indices = self._pull()
                self._buffer.append(_own_copy(indices))
        except StopIteration:
            pass
        except Exception as error:
            self._buffer.append(_Raised(error))

    def _read_more(self) -> None:
        if self.isolation is None:
            self.fill(1)
        elif not self.ended:
            if self.watch is not None:
                self.watch.check()
            with self.isolation(self.read):
                self.fill(BLOCK - self.read % BLOCK)
            if self.watch is not None:
                self.watch.sampler_ran()

    def draw(self) -> tuple[int, Any]:
        while True:
            if not self._buffer and self.isolation is not None:
                self._read_more()
                if not self._buffer:
                    raise StopIteration
            indices = self._buffer.popleft() if self._buffer else self._pull()
            if type(indices) is _Raised:
                raise indices.error
            number = self.drawn
            self.drawn += 1
            if number not in self._passed:
                return number, indices
            self._passed.remove(number)
            last = self.last_number
            self.deliver(number, indices)
            self.last_number = last

    def peek(self) -> Iterator[Any]:
        """Yield the batches that are yet to be drawn, without drawing them."""
        place = 0
        while True:
            if place == len(self._buffer):
                self._read_more()
            if place == len(self._buffer) or type(self._buffer[place]) is _Raised:
                return
            yield self._buffer[place]
            place += 1

    def deliver(self, number: int, indices: Any) -> None:
        self.last_number = number
        if number != self.delivered:
            self.also_delivered[number] = indices
        else:
            self.delivered, self.last_indices = number + 1, indices
            while self.delivered in self.also_delivered:
                self.last_indices = self.also_delivered.pop(self.delivered)
                self.delivered += 1
            while len(self._states) > 1 and self._states[1][0] <= number:
                self._states.popleft()
        # The watch checks before each read, and also after 1, 2, 4 ... batches and the last.
        if self.watch and (not number & (number + 1) or self.delivered == self.read):
            self.watch.check()
        if self.reads_ahead and self.read < self.delivered + LOOKAHEAD and not self.ended:
            self._read_more()

    def catch_up(self, delivered: int, also: Collection[int], start: Cursor) -> None:
        """Skip the batches that an earlier run delivered, without loading them."""
        if start.state is not None:
            self._states.appendleft((self.delivered, start.state))
        with contextlib.suppress(StopIteration):
            while self.delivered < delivered:
                self.deliver(*self.draw())
        self._passed, self.last_number = set(also), None

    def delivered_beyond(self) -> list[int]:
        return sorted({*self.also_delivered, *self._passed})

    def has_more(self) -> bool:
        wanted = (n for n, _ in enumerate(self.peek(), self.drawn) if n not in self._passed)
        return next(wanted, None) is not None or any(type(x) is _Raised for x in self._buffer)

    def cursor(self, place: int) -> Cursor:
        """Return the sampler's position after `place` batches."""
        earlier = list(itertools.takewhile(lambda taken: taken[0] <= place, self._states))
        return Cursor(earlier[-1][1], place - earlier[-1][0]) if earlier else Cursor(None, place)
