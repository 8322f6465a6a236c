"""What `iter(loader)` returns. Runs in the trainer."""

import warnings
import weakref
from typing import Any

import torch
from torch.utils.data import DataLoader

from stoker import torch_internals
from stoker.engine.inline import InlineFeed
from stoker.engine.pinning import wants_pinning
from stoker.engine.workers import Settings, WorkerFeed
from stoker.fetch.job import Job
from stoker.pools import forked
from stoker.pools.local import LocalPool
from stoker.pools.process import WorkerProcess
from stoker.pools.session import finish_stopped


class LoaderIterator(torch_internals.BaseIterator):
    """Nothing that it owns refers back to it, so its workers end with its last reference."""

    def __init__(self, loader: DataLoader[Any], owner: object) -> None:
        self._owner = owner
        self._index_sampler = torch_internals.index_sampler(loader)
        self._job = Job(
            dataset=loader.dataset,
            collate_fn=loader.collate_fn,
            worker_init_fn=loader.worker_init_fn,
            batched=torch_internals.is_batched(loader),
            stream=torch_internals.is_stream(loader),
            drop_last=loader.drop_last,
        )
        self._settings = Settings(
            workers=int(loader.num_workers),
            prefetch=loader.prefetch_factor or 0,
            in_order=loader.in_order,
            timeout=loader.timeout,
            persistent=loader.persistent_workers,
            pin=wants_pinning(loader),
        )
        self._feed: InlineFeed | WorkerFeed | None = None
        self._workers: list[WorkerProcess] = []
        self._refusal = ""
        self._sampler_iter = iter(self._index_sampler)
        seed = torch.empty((), dtype=torch.int64).random_(generator=loader.generator)
        self._seed = int(seed)

        if self._settings.workers == 0 and loader.timeout:
            raise AssertionError("timeout needs num_workers > 0: set one or drop the other")
        if self._settings.workers and self._settings.prefetch <= 0:
            raise AssertionError("prefetch_factor must be greater than 0 when there are workers")
        self._reset(loader, first_iter=True)

    def _reset(self, loader: DataLoader[Any], first_iter: bool = False) -> None:
        finish_stopped()
        if self._feed is None:
            self._feed = self._open_feed()
            self._close_feed = weakref.finalize(self, self._feed.close)
        if self._settings.workers or not first_iter:
            self._sampler_iter = iter(self._index_sampler)
        self._num_yielded, self._refusal = 0, ""
        self._reported_length = torch_internals.reported_length(loader)
        self._feed.begin(self._sampler_iter)

    def _open_feed(self) -> InlineFeed | WorkerFeed:
        if self._settings.workers == 0:
            return InlineFeed(self._job, self._settings.pin)
        pool = LocalPool(forked.open_session(self._job, self._owner))
        feed = WorkerFeed(pool, self._settings, self._seed)
        self._workers = list(pool.workers.values())
        return feed

    def __next__(self) -> Any:
        if torch_internals.profiling():
            with torch.profiler.record_function("enumerate(DataLoader)#stoker.__next__"):
                return self._next()
        return self._next()

    def _next(self) -> Any:
        if (feed := self._feed) is None:
            raise RuntimeError(self._refusal) if self._refusal else StopIteration
        try:
            batch = feed.next()
        finally:
            if not feed.sound:
                self.close("lost its workers to an earlier error")
            elif feed.finished and not self._settings.persistent:
                self._shutdown_workers()
        self._num_yielded += 1
        if self._reported_length is not None and self._num_yielded > self._reported_length:
            warnings.warn(
                f"Length of IterableDataset {self._job.dataset} was reported to be "
                f"{self._reported_length}, but it has given {self._num_yielded} batches. With "
                "workers, each must yield only its own share: see get_worker_info().",
                stacklevel=3,
            )
        return batch

    def close(self, reason: str = "was closed") -> None:
        """End the workers. Going on would cut the epoch short in silence, so that then raises."""
        if self._feed is not None and not self._feed.finished:
            self._refusal = f"This iterator {reason}. Call iter() on the loader for a new epoch."
        self._shutdown_workers()

    def _shutdown_workers(self) -> None:
        if self._feed is not None:
            self._feed = None
            self._close_feed()
