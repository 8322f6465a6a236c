"""Batches of an `IterableDataset`. Any process."""

import contextlib
from collections.abc import Callable
from typing import Any

from stoker.fetch import bookmarks
from stoker.fetch.job import Job, Request
from stoker.fetch.meter import Meter, clock
from stoker.fetch.opening import StreamOpening
from stoker.fetch.progress import COLLATING, POSITION, STOP, WHOLE_BATCH, Progress, Stopped
from stoker.plan.state import Bookmark


class StreamFetcher:
    """`fetch` raises `StopIteration` at the stream's end."""

    def __init__(self, job: Job, start: Bookmark, progress: Progress, meter: Meter) -> None:
        self._job, self._progress, self._meter = job, progress, meter
        self.after_first: Callable[[Any], None] | None = None
        """Called once, with the first sample that is read."""
        self.opening: StreamOpening | None = None
        """Shown every sample that is read."""
        self._ended, self._to_pass = start.ended, start.since
        state = None if start.ended else start.state
        self._samples = bookmarks.iterate(job.dataset, job.dataset, state)
        self._keeper = bookmarks.Keeper(job.dataset, self._samples)

    def fetch(self, request: Request) -> Any:
        size = len(request.indices) if self._job.batched else 1
        self._progress[POSITION] = WHOLE_BATCH
        while self._to_pass and not self._ended:
            self._to_pass -= 1
            with contextlib.suppress(Exception):  # that batch raised in its time
                self._collate(self._read(size))
        started = clock()
        samples = self._read(size)
        read = clock()
        batch = self._collate(samples)
        self._meter.samples += len(samples)
        self._meter.batches += 1
        self._meter.read += read - started
        self._meter.collate += clock() - read
        return batch

    def _collate(self, samples: list[Any]) -> Any:
        self._progress[POSITION] = COLLATING
        return self._job.collate_fn(samples if self._job.batched else samples[0])

    def _read(self, size: int) -> list[Any]:
        if self._ended:
            raise StopIteration
        samples = []
        try:
            for _ in range(size):
                if self._progress[STOP]:
                    raise Stopped
                samples.append(next(self._samples))
                if (callback := self.after_first) is not None:
                    self.after_first = None
                    callback(samples[0])
        except StopIteration:
            self._ended = True
            if not samples or self._job.drop_last:
                raise
        finally:
            if self.opening is not None:
                self.opening.see(samples, ended=self._ended)
        return samples

    def bookmark(self) -> Bookmark | None:
        """The place after the last batch, if it is more than one batch past the one before."""
        if self._ended:
            return Bookmark(ended=True)
        state = self._keeper.take()
        return None if state is None else Bookmark(state)

    def close(self) -> None:
        self._samples = iter(())
