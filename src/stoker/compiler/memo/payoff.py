"""Measuring whether a run with a cache is quicker than eager loading. Any process.

Tracing slows the dataset's own lines, which no entry's timing shows. So where the skipped calls do
not clearly outweigh that, a few samples are loaded eagerly and compared.
"""

import statistics
from typing import NamedTuple

from stoker.fetch.decision import Trial

_WINDOW = 32
"""The gains are weighed after each so many samples."""
_CLEAR_GAIN = 1.5
_MISS_OVERHEAD = 3
"""Tracing costs a miss about so many times what it costs a hit."""
_GROUP = 2
"""So many samples make one timing."""


class Savings(NamedTuple):
    """What a run has done so far, or what one sample has."""

    skipped_seconds: float
    """How long the calls that were found once took."""
    stored_seconds: float
    """How much time the hits on the values that were stored will save."""
    unweighed: int
    """The steps whose gain has no timing, and the values for which the cache had no room."""

    def since(self, before: "Savings") -> "Savings":
        return Savings(*(now - then for now, then in zip(self, before, strict=True)))  # type: ignore[arg-type]


class Payoff:
    """Judges a process's samples, once while the cache fills and once after that."""

    def __init__(self) -> None:
        self.is_moot = False
        """Whether the latest sample ended a window in which most gains had no timing."""
        self._window: list[tuple[float, Savings]] = []
        self._trial: Trial | None = None
        self._timings: list[float] = []
        self._is_filling = self._may_fill = False

    @property
    def is_eager_turn(self) -> bool:
        return self._trial is not None and self._trial.is_eager_turn

    def record(self, seconds: float, work: Savings) -> bool | None:
        """Add a sample, and return whether the cache pays, once that has been measured."""
        self.is_moot = False
        if work.stored_seconds and self._may_fill:
            return None
        # A miss that is quicker than eager loading after this credit leads to a hit that is too.
        seconds -= _MISS_OVERHEAD * work.stored_seconds
        if self._trial is not None:
            self._is_filling |= work.stored_seconds > 0
            return None if work.unweighed else self._compare(self._trial, seconds)
        self._window.append((seconds, work))
        return self._weigh() if len(self._window) == _WINDOW else None

    def _weigh(self) -> bool | None:
        """Return True if the window's hits have clearly paid, and begin a trial if in doubt."""
        weighed = [(seconds, work) for seconds, work in self._window if not work.unweighed]
        self._window.clear()
        if 2 * len(weighed) < _WINDOW:
            self.is_moot = True
        elif sum(work.skipped_seconds - _CLEAR_GAIN * seconds for seconds, work in weighed) < 0:
            self._trial = Trial()
        elif not any(work.stored_seconds for _, work in weighed):
            return True
        return None

    def _compare(self, trial: Trial, seconds: float) -> bool | None:
        self._timings.append(seconds)
        if len(self._timings) < _GROUP:
            return None
        pays = trial.record(statistics.fmean(self._timings), is_eager=trial.is_eager_turn)
        self._timings.clear()
        if pays and self._is_filling:  # which leaves the verdict to the hits
            self._trial, self._is_filling, self._may_fill = None, False, True
            return None
        return pays
