"""A thread pool that keeps working until the program really ends. Any process.

`ThreadPoolExecutor` refuses work once the main thread has ended, and so does its copy in each
process that is forked later. A training thread may run for hours after that.
"""

import atexit
import contextlib
import functools
import queue
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Executor, Future
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


class _Jobs(queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None]):
    """The calls that wait for a thread. None tells the threads to end."""

    is_closed = False

    def close(self, *, cancel: bool) -> None:
        self.is_closed = True
        with contextlib.suppress(queue.Empty):
            while cancel:
                if (job := self.get_nowait()) is not None:
                    job[0].cancel()
        self.put(None)


_started: weakref.WeakKeyDictionary[threading.Thread, _Jobs] = weakref.WeakKeyDictionary()


class ThreadPool(Executor):
    """Starts up to `count` threads on demand. The threads end when the pool is dropped."""

    def __init__(self, count: int, name: str) -> None:
        self._count, self._name = count, name
        self._jobs, self._idle = _Jobs(), threading.Semaphore(0)
        self._threads: list[threading.Thread] = []
        self._starting = threading.Lock()
        weakref.finalize(self, self._jobs.close, cancel=False)

    def submit(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        """Queue a call. Raises `RuntimeError` after shutdown, or if no thread can be started."""
        if self._jobs.is_closed:
            raise RuntimeError(f"The threads named {self._name} have been shut down.")
        if len(self._threads) < self._count and not self._idle.acquire(blocking=False):
            self._add_thread()
        future: Future[T] = Future()
        self._jobs.put((future, functools.partial(function, *args, **kwargs)))
        return future

    def _add_thread(self) -> None:
        with self._starting:
            if (number := len(self._threads)) < self._count:
                thread = threading.Thread(
                    target=_serve,
                    args=(self._jobs, self._idle),
                    name=f"{self._name}_{number}",
                    daemon=True,  # otherwise Python would wait for an idle thread before `atexit`
                )
                thread.start()
                self._threads.append(thread)
                _started[thread] = self._jobs

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self._jobs.close(cancel=cancel_futures)
        for thread in self._threads if wait else ():
            thread.join()


def _serve(jobs: _Jobs, idle: threading.Semaphore) -> None:
    while (job := jobs.get()) is not None:
        _run(*job)
        del job  # its arguments may hold a batch's buffers
        idle.release()
    jobs.put(None)  # pass the signal on to the next thread


def _run(future: Future[Any], call: Callable[[], Any]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)
            del future, call  # the error's traceback holds this frame


@atexit.register
def _finish() -> None:
    """Wait for the running calls, since a daemon thread that exits in torch aborts the process."""
    alive = [(thread, jobs) for thread, jobs in list(_started.items()) if thread.is_alive()]
    for _, jobs in alive:
        jobs.close(cancel=True)
    for thread, _ in alive:
        thread.join()
