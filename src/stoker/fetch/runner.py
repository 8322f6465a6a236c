"""The runner, which verifies and times strategies and falls back on eager loading. Any process."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar, Protocol

from stoker.fetch.decision import KEPT, KeptValue, Trial
from stoker.fetch.interface import Batch, Pipeline, Samples, Task
from stoker.fetch.map_style import MapPipeline, summary
from stoker.fetch.probe import ProbeReport
from stoker.fetch.progress import POSITION, WHOLE_BATCH
from stoker.fetch.stacking import Allocator
from stoker.metrics import clock

_PAUSES = 1, 7, 63, 511  # batches, after so many refusals in a row
SLOWER = "it was measured to be no quicker than eager loading"


class Declined(Exception):
    """A strategy cannot load this batch."""


class Differs(Exception):
    """A strategy gave other data than eager loading does."""


class BatchStrategy:
    """Loads a batch in a few calls. It has no side effect, so a batch can be loaded again."""

    name: ClassVar[str]
    refusals: ClassVar[tuple[type[BaseException], ...]] = (Declined,)
    mismatches: ClassVar[tuple[type[BaseException], ...]] = (Differs,)
    is_timed = False
    """Whether eager loading might be quicker."""
    has_learnt = False
    """Whether the last batch took a step that this process has not verified."""
    kept: tuple[KeptValue, ...] = ()
    """What it keeps in the cache, until that has been reported."""

    def accepts(self, indices: Any) -> bool:
        """Whether to try these indices. Passing over a batch does not count as a refusal."""
        return True

    def load(self, task: Task, allocator: Allocator | None) -> Batch | Samples:
        """Return the batch, or its samples for the collate function."""
        raise NotImplementedError

    def undo(self) -> None:
        """Put back the generators that the last `load` drew from."""

    def verify(self, task: Task) -> float:
        """Compare with eager loading, and return an eager sample's seconds, or 0 if unknown."""
        return 0.0

    def close(self) -> None:
        """End the epoch."""


class SampleStrategy(Pipeline, Protocol):
    """Runs the dataset's code once a sample, side effects included, so nothing is read twice."""

    name: ClassVar[str]
    leads: bool
    """Whether it also takes the batches that a batch strategy, still on trial, declines."""
    rejection: ProbeReport | None
    """Why it has stopped, once it has. It then reads eagerly."""

    @property
    def is_timed(self) -> bool:
        """Whether the clock can judge it. A cache, for one, pays only in later epochs."""

    @property
    def one_offs(self) -> int:
        """How often it has done slow work that is needed only once, which spoils a timing."""


class Runner:
    """An epoch's pipeline: it tries the batch strategy, the sample strategy, then eager loading.

    Its verdicts go into the spec's `Decision`, and to the trainer through `report`.
    """

    def __init__(
        self,
        eager: MapPipeline,
        whole: BatchStrategy | None,
        each: SampleStrategy | None,
        report: Callable[[ProbeReport], None],
        patience: float = 0.0,
    ) -> None:
        """`patience` is the seconds of loading that pass before the batch strategy is tried."""
        self._eager, self._whole, self._each, self._report = eager, whole, each, report
        self._decision, self._patience = eager.spec.decision, patience
        self._trial = Trial() if whole is None else self._decision.trials[whole.name]

    def run(self, task: Task, allocator: Allocator | None) -> Batch:
        whole = self._whole
        if whole is None or task.singly or task.avoid or not whole.accepts(task.indices):
            return self._run_samples(task, allocator)
        trial = self._trial
        if trial.pause > 0 or self._patience > 0:
            started, trial.pause = clock(), trial.pause - 1
            batch = self._run_samples(task, allocator)
            self._patience -= clock() - started
            return batch
        if not whole.is_timed or whole.name in self._decision.verdicts:
            return self._attempt(whole, task, allocator)
        started, is_eager, was_verified = clock(), trial.is_eager_turn, trial.is_verified
        batch = (
            self._eager.run(task, allocator) if is_eager else self._attempt(whole, task, allocator)
        )
        is_usual = whole.is_timed and not (trial.refusals or whole.has_learnt or batch.skips)
        if is_eager or (was_verified and is_usual):
            self._record(whole.name, (clock() - started) / len(task.indices), is_eager)
        return batch

    def _attempt(self, whole: BatchStrategy, task: Task, allocator: Allocator | None) -> Batch:
        """Load by the batch strategy, or else sample by sample, which raises a dataset's error."""
        trial, eager, started, fault = self._trial, self._eager, clock(), ""
        eager.progress[POSITION] = WHOLE_BATCH
        try:
            if trial.is_verified:
                result = whole.load(task, allocator)
                if whole.has_learnt:
                    whole.undo()
                    trial.is_verified = False
            if not trial.is_verified:
                trial.eager_estimate, trial.is_verified = whole.verify(task), True
                result = whole.load(task, allocator)
        except whole.mismatches as mismatch:
            self._conclude(ProbeReport(strategy=whole.name, verdict=str(mismatch), is_fault=True))
        except whole.refusals:
            trial.pause = _PAUSES[min(trial.refusals, len(_PAUSES) - 1)]
            trial.refusals += 1
            # One refusal is not enough: the dataset may open a file on first use.
            if trial.refusals >= 2 and not trial.has_succeeded:
                reason = "its first batches had a step that cannot run once a batch"
                self._conclude(ProbeReport(strategy=whole.name, verdict=reason))
        except Exception as error:
            fault = f"it raised an error that eager loading does not ({summary(error)})"
        else:
            trial.has_succeeded, trial.refusals = True, 0
            if whole.kept:
                self._report(ProbeReport(kept=whole.kept))
                whole.kept = ()
            if isinstance(result, Batch):
                eager.meter.count(clock() - started, len(task.indices), 1)
                return result
            eager.meter.count(clock() - started, len(task.indices))
            return eager.collate(task, [result], None)
        batch = self._run_samples(task, allocator)
        if fault and not batch.skips:
            self._conclude(ProbeReport(strategy=whole.name, verdict=fault, is_fault=True))
        return batch

    def _run_samples(self, task: Task, allocator: Allocator | None) -> Batch:
        each = self._each
        if each is None or not (each.leads or self._whole is None):
            return self._eager.run(task, allocator)
        if self._is_timing(each, task):
            samples = self.read(task, range(len(task.indices)), allocator)
            return self.collate(task, [samples], allocator)
        try:
            return each.run(task, allocator)
        finally:
            self._conclude(each.rejection)

    def read(self, task: Task, part: range, allocator: Allocator | None) -> Samples:
        """Read those positions. While the sample strategy is on trial, they go one at a time."""
        skips: list[tuple[int, str]] = []
        values, start = [], part.start
        while start < part.stop:
            is_timing = self._each is not None and self._is_timing(self._each, task)
            piece = range(start, start + 1 if is_timing else part.stop)
            read = self._read_piece(task, piece, allocator, is_timing)
            values += read.values
            skips += read.skips
            start = piece.stop
        return Samples(values, skips)

    def _read_piece(
        self, task: Task, piece: range, allocator: Allocator | None, is_timing: bool
    ) -> Samples:
        if (each := self._each) is None:
            return self._eager.read(task, piece, allocator)
        is_eager = is_timing and self._decision.trials[each.name].is_eager_turn
        started, one_offs = clock(), each.one_offs
        try:
            read = (self._eager if is_eager else each).read(task, piece, allocator)
        finally:
            self._conclude(each.rejection)
        if is_timing and each.one_offs == one_offs and each.is_timed:
            self._record(each.name, clock() - started, is_eager)
        return read

    def _is_timing(self, each: SampleStrategy, task: Task) -> bool:
        is_open = each.name not in self._decision.verdicts and each.is_timed
        return is_open and type(task.indices) is list and bool(task.indices) and not task.singly

    def _record(self, name: str, seconds: float, is_eager: bool) -> None:
        if (pays := self._decision.trials[name].record(seconds, is_eager=is_eager)) is not None:
            self._conclude(ProbeReport(strategy=name, verdict=KEPT if pays else SLOWER))

    def _conclude(self, report: ProbeReport | None) -> None:
        """Store and report a verdict, and stop using a strategy that it rejects."""
        if report is None:
            return
        self._decision.record(report.strategy, report.verdict)
        self._report(report)
        if self._whole is not None and self._decision.rejects(self._whole.name):
            self._whole = None
        if self._each is not None and self._decision.rejects(self._each.name):
            self._each.close()
            self._each = None
        if self._whole is None and self._each is None:
            # Later calls go straight to the eager pipeline, and so cost nothing extra.
            for name in "run", "read", "collate", "anticipate":
                setattr(self, name, getattr(self._eager, name))

    def collate(self, task: Task, parts: Sequence[Samples], allocator: Allocator | None) -> Batch:
        return self._eager.collate(task, parts, allocator)

    def anticipate(self, tasks: Iterable[Task]) -> None:
        (self._each or self._eager).anticipate(tasks)

    def close(self) -> None:
        for part in self._whole, self._each, self._eager:
            if part is not None:
                part.close()
