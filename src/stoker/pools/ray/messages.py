"""What a trainer and an actor say besides the worker's own messages. Both sides.

A proxy is the life of one worker. An actor serves one proxy after another.
"""

from typing import Any, NamedTuple

from stoker.pools.interface import Record
from stoker.transport.receiving import Bytes


class Begin(NamedTuple):
    """To an actor, with the spec: begin a proxy."""

    worker: int
    path: list[str]
    folder: str
    had: tuple[int, int]
    """An epoch, and how many of its batches the trainer has from this worker's lost predecessor.
    Those and all earlier ones are loaded again, for their random draws, but not sent."""


class WorkerStatus(NamedTuple):
    """From an actor, when asked and when its worker has died: a copy of its status page."""

    record: Record
    batch: int
    position: int
    stack: str


class Answer(NamedTuple):
    """From an actor: the worker's next messages, with at most one batch among them."""

    sequence: int
    time: float
    """On the actor's clock."""
    messages: list[Any]
    """The worker's own, after one `Started` and before one `WorkerStatus` if it dies."""
    memory: dict[int, Bytes]
    """The buffers of that batch."""
