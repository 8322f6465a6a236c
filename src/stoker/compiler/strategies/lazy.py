"""The strategy that reads each sample with its image steps deferred. Any process."""

import functools
from collections.abc import Callable, Iterable, Sized
from dataclasses import dataclass, field
from typing import Any, ClassVar

from torch.utils.data import default_collate

from stoker import torch_internals
from stoker.compiler.graph.keeping import Steps
from stoker.compiler.lazy.collating import LazyCollate
from stoker.compiler.lazy.files import Files, Readers
from stoker.compiler.lazy.rows import LocalAllocator, Rows
from stoker.compiler.lazy.run import LazyRun
from stoker.compiler.lazy.values import PROXIES, materialise
from stoker.compiler.memo.keeping import cpu_clock
from stoker.compiler.memo.payoff import Payoff, Savings
from stoker.compiler.memo.settings import slow_settings
from stoker.compiler.memo.summary import KeptValues
from stoker.compiler.memo.tracer import CallSites
from stoker.compiler.registry import lowerings_hold
from stoker.fetch.decision import KEPT
from stoker.fetch.interface import Batch, Samples, Task
from stoker.fetch.map_style import MapPipeline
from stoker.fetch.probe import ProbeReport
from stoker.fetch.progress import POSITION
from stoker.fetch.runner import SLOWER
from stoker.fetch.spec import FetchSpec
from stoker.fetch.stacking import Allocator

_WATCHED_SAMPLES = 16
_EARLY_CHECKS, _LATER_CHECKS = (_WATCHED_SAMPLES, 80), 1024
"""The strategy stops at such a count of samples, if none since the last had a deferred step."""


@dataclass
class Lessons:
    """What a process has learnt about the dataset's steps, in all its epochs."""

    watched: int = 0
    sites: CallSites = field(default_factory=dict)
    fixed: set[Steps] = field(default_factory=lambda: {()})
    random: set[Steps] = field(default_factory=set)
    payoff: Payoff = field(default_factory=Payoff)


class LazyStrategy(MapPipeline):
    """A `SampleStrategy` that renders each image straight into its row of the batch."""

    name: ClassVar[str] = "lazy"

    def __init__(
        self, *arguments: Any, report: Callable[[ProbeReport], None], readers: Readers, leads: bool
    ) -> None:
        super().__init__(*arguments)
        self.leads, self._report = leads, report
        self.rejection: ProbeReport | None = None
        self._files = Files(self.spec.dataset, self.spec.cache, readers)
        trial = self.spec.decision.trials[self.name]
        self._lessons = trial.reusable = trial.reusable or Lessons()
        if (keeper := self._files.keeper) is not None:
            keeper.fixed, keeper.random = self._lessons.fixed, self._lessons.random
        self._run = LazyRun(self._files, self._lessons.sites)
        self._kept = None if self._run.tracer is None else KeptValues(self._run.tracer)
        self._payoff: Payoff | None = None
        if self._run.tracer is not None and self.name not in self.spec.decision.verdicts:
            self._payoff = self._lessons.payoff
        self._rows: Rows | None = None
        self._lazy_collate = LazyCollate(self.spec.collate_fn)
        self._keeps_proxies = False
        """Whether the samples that are being read go straight to `_lazy_collate`."""
        self._task: Task | None = None
        self._is_deferring = True
        self._samples = self._steps_before = 0

    @staticmethod
    def warm_up(spec: FetchSpec) -> None:
        """Make the checks that are slow only at a process's first use."""
        lowerings_hold()
        if spec.cache is not None:
            slow_settings()

    @property
    def is_timed(self) -> bool:
        return self._is_deferring and not self._files.matters

    @property
    def one_offs(self) -> int:
        return self._run.one_offs

    def run(self, task: Task, allocator: Allocator | None) -> Batch:
        if not self._places_early:
            return self._run_with_lazy_collate(task, allocator)
        if allocator is not None:
            return super().run(task, allocator)
        with LocalAllocator() as local:
            return super().run(task, local)

    def _run_with_lazy_collate(self, task: Task, allocator: Allocator | None) -> Batch:
        self._keeps_proxies = True
        self._lazy_collate.begin_batch()
        try:
            return super().run(task, allocator)
        finally:
            self._keeps_proxies = False

    def _collate(self, samples: Any, allocator: Allocator | None) -> Any:
        if self._keeps_proxies and any(type(sample) in PROXIES for sample in samples):
            return self._lazy_collate(samples, None if allocator is None else allocator.empty)
        return super()._collate(samples, allocator)

    def _read_each(
        self,
        fetch: Callable[[Any], Any],
        task: Task,
        indices: Iterable[Any],
        start: int,
        allocator: Allocator | None,
        may_skip: bool,
    ) -> Samples:
        if task is not self._task:  # a batch that is being timed is read one sample at a time
            self._task, may_defer = task, not (task.singly or torch_internals.has_modes())
            self._is_deferring = may_defer and lowerings_hold()
        if self._is_deferring:
            fetch = functools.partial(self._sample, task)
            self._run.begin_batch()
            if allocator is not None and self._places_early and isinstance(task.indices, Sized):
                self._rows = Rows.of(allocator, len(task.indices))
        try:
            return super()._read_each(fetch, task, indices, start, allocator, may_skip)
        finally:
            self._rows = None
            self._run.end_samples()

    def anticipate(self, tasks: Iterable[Task]) -> None:
        # A collate function of the user's runs between batches, and may change files.
        if self._files.is_slow and self.spec.collate_fn is default_collate:
            self._files.expect(tasks)

    def close(self) -> None:
        self._files.close()

    def _finish_reading(self, stamps: list[float], start: int) -> list[float]:
        return stamps if self._rows is None else self._rows.render_all(stamps, start)

    def _sample(self, task: Task, index: Any) -> Any:
        if (fault := self._run.checks.fault) is not None:
            self.rejection = ProbeReport(strategy=self.name, verdict=fault, is_fault=True)
        if self.rejection is not None:
            return self._getitem(index)
        self._files.begin_sample(task, self.progress[POSITION], index)
        self._samples += 1
        is_watched = self._samples == 1 or self._lessons.watched < _WATCHED_SAMPLES
        if is_watched and not lowerings_hold():  # the first samples may have imported a library
            return self._getitem(index)
        if is_watched:
            sample = self._watch(index)
        elif self._payoff is None or self._files.is_slow:
            sample = self._defer(index, at_once=False)
        else:
            sample = self._time(index, self._payoff)
        if self._samples in _EARLY_CHECKS or not self._samples % _LATER_CHECKS:
            if self._run.steps == self._steps_before:
                reason = "its samples had no step that can be fused or cached, and no slow file"
                self.rejection = ProbeReport(strategy=self.name, verdict=reason)
            self._steps_before = self._run.steps
        return sample

    def _defer(self, index: Any, *, at_once: bool) -> Any:
        sample = self._run.sample(self.spec.dataset, index)
        if self._keeps_proxies:
            return self._lazy_collate.kept(sample)
        if self._rows is None:
            return materialise(sample)
        return self._rows.add(sample, self.progress[POSITION], at_once=at_once, is_final=True)

    def _time(self, index: Any, payoff: Payoff) -> Any:
        """Read a sample, eagerly if it is that one's turn, and report whether the cache pays."""
        before, started = self._work(), cpu_clock()
        sample = self._getitem(index) if payoff.is_eager_turn else self._defer(index, at_once=False)
        pays = payoff.record(cpu_clock() - started, self._work().since(before))
        if pays is not None or payoff.is_moot:
            self._payoff = None
        if pays:
            self.spec.decision.record(self.name, KEPT)
            self._report(ProbeReport(strategy=self.name, verdict=KEPT))
        elif pays is not None:
            self.rejection = ProbeReport(strategy=self.name, verdict=SLOWER)
        return sample

    def _work(self) -> Savings:
        assert self._run.tracer is not None
        run, librarian = self._run, self._run.tracer.librarian
        librarian.end_sample()
        unweighed = run.deferred_steps + run.one_offs + librarian.refusals
        return Savings(librarian.saved_seconds, librarian.stored_seconds, unweighed)

    def _watch(self, index: Any) -> Any:
        """Read a sample, noting whether it defers anything and where it needs pixels."""
        run = self._run
        run.places = set()
        self._lessons.watched += 1
        try:
            if run.tracer is not None and self._kept is not None:
                run.tracer.watch(self._kept.add)
            sample = self._defer(index, at_once=True)
        finally:
            if run.tracer is not None:
                run.tracer.watch(None)
            places, run.places = run.places or set(), None
        if new := places - self.spec.decision.materialised_at:
            self.spec.decision.materialised_at |= new
            self._report(ProbeReport(materialised_at=tuple(new)))
        is_due = self._samples.bit_count() == 1 and self._lessons.watched <= _WATCHED_SAMPLES
        if is_due and self._kept is not None and (kept := self._kept.means(self._samples)):
            self._report(ProbeReport(kept=kept))
        return sample
