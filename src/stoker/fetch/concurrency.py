"""Many `__getitem__` calls in flight, on threads or on an event loop. Any process."""

import asyncio
import contextlib
import functools
import inspect
import os
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

ASYNC_READS = 64
"""In flight in each process for an `async def __getitem__`, unless `threads` says otherwise."""


class Threads:
    def __init__(self, dataset: Any, count: int) -> None:
        self._read = dataset.__getitem__
        self._pool = ThreadPoolExecutor(count, "stoker-read")

    def submit(self, index: Any) -> Future[Any]:
        return self._pool.submit(self._read, index)

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)


def _run(loop: asyncio.AbstractEventLoop) -> None:
    """A task that raises one of these stops the loop. Its reader hears once the loop goes on."""
    while True:
        with contextlib.suppress(SystemExit, KeyboardInterrupt):
            loop.run_forever()


@functools.cache
def _event_loop(_pid: int) -> asyncio.AbstractEventLoop:
    """One for the process's life, since a dataset's client sessions are bound to it.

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
