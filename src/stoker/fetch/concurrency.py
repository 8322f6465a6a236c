"""The pipeline with many reads in flight, on threads or on an event loop. Any process."""

import asyncio
import contextlib
import functools
import inspect
import itertools
import operator
import os
import threading
from collections.abc import Iterable
from concurrent.futures import Future
from typing import Any

from stoker.fetch.interface import Samples, Task
from stoker.fetch.map_style import MapPipeline, summary
from stoker.fetch.progress import POSITION, STOP, WHOLE_BATCH, Progress, Stopped
from stoker.fetch.seeding import PieceSeeder
from stoker.fetch.spec import FetchSpec
from stoker.fetch.stacking import Allocator
from stoker.metrics import Meter, clock
from stoker.threads import ThreadPool

ASYNC_READS = 64
"""The reads in flight in each process for an async dataset, unless `threads` is given."""


class Threads:
    def __init__(self, dataset: Any, count: int) -> None:
        self._read = functools.partial(operator.getitem, dataset)
        self._pool = ThreadPool(count, "stoker-read")

    def submit(self, index: Any) -> Future[Any]:
        return self._pool.submit(self._read, index)

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)


def _run(loop: asyncio.AbstractEventLoop) -> None:
    """Run the event loop, restarting it when a task stops it, so that its reader gets the error."""
    while True:
        with contextlib.suppress(SystemExit, KeyboardInterrupt):
            loop.run_forever()


@functools.cache
def _event_loop(_pid: int) -> asyncio.AbstractEventLoop:
    """Return the process's only event loop, to which a dataset's client sessions are bound.

    It has a thread of its own, as the caller's may be running a loop already, in a notebook.
    """
    loop = asyncio.new_event_loop()
    threading.Thread(target=_run, args=(loop,), name="stoker-async", daemon=True).start()
    return loop


class Coroutines:
    def __init__(self, dataset: Any, count: int) -> None:
        self._dataset = dataset
        self._slots = asyncio.Semaphore(count)
        self._closed = False

    async def _read(self, index: Any) -> Any:
        async with self._slots:
            if self._closed:
                raise asyncio.CancelledError
            sample = self._dataset[index]
            return await sample if inspect.isawaitable(sample) else sample

    def submit(self, index: Any) -> Future[Any]:
        return asyncio.run_coroutine_threadsafe(self._read(index), _event_loop(os.getpid()))

    def close(self) -> None:
        self._closed = True


class ConcurrentPipeline(MapPipeline):
    def __init__(
        self, spec: FetchSpec, seeder: PieceSeeder | None, progress: Progress, meter: Meter
    ) -> None:
        super().__init__(spec, seeder, progress, meter)
        self._ahead: dict[int, list[Future[Any]]] = {}
        self._at_once = ASYNC_READS if spec.is_async and spec.threads == 1 else spec.threads
        runner = Coroutines if spec.is_async else Threads
        self._runner: Coroutines | Threads = runner(spec.dataset, self._at_once)

    def anticipate(self, tasks: Iterable[Task]) -> None:
        """Begin reading as many of the coming batches as it takes to keep every thread busy."""
        samples = 0
        for task in tasks:
            if task.singly:
                return
            if task.number not in self._ahead:
                indices = task.indices if self.spec.batched else [task.indices]
                self._ahead[task.number] = [self._runner.submit(index) for index in indices]
            if (samples := samples + len(self._ahead[task.number])) >= 2 * self._at_once:
                return

    def _read_all(self, task: Task, indices: Any, allocator: Allocator | None) -> Samples:
        if task.singly:
            return self._read_each(self._read_one, task, indices, 0, None, self.spec.skips)
        self.anticipate([task])
        futures, samples, skips, started = self._ahead.pop(task.number), [], [], clock()
        self.progress[POSITION] = WHOLE_BATCH  # a crash may be any read's
        try:
            for position, future in enumerate(futures):
                if self.progress[STOP]:
                    raise Stopped
                try:
                    samples.append(future.result())
                except Exception as error:
                    if not self.spec.skips:
                        self.progress[POSITION] = position
                        raise
                    skips.append((position, summary(error)))
        finally:
            for future in futures:
                future.cancel()
        self.meter.count(clock() - started, len(futures))
        return Samples(samples, skips)

    def _read_one(self, index: Any) -> Any:
        return self._runner.submit(index).result()

    def close(self) -> None:
        for future in itertools.chain.from_iterable(self._ahead.values()):
            future.cancel()
        self._runner.close()
