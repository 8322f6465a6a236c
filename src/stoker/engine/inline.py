"""Loading in the trainer itself, at 0 workers."""

from collections.abc import Iterator
from typing import Any

from stoker import torch_internals
from stoker.fetch.fetcher import fetcher_for
from stoker.fetch.job import Job
from stoker.fetch.progress import unwatched


class InlineFeed:
    sound = True
    finished = False

    def __init__(self, job: Job, pin: bool) -> None:
        self._job, self._pin = job, pin

    def begin(self, order: Iterator[Any]) -> None:
        self._order = order
        self._fetcher = fetcher_for(self._job, unwatched())

    def next(self) -> Any:
        batch = self._fetcher.fetch(next(self._order))
        return torch_internals.pin(batch) if self._pin else batch

    def close(self) -> None:
        pass
