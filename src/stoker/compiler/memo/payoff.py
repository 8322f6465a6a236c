"""Measuring whether a run with a cache is quicker than eager loading. Any process.

Tracing slows the dataset's own lines, which no entry's timing shows. So where the hits do not
clearly save more than that, a few samples are loaded eagerly and compared.
"""

import functools
from collections.abc import Callable
from typing import Any

from stoker.compiler.lazy.run import LazyRun
from stoker.compiler.memo.keeping import FILE_MARGIN, Librarian
from stoker.fetch.decision import Trial

_SAMPLES = 128
"""The hits are weighed after each so many samples."""
_CLEAR_GAIN = 1.5
_MAX_OTHER_SHARE = 0.25
_COUNTED_SAMPLE = 8
_COUNTED_METHODS = "call", "operates", "item", "update"
_MANY_STEPS, _OWN_STEP_SECONDS = 1000, 5e-6
"""A sample is mostly Python's loops if it has so many steps, and they take no longer on average."""
_FILLING_SECONDS = 1e-3


class Payoff:
    """Judges one epoch by its hits or, if the dataset is mostly loops, by its time alone."""

    def __init__(self, run: LazyRun, librarian: Librarian) -> None:
        self._run, self._librarian = run, librarian
        self._trial: Trial | None = None
        self._samples = self._hits = self._steps = 0
        self._needed = 0.0
        """The seconds that the hits so far must have saved, for their gain to be clear."""
        self._may_be_filling = self.is_over = False

    @property
    def is_eager_turn(self) -> bool:
        return self._trial is not None and self._trial.is_eager_turn

    def observe(self, load: Callable[[], Any]) -> Any:
        """Load a sample lazily. The steps of one sample are counted."""
        if self._samples != _COUNTED_SAMPLE or self._steps:
            return load()
        for name in _COUNTED_METHODS:
            setattr(self._run, name, functools.partial(self._count, getattr(self._run, name)))
        try:
            return load()
        finally:
            for name in _COUNTED_METHODS:
                delattr(self._run, name)

    def _count(self, method: Any, /, *arguments: Any, **keywords: Any) -> Any:
        self._steps += 1
        return method(*arguments, **keywords)

    def record(self, seconds: float, *, is_eager: bool) -> bool | None:
        """Add a sample's time, and return whether the cache pays, once that has been measured."""
        if self._trial is not None:
            return self._compare(self._trial, seconds, is_eager)
        is_hit, self._hits = self._librarian.hits > self._hits, self._librarian.hits
        self._needed += _CLEAR_GAIN * seconds if is_hit else FILE_MARGIN
        is_counted, self._samples = self._samples == _COUNTED_SAMPLE, self._samples + 1
        if is_counted and self._steps >= max(_MANY_STEPS, seconds / _OWN_STEP_SECONDS):
            self._trial, self._may_be_filling = Trial(), True
        elif not self._samples % _SAMPLES:
            self._weigh()
        return None

    def _compare(self, trial: Trial, seconds: float, is_eager: bool) -> bool | None:
        if self._may_be_filling and not is_eager:  # the least that a hit would take
            seconds = (seconds - _FILLING_SECONDS) / 2
        pays = trial.record(seconds, is_eager=is_eager)
        if pays and self._may_be_filling:  # which leaves it to the hits
            self._trial, self._may_be_filling = None, False
            return None
        self.is_over = pays is not None
        return pays

    def _weigh(self) -> None:
        librarian = self._librarian
        other_steps = self._run.steps - librarian.hits - librarian.refusals
        if librarian.is_slow or other_steps > _MAX_OTHER_SHARE * self._samples:
            self.is_over = True
        elif librarian.hits and librarian.saved_seconds < self._needed:
            self._trial = Trial()
