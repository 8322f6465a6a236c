"""The pipeline: the one object that owns how indices become a batch. Any process."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Protocol

from stoker.fetch.stacking import Allocator
from stoker.metrics import plain_index
from stoker.plan.state import Cursor

Skips = Sequence[tuple[int, str]]
"""The position and the error of each sample that was left out."""

Answer = bool | None
"""True, False, or None if it is not known. The trainer then assumes the worst."""


class Task(NamedTuple):
    """A batch to load."""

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
    """A stream's position after the batch, if that is more than one batch past the last."""


class Traits(NamedTuple):
    """What is proved about the code that a pipeline runs."""

    stateless: Answer = None
    """No sample relies on the one before it."""
    needs_worker: Answer = None
    """False if the trainer may read a `private_copy`, whose making completes the proof."""
    threaded: bool = False
    """Whether a batch's samples seem safe to read on threads, when the trainer asks for that."""
    vectorized: bool = False
    """Whether a batch takes a few calls, so that its indices are best given all at once."""


class Emptied(Exception):
    """Every sample of the batch was skipped."""

    def __init__(self, skips: Skips) -> None:
        self.skips = skips


class Pipeline(Protocol):
    """Loads one epoch's batches. A stream's pipeline raises `StopIteration` at its end."""

    def run(self, task: Task, allocator: Allocator | None) -> Batch:
        """Load a whole batch. Without an allocator, it is in ordinary memory."""

    def read(self, task: Task, part: range, allocator: Allocator | None) -> Samples:
        """Read the samples at those positions."""

    def collate(self, task: Task, parts: Sequence[Samples], allocator: Allocator | None) -> Batch:
        """Join the parts into a batch. Their samples and skips must add up to the indices."""

    def anticipate(self, tasks: Iterable[Task]) -> None:
        """Announce the next tasks, so that a pipeline with many reads in flight can begin them."""

    def close(self) -> None: ...


def name_samples(indices: Any, batched: bool, position: int) -> str:
    """Describe the sample at `position` for a message, or the whole batch if there is none."""
    listed = list(indices) if batched else [indices]
    if 0 <= position < len(listed) or len(listed) == 1:
        return f"the sample at index {plain_index(listed[max(0, position)])!r}"
    shown = ", ".join(repr(plain_index(index)) for index in listed[:32])
    return f"the samples at indices [{shown}{', ...' if len(listed) > 32 else ''}]"
