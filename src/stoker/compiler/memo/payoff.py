"""Measuring whether a warm cache of pure work is quicker than eager loading. Any process.

Tracing slows the dataset's own lines, which no entry's timing shows. So where the hits do not
clearly save more than that, a few samples are loaded eagerly and compared.
"""

from stoker.compiler.lazy.run import LazyRun
from stoker.compiler.memo.keeping import FILE_MARGIN, Librarian
from stoker.fetch.decision import Trial

_SAMPLES = 128
"""The hits are weighed after each so many samples."""
_CLEAR_GAIN = 1.5
_MAX_OTHER_SHARE = 0.25


class Payoff:
    """Judges one epoch, unless that is still filling the cache or has other deferred steps."""

    def __init__(self, run: LazyRun, librarian: Librarian) -> None:
        self._run, self._librarian = run, librarian
        self._trial: Trial | None = None
        self._samples = self._hits = 0
        self._needed = 0.0
        """The seconds that the hits so far must have saved, for their gain to be clear."""
        self.is_over = False

    @property
    def is_eager_turn(self) -> bool:
        return self._trial is not None and self._trial.is_eager_turn

    def record(self, seconds: float, *, is_eager: bool) -> bool | None:
        """Add a sample's time, and return whether the cache pays, once that has been measured."""
        if self._trial is not None:
            pays = self._trial.record(seconds, is_eager=is_eager)
            self.is_over = pays is not None
            return pays
        is_hit, self._hits = self._librarian.hits > self._hits, self._librarian.hits
        self._needed += _CLEAR_GAIN * seconds if is_hit else FILE_MARGIN
        self._samples += 1
        if not self._samples % _SAMPLES:
            self._weigh()
        return None

    def _weigh(self) -> None:
        librarian = self._librarian
        other_steps = self._run.steps - librarian.hits - librarian.refusals
        if librarian.is_slow or other_steps > _MAX_OTHER_SHARE * self._samples:
            self.is_over = True
        elif librarian.hits and librarian.saved_seconds < self._needed:
            self._trial = Trial()
