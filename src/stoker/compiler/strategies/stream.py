"""The lazy strategy for an `IterableDataset`. Any process.

One thread runs the stream's code, in order. The images that it defers may be rendered on others.
"""

import contextlib
from collections.abc import Callable, Iterator
from threading import get_ident
from typing import Any

import torch

from stoker import ranks
from stoker.compiler.lazy import iteration
from stoker.compiler.lazy.batches import LazyBatch, lazy_batch
from stoker.compiler.lazy.containers import lightened
from stoker.compiler.lazy.values import hold, materialise
from stoker.compiler.strategies.records import RecordRun
from stoker.fetch.interface import Batch, Samples, Task
from stoker.fetch.probe import ProbeReport
from stoker.fetch.spec import FetchSpec
from stoker.fetch.stacking import Allocator, stacks_by_default
from stoker.fetch.stream import StreamPipeline

_MAX_THREADS = 16  # more would only wait for the reader


class StreamStrategy(StreamPipeline):
    """Reads a stream with its image steps deferred, and renders them into the batch."""

    def __init__(
        self, spec: FetchSpec, *arguments: Any, report: Callable[[ProbeReport], None], **named: Any
    ) -> None:
        self._records = RecordRun(spec, report)
        self._run = self._records.run
        self._run.stream_thread = 0
        self._batch: LazyBatch | None = None
        self._cores = min(round(ranks.cores_for_rank()), _MAX_THREADS) if spec.picks_threads else 0
        super().__init__(spec, *arguments, **named)

    @contextlib.contextmanager
    def _deferring(self, size: int = 1) -> Iterator[None]:
        """Let this thread defer steps meanwhile, if it may."""
        run = self._run
        if run.stream_thread or not self._records.may_defer:
            yield
            return
        run.stream_thread, run.render_threads = get_ident(), self._cores or torch.get_num_threads()
        try:
            with self._records.batch(size):
                yield
        finally:
            run.stream_thread = 0
        self._records.judge()

    def _iterate(self, dataset: Any) -> Any:
        with self._deferring():
            iterator = iteration.iterator_of(self._run, dataset)
        self._loose = iteration.advancing(self._run, iterator)
        return iteration.one_by_one(iterator)

    def catch_up(self, size: int) -> None:
        with self._deferring() if self._to_pass else contextlib.nullcontext():
            super().catch_up(size)

    def run(self, task: Task, allocator: Allocator | None) -> Batch:
        whole = range(len(task.indices) if self._spec.batched else 1)
        self.catch_up(len(whole))
        with self._deferring(len(whole)), contextlib.ExitStack() as stack:
            if self._run.stream_thread and stacks_by_default(self._spec):
                threads = self._run.render_threads
                self._batch = stack.enter_context(lazy_batch(len(whole), allocator, threads))
            try:
                return self.collate(task, [super().read(task, whole, allocator)], allocator)
            finally:
                self._batch = None

    def read(self, task: Task, part: range, allocator: Allocator | None) -> Samples:
        """Read a piece of a batch. A worker weighs its samples, so they are materialised."""
        with self._deferring(len(part)):
            samples = super().read(task, part, allocator).values
        return Samples([*map(materialise, samples)], ())

    def _next(self) -> Any:
        if not self._run.stream_thread:
            return super()._next()
        return self._records.read(self._take, 1)

    def _take(self) -> Any:
        sample = next(self._loose)
        if self.digest is not None and not self.digest.done:
            sample = materialise(sample)
        return lightened(sample) if self._batch is None else self._batch.add(sample)

    def _join(self, samples: list[Any]) -> Any:
        if self._batch is not None:
            return self._batch.collate(self._spec.collate_fn, samples)
        if self._spec.batched:
            return self._records.collate(hold(samples))
        return self._spec.collate_fn(materialise(samples[0]))

    def close(self) -> None:
        self._loose = iter(())
        super().close()
        self._records.files.close()
