"""Making a batch of lazy samples that come from a stream or from `__getitems__`. Any process."""

import contextlib
import operator
from collections.abc import Iterator
from typing import Any

from stoker.compiler.lazy.containers import is_open, lightened
from stoker.compiler.lazy.rows import LocalAllocator, Rows, materialise_the_rest
from stoker.compiler.lazy.values import is_pending, keys_of, materialise
from stoker.fetch.stacking import Allocator

_MAX_HELD = 256 << 20
"""How many bytes of files and pixels a batch's samples may hold on to until it is complete."""
_MAX_DEPTH = 8


def _parts(value: Any, depth: int = 0) -> Iterator[Any]:
    """Yield objects that stay the same for as long as a lazy sample is left alone."""
    yield value
    if is_open(value) and depth < _MAX_DEPTH:
        yield from value.items if value.kind is dict else ()
        for key in keys_of(value.items):
            yield from _parts(value.items[key], depth + 1)
    elif is_pending(value):
        yield from value.parts()


class LazyBatch:
    """Renders samples into their rows as they arrive, for the default collate function.

    A generator may change a sample after yielding it, and torch collates it as it ends up. So each
    sample is kept until the batch is complete, and is computed again if it has changed.
    """

    def __init__(self, allocator: LocalAllocator, rows: Rows) -> None:
        self._allocator, self._rows = allocator, rows
        self._placed: list[tuple[Any, list[Any]]] = []
        self._held = 0

    def add(self, sample: Any) -> Any:
        """Begin to render the next sample, and return what to keep of it."""
        if self._held > _MAX_HELD:
            sample = lightened(sample)
        materialise_the_rest(sample, 0)
        parts = [*_parts(sample)]  # a field that gets no row may materialise one that has a row
        self._placed.append((self._rows.add(sample, len(self._placed), at_once=False), parts))
        self._held += sum(getattr(x, "held_bytes", 0) for x in parts if is_pending(x))
        return sample

    def collate(self, collate_fn: Any, samples: list[Any]) -> Any:
        self._rows.render_all([0.0], 0)
        ready = []
        for sample, (placed, before) in zip(samples, self._placed, strict=True):
            now = [*_parts(sample)]
            is_same = len(now) == len(before) and all(map(operator.is_, now, before))
            ready.append(placed if is_same else materialise(sample))
        return self._allocator.collate(collate_fn, ready)


@contextlib.contextmanager
def lazy_batch(size: int, memory: Allocator | None, threads: int) -> Iterator[LazyBatch | None]:
    """Open a batch in a worker's memory, or else in ordinary memory. No thread outlives it."""
    with LocalAllocator() as allocator:
        allocator.threads = threads
        if memory is not None:
            allocator.empty = memory.empty
        rows = Rows.of(allocator, size)
        yield None if rows is None else LazyBatch(allocator, rows)
