"""The pipeline: the one object that owns how indices become a batch. Any process."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Protocol

from stoker.fetch.stacking import Allocator
from stoker.metrics import plain_index
from stoker.plan.state import Cursor

Skips = Sequence[tuple[int, str]]
"""The position and the error of each sample that was left out."""

Answer = bool | None
"""None where it is not known. The trainer then takes the safe way."""


class Task(NamedTuple):
    """One batch to load."""

    number: int
    indices: Any
    ranges: tuple[range, ...] = ()
    """Positions that can be read apart, and so stolen. If there are any, they cover the batch."""
    avoid: tuple[int, ...] = ()
    """Positions whose samples kill their worker, and are skipped unread."""
    singly: bool = False
    """Read one index at a time, so that a crash shows which one caused it."""


class Samples(NamedTuple):
    values: Any
    skips: Skips


class Batch(NamedTuple):
    value: Any
    skips: Skips = ()
    cursor: Cursor | None = None
    """A stream's place after it, if that is more than one batch past the place before."""


class Traits(NamedTuple):
    """What is proved about the code that a pipeline runs."""

    stateless: Answer = None
    """No sample relies on the one before it."""
    needs_worker: Answer = None
    """If not, the trainer may read a `private_copy`, whose making completes the proof."""
    threaded: bool = False
    """It looks as if it can read a batch's samples on threads, when the trainer asks for that."""
    vectorized: bool = False
    """It loads a batch in a few calls, so it is best given all the indices at once."""


class Emptied(Exception):
    """Every sample of the batch was skipped."""

    def __init__(self, skips: Skips) -> None:
        self.skips = skips


class Pipeline(Protocol):
    """One epoch's. A stream's raises `StopIteration` in place of a batch at its end."""

    def run(self, task: Task, allocator: Allocator | None) -> Batch:
        """The whole batch. Without an allocator, it is in ordinary memory."""

    def read(self, task: Task, part: range, allocator: Allocator | None) -> Samples:
        """The samples at those positions."""

    def collate(self, task: Task, parts: Sequence[Samples], allocator: Allocator | None) -> Batch:
        """It raises unless the samples and skips of the parts add up to the indices."""

    def anticipate(self, tasks: Iterable[Task]) -> None:
        """These come next. A pipeline that has many reads in flight begins on them."""

    def close(self) -> None: ...


def name_samples(indices: Any, batched: bool, position: int) -> str:
    """The sample at `position`, or all of the batch where that is not one."""
    listed = list(indices) if batched else [indices]
    if 0 <= position < len(listed) or len(listed) == 1:
        return f"the sample at index {plain_index(listed[max(0, position)])!r}"
    shown = ", ".join(repr(plain_index(index)) for index in listed[:32])
    return f"the samples at indices [{shown}{', ...' if len(listed) > 32 else ''}]"
