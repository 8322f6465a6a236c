"""What the engine asks of a pool of workers, wherever they run. Used in the trainer."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol

from stoker.fetch.progress import Progress
from stoker.transport.codec import Serialized, SerializedBatch


class PoolTraits(NamedTuple):
    shares_memory: bool
    """Its workers use this machine's memory, and their process ids mean something here."""
    copies_batches: bool
    """Whatever a worker sends is copied on its way, so stealing work does not pay."""
    survives_crashes: bool


@dataclass
class Record:
    """What is known of a worker's process."""

    pid: int | None = None
    exitcode: int | None = None
    refusal: str | None = None


class Died(NamedTuple):
    """An event: the worker is gone, and every message that it completed has been reported."""


class Lost(NamedTuple):
    """An event: a remote worker went with its actor or node, and what it was doing is unknown."""

    node: str
    reason: str
    started_at: float
    replay: Callable[[], None] | None
    """Has a new worker do all that this one was asked to, and so reach the same state."""


class Status(Protocol):
    @property
    def progress(self) -> Progress: ...


class Buffers(Protocol):
    """The memory in which a worker's batches arrive."""

    def hold(self, batch: SerializedBatch, at_once: int = 0) -> Any:
        """What `open` needs, even if the worker is gone by then.

        The buffers of `at_once` batches may come free before the worker is next written to.
        """

    def open(self, batch: SerializedBatch, held: Any) -> Any:
        """The batch. It is writable, and nothing else writes to it while a view of it exists."""

    def discard(self, batch: SerializedBatch) -> None: ...


class WorkerHandle(Protocol):
    """One worker. From `pid` on, this is the part of `multiprocessing.Process` that users call."""

    worker: int
    record: Record
    ended_by_user: bool

    @property
    def status_page(self) -> Status:
        """For a remote worker, a copy made at its death or at the last `stack()`."""

    @property
    def buffers(self) -> Buffers: ...

    @property
    def is_starting(self) -> bool: ...

    def post(self, message: object) -> None:
        """Queue a message, without starting the worker for it."""

    def stack(self) -> str: ...

    @property
    def pid(self) -> int | None: ...

    @property
    def exitcode(self) -> int | None: ...

    def is_alive(self) -> bool: ...

    def join(self, timeout: float | None = None) -> None: ...

    def terminate(self) -> None: ...


class Pool(Protocol):
    """`ProcessPool` says what each method does. Only `wait` waits for a worker."""

    traits: ClassVar[PoolTraits]
    waiting: bool

    @property
    def workers(self) -> Mapping[int, WorkerHandle]: ...

    @property
    def fork_seconds(self) -> float:
        """What it cost the trainer to fork for this pool, if it did."""

    def serialize(self, value: object) -> Serialized:
        """Pickle it in the way that these workers can load."""

    def add(self, worker: int) -> WorkerHandle: ...

    def remove(self, handle: WorkerHandle) -> None: ...

    def submit(self, worker: int, message: object) -> None: ...

    def flush(self) -> None: ...

    def return_buffers(self) -> None: ...

    def wait(self, seconds: float | None) -> Sequence[tuple[WorkerHandle, Any]]: ...

    def explain(self, handle: WorkerHandle, stack: str) -> list[str]:
        """What this kind of pool can tell of why a worker has not started, or is stuck."""

    def close(self) -> None: ...
