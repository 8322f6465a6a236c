"""The messages between a trainer and an actor, other than the worker's own. Used on both sides.

A proxy manages one worker from start to exit. An actor serves one proxy after another.
"""

from typing import Any, NamedTuple

from stoker.pools.interface import Record
from stoker.transport.receiving import Bytes


class Begin(NamedTuple):
    """Tells an actor to start a proxy. The spec is sent with it."""

    worker: int
    path: list[str]
    folder: str
    had: tuple[int, int]
    """An epoch, and how many of its batches the trainer has from this worker's lost predecessor.

    Those batches and all earlier ones are loaded again, to repeat their random draws, but are not
    sent.
    """


class WorkerStatus(NamedTuple):
    """A copy of a worker's status page. An actor sends it on request, and when the worker dies."""

    record: Record
    batch: int
    position: int
    stack: str


class Answer(NamedTuple):
    """An actor's reply: the worker's next messages, with at most one batch among them."""

    sequence: int
    time: float
    """The time of sending, on the actor's clock."""
    messages: list[Any]
    """The worker's messages. A `Started` comes first, and a `WorkerStatus` last if it dies."""
    memory: dict[int, Bytes]
    """The buffers of that batch."""
