"""Which strategies a loader uses, and the measurements behind that choice. Any process.

Every strategy gives the same data as eager loading, so nothing here can change a batch.
"""

import collections
import statistics
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from torch.utils.data import Subset

T = TypeVar("T")

KEPT = ""
"""The verdict on a strategy that stays in use. Any other verdict is why it was rejected."""

_MIN_TIMINGS, _MIN_TIMINGS_TO_REJECT, _MAX_TIMINGS = 3, 8, 32
_CLEAR_GAIN, _TIE = 0.75, 1.03
_ESTIMATE_MARGIN = 3  # the estimate comes from a few cold samples, so it is rough
_RETRY_FACTOR = 8


class KeptValue(NamedTuple):
    """A value that the cache keeps for each sample. A line is a file's name and a number."""

    line: tuple[str, int]
    """The line of its last step."""
    stopped_at: tuple[str, int]
    """The line that needs it for another step, or ("", 0) if it is returned."""
    reason: str
    size: int
    seconds: float
    """The time that a hit saves."""


class Trial:
    """A process's experience of one strategy. Times are in seconds a sample."""

    def __init__(self) -> None:
        self.is_verified = self.has_succeeded = False
        self.refusals = 0
        """How many batches in a row the strategy has declined."""
        self.pause = 0
        """How many batches pass before it is tried again."""
        self.eager_estimate = 0.0
        self.reusable: Any = None
        """The state that the strategy keeps from one epoch for the next."""
        self._own: list[float] = []
        self._eager: list[float] = []

    @property
    def is_eager_turn(self) -> bool:
        return len(self._own) >= _MIN_TIMINGS and len(self._eager) < len(self._own)

    def record(self, seconds: float, *, is_eager: bool) -> bool | None:
        """Add a timing, and return whether the strategy pays, or None while that is unclear."""
        (self._eager if is_eager else self._own).append(seconds)
        if len(self._own) < _MIN_TIMINGS:
            return None
        own, count = statistics.median(self._own), len(self._eager)
        if count < _MIN_TIMINGS:
            return _ESTIMATE_MARGIN * own < self.eager_estimate or None
        eager = statistics.median(self._eager)
        if own < _CLEAR_GAIN * eager:
            return True
        if count >= _MIN_TIMINGS_TO_REJECT and eager < _CLEAR_GAIN * own:
            return False
        return own < _TIE * eager if count >= _MAX_TIMINGS else None


class Decision:
    """A loader's verdicts on its strategies, kept from epoch to epoch.

    Each worker starts with a copy of the trainer's, and reports the verdicts that it reaches.
    """

    def __init__(self) -> None:
        self._epoch = 0
        self._outline: list[int] | None = None
        self.walked: tuple[dict[str, Any], dict[str, Any]] | None = None
        """The roots of this epoch's search for generators in this process, and what it found."""
        self._start_again()

    def _start_again(self) -> None:
        self.verdicts: dict[str, str] = {}
        self.materialised_at: set[tuple[str, int, str]] = set()
        """The file, line and transform of each place where the lazy strategy needed pixels."""
        self.kept: dict[tuple[str, int], KeptValue] = {}
        self.trials: dict[str, Trial] = collections.defaultdict(Trial)
        self.hints: dict[str, Any] = {}
        self._retry_epoch = _RETRY_FACTOR * max(1, self._epoch)

    def __getstate__(self) -> dict[str, Any]:
        """Return what workers need, so that an unchanged spec pickles alike in every epoch."""
        return vars(Decision()) | {
            name: getattr(self, name) for name in ("verdicts", "materialised_at", "hints")
        }

    def begin_epoch(self, dataset: Any, collate_fn: Any) -> None:
        """Start again if other code will run, or when it is time to retry what was rejected."""
        self._epoch, self.walked = self._epoch + 1, None
        before, self._outline = self._outline, _outline(dataset, collate_fn)
        is_due = self._epoch >= self._retry_epoch and set(self.verdicts.values()) != {KEPT}
        if is_due or before not in (None, self._outline):
            self._start_again()

    def is_about(self, dataset: Any, collate_fn: Any) -> bool:
        """Whether the dataset still seems to run the code that the verdicts were reached on."""
        return self._outline in (None, _outline(dataset, collate_fn))

    def record(self, strategy: str, verdict: str) -> None:
        """Store a verdict. Where workers disagree, the first rejection stands."""
        if not self.rejects(strategy):
            self.verdicts[strategy] = verdict

    def rejects(self, strategy: str) -> bool:
        return self.verdicts.get(strategy, KEPT) != KEPT

    def hint(self, name: str, find: Callable[[], T]) -> T:
        """Return `find()`, or what it returned earlier. A hint may be stale, so it is no proof."""
        if name not in self.hints:
            self.hints[name] = find()
        return self.hints[name]  # type: ignore[no-any-return]


def _outline(dataset: Any, collate_fn: Any) -> list[int]:
    """Return the ids of the dataset, of its transforms and of the collate function."""
    parts = [collate_fn, dataset]
    while type(dataset) is Subset:
        parts.append(dataset := dataset.dataset)
    parts.append(getattr(type(dataset), "__getitem__", None))
    if type(dataset).__dictoffset__:
        parts += filter(callable, list(object.__getattribute__(dataset, "__dict__").values()))
    return list(map(id, parts))
