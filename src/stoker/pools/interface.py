"""The interface between the engine and a pool of workers, local or remote. Runs in the trainer."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol

from stoker.fetch.progress import Progress
from stoker.transport.codec import Serialized, SerializedBatch


class PoolTraits(NamedTuple):
    shares_memory: bool
    """Whether the workers use this machine's memory, and their process ids are valid here."""
    copies_batches: bool
    """Whether everything that a worker sends is copied, so that work stealing does not pay."""
    survives_crashes: bool


@dataclass
class Record:
    """The known state of a worker's process."""

    pid: int | None = None
    exitcode: int | None = None
    refusal: str | None = None


class Died(NamedTuple):
    """An event: the worker has exited, and all its complete messages have been reported."""


class Lost(NamedTuple):
    """An event: a remote worker was lost with its actor or node, and its progress is unknown."""

    node: str
    reason: str
    started_at: float
    replay: Callable[[], None] | None
    """Makes a new worker repeat all of this worker's tasks, so that it reaches the same state."""


class Status(Protocol):
    @property
    def progress(self) -> Progress: ...


class Buffers(Protocol):
    """The memory in which a worker's batches arrive."""

    def hold(self, batch: SerializedBatch, at_once: int = 0) -> Any:
        """Return what `open` needs, and keep it valid even if the worker exits in the meantime.

        The buffers of up to `at_once` batches may be released before the next message to the
        worker.
        """

    def open(self, batch: SerializedBatch, held: Any) -> Any:
        """Rebuild the batch. It is writable, and nothing else writes to it while a view exists."""

    def discard(self, batch: SerializedBatch) -> None: ...


class WorkerHandle(Protocol):
    """A handle on one worker. `pid` and the later members imitate `multiprocessing.Process`."""

    worker: int
    record: Record
    ended_by_user: bool

    @property
    def status_page(self) -> Status:
        """The worker's status page. A remote one is a copy from its death or the last `stack()`."""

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
    """A pool of workers. `ProcessPool` documents the methods. Only `wait` blocks on a worker."""

    traits: ClassVar[PoolTraits]
    waiting: bool

    @property
    def workers(self) -> Mapping[int, WorkerHandle]: ...

    @property
    def fork_seconds(self) -> float:
        """The time that the trainer spent forking for this pool, or 0 if it did not fork."""

    def serialize(self, value: object) -> Serialized:
        """Pickle a value in a way that these workers can load."""

    def add(self, worker: int) -> WorkerHandle: ...

    def remove(self, handle: WorkerHandle) -> None: ...

    def submit(self, worker: int, message: object) -> None: ...

    def flush(self) -> None: ...

    def return_buffers(self) -> None: ...

    def wait(self, seconds: float | None) -> Sequence[tuple[WorkerHandle, Any]]: ...

    def explain(self, handle: WorkerHandle, stack: str) -> list[str]:
        """Return the likely reasons why a worker has not started, or is stuck."""

    def close(self) -> None: ...
