"""Workers on a Ray cluster, and the one call that waits for them all. Runs in the trainer."""

import contextlib
import functools
import queue
from concurrent.futures import Future
from typing import Any

from stoker.fetch.meter import clock
from stoker.fetch.spec import Job
from stoker.introspect import exclusion
from stoker.pools.interface import Member
from stoker.pools.process import worker_payload
from stoker.pools.ray.actor_pool import Reserve
from stoker.pools.ray.handle import Line, RemoteWorker
from stoker.transport import packing, shipping
from stoker.transport.codec import Frozen

_Results = queue.SimpleQueue[tuple[int, Line, Any, float]]


def _report(results: _Results, worker: int, line: Line, future: Future[Any]) -> None:
    """Ray calls this in a thread of its own, once it has fetched the result to this node."""
    results.put((worker, line, future.exception() or future.result(), clock()))


class RayPool:
    fork_seconds = 0.0

    def __init__(self, job: Job, reserve: Reserve) -> None:
        roots = job.roots() | {"worker_init_fn": job.worker_init_fn}
        excluded = exclusion.targets(job.dataset, job.exclude)
        shipment, self._kept = shipping.ship(worker_payload.of(job), roots, excluded)
        self._job, self._reserve = reserve.store(shipment), reserve
        # A stream may read from something that has moved on, such as a queue.
        self._replays = not job.dynamic and not job.stream
        self.workers: dict[int, RemoteWorker] = {}
        self.waiting = False
        self._unflushed: dict[int, RemoteWorker] = {}
        self._results: _Results = queue.SimpleQueue()
        self._events: list[tuple[RemoteWorker, Any]] = []

    def freeze(self, value: object) -> Frozen:
        return packing.freeze_code(value, ())

    def add(self, worker: int) -> RemoteWorker:
        """Make a place for a worker. It gets an actor once it is given work."""
        self.workers[worker] = RemoteWorker(
            worker,
            self._reserve,
            self._job,
            replays=self._replays,
            watch=self._watch,
            listen=self._listen,
        )
        return self.workers[worker]

    def remove(self, member: Member) -> None:
        self._unflushed.pop(member.worker, None)
        self.workers.pop(member.worker).release()

    def submit(self, worker: int, message: object) -> None:
        member = self._unflushed[worker] = self.workers[worker]
        member.post(message)

    def flush(self) -> None:
        if self._unflushed:
            self._check_connection()
            for worker in [*self._unflushed]:
                self._unflushed.pop(worker).flush()

    def return_buffers(self) -> None:
        """Each actor does that for its own worker."""

    def wait(self, seconds: float | None) -> list[tuple[RemoteWorker, Any]]:
        self.flush()
        self._listen(0 if self._events else seconds)
        events, self._events = self._events, []
        return events

    def _watch(self, member: RemoteWorker, line: Line, future: Future[Any]) -> None:
        future.add_done_callback(functools.partial(_report, self._results, member.worker, line))

    def _listen(self, seconds: float | None) -> None:
        self._check_connection()
        results = []
        with contextlib.suppress(queue.Empty):
            self.waiting = True
            results.append(self._results.get(timeout=seconds and max(0.0, seconds)))
        self.waiting = False
        results += [self._results.get() for _ in range(self._results.qsize())]
        while results:
            worker, line, result, came_at = results.pop(0)
            if member := self.workers.get(worker):
                self._events += [(member, event) for event in member.take(line, result, came_at)]

    def _check_connection(self) -> None:
        if not self._reserve.is_usable:
            raise RuntimeError(
                "This iterator's workers went with its connection to Ray, most likely at "
                "ray.shutdown(). Call iter() on the loader again for new workers."
            )

    def close(self) -> None:
        """End the workers, without waiting for them. Safe to repeat, and from a finalizer."""
        while self.workers:
            self.workers.popitem()[1].release()
        self._unflushed.clear()
        self._events.clear()
        self._results, self._job = queue.SimpleQueue(), None
