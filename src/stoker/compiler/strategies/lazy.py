"""The pipeline that reads each sample with its image steps put off. Any process."""

import functools
from collections.abc import Callable, Iterable, Sized
from typing import Any

from torch.utils.data import default_collate

from stoker import torch_internals
from stoker.compiler.analysis import reach
from stoker.compiler.graph.rows import LocalAllocator, Rows
from stoker.compiler.lazy.files import Files, Readers
from stoker.compiler.lazy.run import LazyRun, MaterialisedAt
from stoker.compiler.lazy.values import materialise
from stoker.compiler.registry import lowerings_hold
from stoker.fetch.interface import Batch, Samples, Task
from stoker.fetch.map_style import MapPipeline
from stoker.fetch.probe import ProbeReport
from stoker.fetch.progress import POSITION, Progress
from stoker.fetch.seeding import PieceSeeder
from stoker.fetch.spec import FetchSpec
from stoker.fetch.stacking import Allocator
from stoker.metrics import Meter, clock

_WATCHED = 16
"""Samples. If none of them has a step put off, the rest run as written."""
_FEWEST_PAIRS, _MOST_PAIRS = 3, 32
_CLEAR_GAIN, _CLEAR_LOSS = 0.75, 1.03


class Race:
    """Both ways give the same data, so they take turns until the clock shows the quicker one."""

    def __init__(self) -> None:
        self._deferred: list[float] = []
        self._as_written: list[float] = []

    @property
    def defers(self) -> bool:
        return len(self._deferred) == len(self._as_written)

    def record(self, seconds: float) -> bool | None:
        """Whether to go on deferring, once that is known."""
        (self._deferred if self.defers else self._as_written).append(seconds)
        pairs = len(self._as_written)
        if not self.defers or pairs < _FEWEST_PAIRS:
            return None
        ratios = sorted(
            a / max(b, 1e-9) for a, b in zip(self._deferred, self._as_written, strict=True)
        )
        if ratios[pairs // 2] < _CLEAR_GAIN:
            return True
        return ratios[pairs // 2] < _CLEAR_LOSS if pairs == _MOST_PAIRS else None


class DeferredPipeline(MapPipeline):
    def __init__(
        self,
        spec: FetchSpec,
        seeder: PieceSeeder | None,
        progress: Progress,
        meter: Meter,
        report: Callable[[ProbeReport], None],
        readers: Readers,
    ) -> None:
        super().__init__(spec, seeder, progress, meter)
        self._report = report
        self._is_on = reach.reads_files(spec.dataset)
        self._files = Files(spec.dataset, spec.cache, readers)
        self._run = LazyRun(self._files)
        self._is_decided = self._is_first = self._is_on
        self._rows: Rows | None = None
        self._race: Race | None = Race()
        self._watched = self._steps = 0
        self._places: set[MaterialisedAt] = set()

    def _defers(self) -> bool:
        """Images that are in memory may run once a batch, which is quicker still."""
        if not self._is_decided and self.fast_path is None:
            self._is_decided, self._is_on = True, bool(reach.steps_of(self._spec.dataset))
        return self._is_on

    def run(self, task: Task, allocator: Allocator | None) -> Batch:
        if self._is_first:
            self._is_first = False
            return self.run_as_written(task, allocator)
        return super().run(task, allocator)

    def run_as_written(self, task: Task, allocator: Allocator | None) -> Batch:
        if allocator is not None or not (self._defers() and self._places_early):
            return super().run_as_written(task, allocator)
        with LocalAllocator() as local:
            return super().run_as_written(task, local)

    def _read_each(
        self,
        fetch: Callable[[Any], Any],
        task: Task,
        indices: Iterable[Any],
        start: int,
        allocator: Allocator | None,
        may_skip: bool,
    ) -> Samples:
        if (
            self._defers()
            and not task.singly
            and not torch_internals.has_modes()
            and lowerings_hold()
        ):
            fetch = functools.partial(self._sample, task)
            if allocator is not None and self._places_early and isinstance(task.indices, Sized):
                self._rows = Rows.of(allocator, len(task.indices))
        try:
            return super()._read_each(fetch, task, indices, start, allocator, may_skip)
        finally:
            self._rows = None

    def anticipate(self, tasks: Iterable[Task]) -> None:
        # A collate function of the user's runs between batches, and may change files.
        if self._files.is_slow and self._spec.collate_fn is default_collate:
            self._files.expect(tasks)

    def close(self) -> None:
        self._files.close()

    def _finish_reading(self, stamps: list[float], start: int) -> list[float]:
        return stamps if self._rows is None else self._rows.render_all(stamps, start)

    def _deferred(self, index: Any, *, is_timed: bool) -> Any:
        sample = self._run.sample(self._spec.dataset, index)
        if self._rows is None:
            return materialise(sample)
        return self._rows.add(sample, self._progress[POSITION], at_once=is_timed)

    def _sample(self, task: Task, index: Any) -> Any:
        if self._is_on and self._run.checks.fault is not None:
            self._give_up(self._run.checks.fault, is_fault=True)
        if not self._is_on:
            return self._getitem(index)
        self._files.begin_sample(task, self._progress[POSITION], index)
        if self._files.matters:
            self._race = None  # the gain comes later
        if self._race is None and self._watched >= _WATCHED:
            return self._deferred(index, is_timed=False)
        started, one_offs = clock(), self._run.one_offs
        if self._race is None or self._race.defers:
            sample = self._watching(index)
        else:
            sample = self._getitem(index)
        if self._is_on and self._race is not None and self._run.one_offs == one_offs:
            verdict = self._race.record(clock() - started)
            self._race = self._race if verdict is None else None
            if verdict is False:
                self._give_up("it measured quicker as written")
        return sample

    def _watching(self, index: Any) -> Any:
        run = self._run
        steps, files, run.places = run.steps, run.files_opened, set()
        keeper = self._files.keeper
        try:
            if keeper is not None:
                keeper.watch(True)
            sample = self._deferred(index, is_timed=True)
        finally:
            if keeper is not None:
                keeper.watch(False)
            places, run.places = run.places or set(), None
        if run.files_opened > files:
            self.fast_path = None  # a file has no rule there
        if not places <= self._places:
            self._places |= places
            self._report(ProbeReport(real_at=tuple(places)))
        self._watched, self._steps = self._watched + 1, self._steps + run.steps - steps
        if self._watched == _WATCHED and not self._steps:
            self._give_up("its first samples had no image step that has a rule, and no slow file")
        return sample

    def _give_up(self, reason: str, *, is_fault: bool = False) -> None:
        self._is_on = False
        self._files.close()
        self._report(ProbeReport(undeferred=reason, is_fault=is_fault))
