"""Workers on a Ray cluster, and the one call that waits for them all. Runs in the trainer."""

import contextlib
import functools
import queue
from concurrent.futures import Future
from typing import Any, ClassVar

from stoker.fetch.spec import FetchSpec, WorkerPayload
from stoker.introspect import exclusion
from stoker.metrics import clock
from stoker.pools.interface import PoolTraits, WorkerHandle
from stoker.pools.ray.actor_pool import ActorPool
from stoker.pools.ray.handle import ActorCalls, RemoteWorker
from stoker.transport import packing, shipping
from stoker.transport.codec import Serialized

_Results = queue.SimpleQueue[tuple[int, ActorCalls, Any, float]]


def _report(results: _Results, worker: int, calls: ActorCalls, future: Future[Any]) -> None:
    """Queue a call's result. Ray calls this on its own thread once the result is on this node."""
    results.put((worker, calls, future.exception() or future.result(), clock()))


class RayPool:
    traits: ClassVar = PoolTraits(shares_memory=False, copies_batches=True, survives_crashes=True)
    fork_seconds = 0.0

    def __init__(self, spec: FetchSpec, actor_pool: ActorPool) -> None:
        roots = spec.roots() | {"worker_init_fn": spec.worker_init_fn}
        excluded = exclusion.targets(spec.dataset, spec.exclude)
        payload, self._kept = shipping.ship(WorkerPayload.of(spec), roots, excluded)
        self._spec, self._actor_pool = actor_pool.store(payload), actor_pool
        # A stream cannot be replayed, since its source, such as a queue, may have moved on.
        self._replays = not spec.dynamic and not spec.stream
        self.workers: dict[int, RemoteWorker] = {}
        self.waiting = False
        self._unflushed: dict[int, RemoteWorker] = {}
        self._results: _Results = queue.SimpleQueue()
        self._events: list[tuple[RemoteWorker, Any]] = []

    def serialize(self, value: object) -> Serialized:
        return packing.serialize_code(value, ())

    def add(self, worker: int) -> RemoteWorker:
        """Register a worker. It gets an actor when it is first given work."""
        self.workers[worker] = RemoteWorker(
            worker,
            self._actor_pool,
            self._spec,
            replays=self._replays,
            watch=self._watch,
            listen=self._listen,
        )
        return self.workers[worker]

    def remove(self, handle: WorkerHandle) -> None:
        self._unflushed.pop(handle.worker, None)
        self.workers.pop(handle.worker).release()

    def submit(self, worker: int, message: object) -> None:
        handle = self._unflushed[worker] = self.workers[worker]
        handle.post(message)

    def flush(self) -> None:
        if self._unflushed:
            self._check_connection()
            for worker in [*self._unflushed]:
                self._unflushed.pop(worker).flush()

    def return_buffers(self) -> None:
        """Do nothing, since each actor returns the buffers of its own worker."""

    def wait(self, seconds: float | None) -> list[tuple[RemoteWorker, Any]]:
        self.flush()
        self._listen(0 if self._events else seconds)
        events, self._events = self._events, []
        return events

    def _watch(self, handle: RemoteWorker, calls: ActorCalls, future: Future[Any]) -> None:
        future.add_done_callback(functools.partial(_report, self._results, handle.worker, calls))

    def _listen(self, seconds: float | None) -> None:
        self._check_connection()
        results = []
        with contextlib.suppress(queue.Empty):
            self.waiting = True
            results.append(self._results.get(timeout=seconds and max(0.0, seconds)))
        self.waiting = False
        results += [self._results.get() for _ in range(self._results.qsize())]
        while results:
            worker, calls, result, came_at = results.pop(0)
            if handle := self.workers.get(worker):
                self._events += [(handle, event) for event in handle.take(calls, result, came_at)]

    def _check_connection(self) -> None:
        if not self._actor_pool.is_usable:
            raise RuntimeError(
                "This iterator's workers went with its connection to Ray, most likely at "
                "ray.shutdown(). Call iter() on the loader again for new workers."
            )

    def explain(self, handle: WorkerHandle, stack: str) -> list[str]:
        if handle.record.pid is None:
            return [
                f"Worker {handle.worker} has not been started: its Ray actor is not running yet."
            ]
        return []

    def close(self) -> None:
        """End the workers without waiting for them.

        Safe to repeat, and to call from a finalizer.
        """
        while self.workers:
            self.workers.popitem()[1].release()
        self._unflushed.clear()
        self._events.clear()
        self._results, self._spec = queue.SimpleQueue(), None
