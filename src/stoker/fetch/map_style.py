"""The eager pipeline of a map-style dataset: seed, read, skip, collate. Any process."""

import functools
import itertools
import operator
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from typing import Any, NamedTuple

from stoker.fetch.interface import Batch, Emptied, Samples, Task
from stoker.fetch.progress import COLLATING, POSITION, STOP, Progress, Stopped
from stoker.fetch.seeding import PieceSeeder
from stoker.fetch.spec import FetchSpec
from stoker.fetch.stacking import Allocator, stacks_by_default
from stoker.metrics import Meter, clock
from stoker.plan import keys

Finish = Callable[[], Any]
"""Takes the last steps of collating, which may have side effects, and returns the batch."""


class Filled(NamedTuple):
    """What a strategy gives in place of samples, once it has put them into a batch's tensors."""

    finish: Finish


class KilledWorker(Exception):
    pass


def summary(error: Exception) -> str:
    return traceback.format_exception_only(error)[0].strip()[:1000]


class MapPipeline:
    """Calls `__getitem__` for one index after another. Without a seeder, it sets no generator."""

    def __init__(
        self, spec: FetchSpec, seeder: PieceSeeder | None, progress: Progress, meter: Meter
    ) -> None:
        self.spec, self._seeder, self.progress, self.meter = spec, seeder, progress, meter
        self.collate_fn = spec.collate_fn
        """The loader's collate function, or one that gives the same batches sooner."""
        self._getitem = functools.partial(operator.getitem, spec.dataset)
        self._places_early = stacks_by_default(spec) and not spec.skips

    def run(self, task: Task, allocator: Allocator | None) -> Batch:
        if self.spec.splits and len(task.indices):
            samples = self.read(task, range(len(task.indices)), allocator)
        else:
            indices = task.indices if self.spec.batched else [task.indices]
            if self._seeder is not None:
                self._seeder.seed(task.number, 0, indices[0] if len(indices) else None)
            samples = self._read_all(task, indices, allocator)
        return self.collate(task, [samples], allocator)

    def read(self, task: Task, part: range, allocator: Allocator | None) -> Samples:
        fetch, indices = self._getitem, self._seeded(task, part)
        return self._read_each(fetch, task, indices, part.start, allocator, self.spec.skips)

    def _seeded(self, task: Task, part: range) -> Iterator[Any]:
        """Yield the indices at those positions, seeding the generators as each piece begins."""
        if self._seeder is None:
            yield from task.indices[part.start : part.stop]
            return
        for piece, (start, stop) in enumerate(keys.cut(len(task.indices))):
            if start in part:
                self._seeder.seed(task.number, piece, task.indices[start])
            if start < part.stop and part.start < stop:
                yield from task.indices[max(start, part.start) : min(stop, part.stop)]

    def _read_all(self, task: Task, indices: Any, allocator: Allocator | None) -> Samples:
        fetch = self._getitem
        return self._read_each(fetch, task, indices, 0, allocator, self.spec.skips)

    def _read_each(
        self,
        fetch: Callable[[Any], Any],
        task: Task,
        indices: Iterable[Any],
        start: int,
        allocator: Allocator | None,
        may_skip: bool,
    ) -> Samples:
        """Fetch a sample for each of `indices`, which are the batch's from position `start` on."""
        progress, avoid, samples, skips, stamps = self.progress, task.avoid, [], [], [clock()]
        if not (self._places_early and allocator and isinstance(task.indices, Sized)):
            allocator = None
        for progress[POSITION], index in enumerate(indices, start):
            if progress[STOP]:
                raise Stopped
            try:
                if avoid and progress[POSITION] in avoid:
                    raise KilledWorker("reading it killed the worker twice")
                samples.append(fetch(index))
            except Exception as error:
                if not may_skip:
                    raise
                skips.append((progress[POSITION], summary(error)))
            if allocator and not allocator.place(samples, progress[POSITION], len(task.indices)):
                allocator = None
            stamps.append(clock())
        stamps = self._finish_reading(stamps, start)
        self.meter.count_each(stamps, task.indices if self.spec.batched else indices, start)
        return Samples(samples, skips)

    def _finish_reading(self, stamps: list[float], start: int) -> list[float]:
        """Do any work that a subclass has left over, and return the times with that included."""
        return stamps

    def collate(self, task: Task, parts: Sequence[Samples], allocator: Allocator | None) -> Batch:
        spec, started = self.spec, clock()
        self.progress[POSITION] = COLLATING
        samples, skips = parts[0]
        if len(parts) > 1:
            samples = [sample for part in parts for sample in part.values]
            skips = [skip for part in parts for skip in part.skips]
        samples = self._complete(task, Samples(samples, skips))
        if self._seeder is not None:
            first = next(iter(task.indices), None) if spec.batched else task.indices
            self._seeder.seed(task.number, keys.COLLATE, first)
        batch = samples.finish() if type(samples) is Filled else self._collate(samples, allocator)
        self.meter.count_batch(clock() - started)
        return Batch(batch, skips)

    def _collate(self, samples: Any, allocator: Allocator | None) -> Any:
        if allocator is not None and self._places_early:
            return allocator.collate(self.spec.collate_fn, samples)
        return self.collate_fn(samples if self.spec.batched else samples[0])

    def _complete(self, task: Task, read: Samples) -> Any:
        """Check that no sample is missing, and return what the collate function gets."""
        indices = task.indices if self.spec.batched else [task.indices]
        count = len(read.values) + len(read.skips)
        if isinstance(indices, Sized) and count != len(indices):
            raise RuntimeError(
                f"Batch {task.number} has {len(indices)} indices, but {count} samples were read or "
                "skipped for it. This is a fault in stoker: please report it, and use "
                "num_workers=0 meanwhile."
            )
        if read.skips and not read.values:
            raise Emptied(read.skips)
        if read.skips and self.spec.drop_last:
            return list(itertools.islice(itertools.cycle(read.values), count))
        return read.values

    def anticipate(self, tasks: Iterable[Task]) -> None:
        pass

    def close(self) -> None:
        pass
