"""What the iterator asks of an executor, which decides where and when the pipeline runs."""

from collections.abc import Iterable
from typing import Any, Protocol

from stoker.engine.sampling.epoch import EpochRun
from stoker.engine.supervision.skips import SkipLog
from stoker.introspect.changes import Patch
from stoker.pools.interface import WorkerHandle


class Executor(Protocol):
    handles: list[WorkerHandle]
    """Its workers. The list is kept up to date."""

    @property
    def sound(self) -> bool:
        """False once an error has left it unusable."""

    @property
    def finished(self) -> bool: ...

    def begin(self, run: EpochRun, skips: SkipLog | None, patches: Iterable[Patch] = ()) -> None:
        """An epoch. `patches` bring live workers up to date."""

    def next(self) -> Any:
        """The next batch. At the epoch's end it raises `StopIteration`."""

    def close(self) -> None: ...
