"""The interface of an executor, which decides where and when the pipeline runs."""

from typing import Any, Protocol

from stoker.engine.sampling.epoch import EpochRun
from stoker.engine.supervision.skips import SkipLog
from stoker.pools.interface import WorkerHandle


class Executor(Protocol):
    handles: list[WorkerHandle]
    """The executor's workers. The list is updated in place."""

    @property
    def sound(self) -> bool:
        """Whether the executor is still usable after the errors that it has raised."""

    @property
    def finished(self) -> bool: ...

    def begin(self, run: EpochRun, skips: SkipLog | None) -> None:
        """Begin an epoch."""

    def next(self) -> Any:
        """Return the next batch, or raise `StopIteration` at the epoch's end."""

    def close(self) -> None: ...
