"""What the iterator asks of an executor, which decides where and when the pipeline runs."""

from typing import Any, Protocol

from stoker.engine.sampling.epoch import EpochRun
from stoker.engine.supervision.skips import SkipLog
from stoker.pools.interface import WorkerHandle


class Executor(Protocol):
    handles: list[WorkerHandle]
    """Its workers. The list is kept up to date."""

    @property
    def sound(self) -> bool:
        """False once an error has left it unusable."""

    @property
    def finished(self) -> bool: ...

    def begin(self, run: EpochRun, skips: SkipLog | None) -> None:
        """Begin an epoch."""

    def next(self) -> Any:
        """The next batch. At the epoch's end it raises `StopIteration`."""

    def close(self) -> None: ...
