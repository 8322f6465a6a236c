"""A batch between its worker's message and its delivery. Runs in the trainer."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from stoker.engine.device import Stage
from stoker.pools.interface import WorkerHandle
from stoker.worker.protocol import Loaded


@dataclass(slots=True)
class ReceivedBatch:
    """It lies in its worker's buffers, or is being made ready from there."""

    process: WorkerHandle
    message: Loaded
    held: Any
    finish: Callable[[], Any] | None = None

    def make_ready(self, stage: Stage) -> None:
        """An error waits for the batch's turn."""
        if self.finish is None:
            try:
                self.finish = stage.submit(self._open())
            except Exception as error:
                self.finish = functools.partial(_raise, error)

    def batch(self) -> Any:
        return self._open() if self.finish is None else self.finish()

    def discard(self) -> None:
        if self.finish is None:
            self.process.buffers.discard(self.message.content)

    def _open(self) -> Any:
        return self.process.buffers.open(self.message.content, self.held)


def _raise(error: Exception) -> None:
    raise error
