"""Indices in, batch out. Any process."""

from collections.abc import Iterator
from typing import Any

from stoker.fetch.gather import can_gather, gather, look_through
from stoker.fetch.job import Job
from stoker.fetch.progress import COLLATING, POSITION, STOP, WHOLE_BATCH, Progress, Stopped
from stoker.fetch.stacking import Allocator


class MapFetcher:
    def __init__(self, job: Job, progress: Progress, allocate: Allocator | None) -> None:
        self._job, self._progress, self._allocate = job, progress, allocate
        self._dataset, self._subsets = look_through(job.dataset)
        self._gathers = can_gather(job)

    def fetch(self, indices: Any) -> Any:
        job, progress = self._job, self._progress
        progress[POSITION] = WHOLE_BATCH
        if not job.batched:
            samples = job.dataset[indices]
        else:
            for subset in self._subsets:
                inner = subset.indices
                indices = [inner[index] for index in indices]
            if self._gathers and (batch := gather(self._dataset, indices, self._allocate)):
                return batch
            samples = self._read(indices)
        progress[POSITION] = COLLATING
        return job.collate_fn(samples)

    def _read(self, indices: Any) -> Any:
        dataset, progress = self._dataset, self._progress
        if getattr(dataset, "__getitems__", None):
            return dataset.__getitems__(indices)
        samples = []
        for progress[POSITION], index in enumerate(indices):
            if progress[STOP]:
                raise Stopped
            samples.append(dataset[index])
        return samples


class StreamFetcher:
    """Batches of an `IterableDataset`. Raises `StopIteration` at its end."""

    def __init__(self, job: Job, progress: Progress) -> None:
        self._job, self._progress = job, progress
        self._samples: Iterator[Any] = iter(job.dataset)
        self._ended = False

    def fetch(self, slots: Any) -> Any:
        if self._ended:
            raise StopIteration
        self._progress[POSITION] = WHOLE_BATCH
        samples = self._read(len(slots)) if self._job.batched else next(self._samples)
        self._progress[POSITION] = COLLATING
        return self._job.collate_fn(samples)

    def _read(self, size: int) -> list[Any]:
        samples = []
        try:
            for _ in range(size):
                if self._progress[STOP]:
                    raise Stopped
                samples.append(next(self._samples))
        except StopIteration:
            self._ended = True
            if not samples or self._job.drop_last:
                raise
        return samples


def fetcher_for(
    job: Job, progress: Progress, allocate: Allocator | None = None
) -> MapFetcher | StreamFetcher:
    return StreamFetcher(job, progress) if job.stream else MapFetcher(job, progress, allocate)
