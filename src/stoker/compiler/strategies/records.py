"""What the lazy strategies for streams and for `__getitems__` share. Any process.

Their code handles many records in one call, and so has no index for each image.
"""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import IO, Any

from stoker import torch_internals
from stoker.compiler.explain import Explanation, refused
from stoker.compiler.graph.keeping import Keeper, Steps
from stoker.compiler.graph.sources import Source
from stoker.compiler.lazy.files import Files
from stoker.compiler.lazy.run import LazyRun
from stoker.compiler.lazy.values import materialise
from stoker.compiler.memo.summary import KeptValues
from stoker.compiler.registry import lowerings_hold
from stoker.compiler.strategies.lazy import Lessons
from stoker.compiler.strategies.lazy_explanation import explain_fusing
from stoker.compiler.strategies.record_hints import RecordHints, guess
from stoker.fetch.decision import KEPT
from stoker.fetch.probe import ProbeReport
from stoker.fetch.spec import FetchSpec

NAME = "lazy"

_WATCHED_SAMPLES = 16
_VALUES_A_STEP = 20_000
"""Deferring a step on fewer pixels than this costs more than it saves."""
_VALUES_A_BYTE = 4
"""What a hit on a file saves, for each of its bytes."""


def hints(spec: FetchSpec) -> RecordHints:
    return spec.decision.hint("records", lambda: guess(spec.roots()))


def explain(spec: FetchSpec) -> Explanation:
    rejection, otherwise = spec.decision.verdicts.get(NAME, KEPT), refused("it has no image steps")
    if not (steps := hints(spec).image_steps):
        return otherwise
    return explain_fusing([*steps], otherwise, rejection, spec.decision.materialised_at)


class _RecordKeeper(Keeper):
    """Counts steps as fixed if they have ever come before a draw, which may be another image's."""

    def observe(self, steps: Steps) -> None:
        super().observe(steps)
        self.random.clear()


class RecordFiles(Files):
    """Reads each file whole. A proxy may wait long in a buffer, and must not depend on its file."""

    sample_name = ""

    def __init__(self, spec: FetchSpec) -> None:
        super().__init__(spec.dataset, spec.cache, None)
        self.keeper = None if spec.cache is None else _RecordKeeper(spec.dataset, spec.cache)
        self.keyed_bytes = 0
        self._keeps_at_once = not hints(spec).encodes

    def recall(self, file: IO[bytes], reader: str) -> Source | None:
        return None

    def recall_by_name(self, name: str, status: os.stat_result, reader: str) -> Source | None:
        return None

    def _with_origin(self, source: Source, status: os.stat_result | None, reader: str) -> Source:
        """Begin to watch for draws anew. Contents that may be made here are kept if they recur."""
        if (keeper := self.keeper) is None:
            return source
        if keeper.is_watching:
            keeper.watch(True)
        source.link = None
        self.keyed_bytes += len(source.contents())
        if not self._keeps_at_once and keeper.cache.wants(0):
            slot = f"sight of {source.digest.hex()}"
            source.may_be_kept = keeper.cache.differs(slot, "")
            keeper.cache.fill(slot, "seen")
        return source


class RecordRun:
    """Holds an epoch's lazy run, watches its first samples, and stops it if they gain nothing."""

    def __init__(self, spec: FetchSpec, report: Callable[[ProbeReport], None]) -> None:
        self._spec, self._report, trial = spec, report, spec.decision.trials[NAME]
        self._lessons = trial.reusable = trial.reusable or Lessons()
        self.files = RecordFiles(spec)
        if self.files.keeper is not None:
            self.files.keeper.fixed = self._lessons.fixed
        self.run = LazyRun(self.files, self._lessons.sites)
        self._kept = None if self.run.tracer is None else KeptValues(self.run.tracer)
        self._samples = 0

    @property
    def may_defer(self) -> bool:
        if (fault := self.run.checks.fault) is not None:
            self.conclude(fault, is_fault=True)
        is_rejected = self._spec.decision.rejects(NAME)
        return not is_rejected and not torch_internals.has_modes() and lowerings_hold()

    def conclude(self, verdict: str, *, is_fault: bool = False) -> None:
        if not self._spec.decision.rejects(NAME):
            self._spec.decision.record(NAME, verdict)
            self._report(ProbeReport(strategy=NAME, verdict=verdict, is_fault=is_fault))

    @contextlib.contextmanager
    def batch(self, size: int) -> Iterator[None]:
        """Enclose the loading of a batch, which the cache of calls takes for one sample."""
        if self.run.tracer is not None:
            self.run.tracer.records = size
        self.run.begin_batch()
        self.run.begin_sample()
        try:
            yield
        finally:
            self.run.end_samples()

    def read(self, step: Callable[[], Any], samples: int) -> Any:
        """Return `step()`, which reads so many samples. The first are watched."""
        self._samples += samples
        if self._lessons.watched >= _WATCHED_SAMPLES:
            return step()
        with self._watching():
            self._lessons.watched += samples
            return step()

    @contextlib.contextmanager
    def _watching(self) -> Iterator[None]:
        """Note which steps come before a draw, and which lines need pixels."""
        run, decision = self.run, self._spec.decision
        run.places = set()
        if run.tracer is not None and self._kept is not None:
            run.tracer.watch(self._kept.add)
        try:
            yield
        finally:
            if run.tracer is not None:
                run.tracer.watch(None)
            places, run.places = run.places or set(), None
        if new := places - decision.materialised_at:
            decision.materialised_at |= new
            self._report(ProbeReport(materialised_at=tuple(new)))
        if self._kept is not None and (kept := self._kept.means(self._lessons.watched)):
            self._report(ProbeReport(kept=kept))

    def judge(self) -> None:
        """Stop if the samples so far have gained too little. Call this between batches."""
        run = self.run
        if self._samples < _WATCHED_SAMPLES or run.steps > run.deferred_steps:
            return
        values = run.deferred_values + _VALUES_A_BYTE * self.files.keyed_bytes
        if values <= _VALUES_A_STEP * run.deferred_steps or not run.steps:
            self.conclude("its samples are too small to gain, or have no step that can")

    def collate(self, samples: Any) -> Any:
        """Run the loader's collate function lazily too, so that what it ignores is not computed."""
        return materialise(self.run.enter(self._spec.collate_fn, samples))
