"""A worker forked from its actor, and the thread that relays its messages. Runs in the actor.

An actor takes seconds to start, and a fork takes milliseconds. So each epoch can have a fresh
worker, as it would on the trainer's machine. That worker is an ordinary local one, which knows
nothing of Ray.
"""

import contextlib
import importlib
import os
import sys
import threading
import traceback
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from stoker.fetch.progress import BATCH, POSITION
from stoker.fetch.spec import WorkerPayload
from stoker.metrics import clock
from stoker.pools.interface import Died
from stoker.pools.process import forked
from stoker.pools.process.control import Started
from stoker.pools.process.handle import WorkerProcess
from stoker.pools.process.pool import ProcessPool
from stoker.pools.ray.messages import Answer, Begin, WorkerStatus
from stoker.system.connections import Wakeup
from stoker.transport.receiving import Bytes
from stoker.transport.shipping import RemotePayload, unship
from stoker.worker.protocol import AllSkipped, Failed, Loaded

RESULTS = Loaded, Failed, AllSkipped
_STACK_SECONDS = 2.0


class ProxyBroken(RuntimeError):
    """The actor is alive, but can no longer serve this worker."""


def _prepare(begin: Begin, payload: RemotePayload) -> None:
    """Import here, once, what each epoch's worker would otherwise import again."""
    sys.path += [entry for entry in begin.path if entry not in sys.path]
    with contextlib.suppress(OSError):  # this node may not have that folder
        os.chdir(begin.folder)
    for name in ("numpy.random", *payload.modules):
        if name not in sys.modules:
            importlib.invalidate_caches()
            with contextlib.suppress(Exception):  # the worker will raise it again, and report it
                importlib.import_module(name)


def _used_memory(process: WorkerProcess, message: Loaded) -> dict[int, Bytes]:
    """Return the used part of each buffer. The worker gets it back once Ray has copied it."""
    ends: dict[int, int] = {}
    for place in (message.content[0], *message.content[1]):
        if not isinstance(place, bytes):
            ends[place[0]] = max(ends.get(place[0], 0), place[1] + place[2])
    leases = process.buffers.lease(process.buffers.hold(message.content))
    return {buffer: lease[: ends[buffer]] for buffer, lease in leases.items()}


def _status_of(process: WorkerProcess) -> WorkerStatus:
    stack, progress = process.stack(), process.status_page.progress
    return WorkerStatus(process.record, progress[BATCH], progress[POSITION], stack)


class WorkerProxy:
    """Relays messages between Ray and one worker.

    Ray calls the methods from several threads and in any order. Only the relay thread uses the
    pool.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._wakeup = Wakeup()
        self._inbox: dict[int, list[Any]] = {}
        self._actions: deque[Callable[[WorkerProcess], object]] = deque()
        self._outbox: deque[tuple[Any, dict[int, Bytes]]] = deque()
        self._read = self._answers = 0
        self._over = False
        self._fault = ""
        self._relay: threading.Thread | None = None

    def begin(self, begin: Begin, payload: RemotePayload) -> None:
        with self._changed:
            if not self._over:
                self._relay = threading.Thread(
                    target=self._run, args=(begin, payload), name="stoker-relay", daemon=True
                )
                self._relay.start()

    def post(self, sequence: int, messages: list[Any]) -> None:
        self._inbox[sequence] = messages
        self._wakeup.set()

    def receive(self) -> Answer | None:
        """Wait for the worker's next messages. Return None once the proxy has ended."""
        with self._changed:
            self._changed.wait_for(lambda: self._outbox or self._over or self._fault)
            if self._over:
                return None
            if not self._outbox:
                raise ProxyBroken(self._fault)
            answer = Answer(self._answers, clock(), [], {})
            self._answers += 1
            has_batch = False
            while self._outbox and not (has_batch and type(self._outbox[0][0]) is Loaded):
                message, memory = self._outbox.popleft()
                has_batch |= type(message) is Loaded
                answer.messages.append(message)
                answer.memory.update(memory)
            return answer

    def look(self) -> WorkerStatus:
        seen: Future[WorkerStatus] = Future()
        self._actions.append(lambda process: seen.set_result(_status_of(process)))
        self._wakeup.set()
        return seen.result(_STACK_SECONDS)

    def terminate(self) -> None:
        self._actions.append(WorkerProcess.terminate)
        self._wakeup.set()

    def end(self, wait: bool = True) -> None:
        """End the proxy and its worker. With `wait`, return only when the worker has exited."""
        with self._changed:
            self._over = True
            self._outbox.clear()
            self._changed.notify_all()
        self._wakeup.set()
        if wait and self._relay is not None:
            self._relay.join()

    def _run(self, begin: Begin, payload: RemotePayload) -> None:
        try:
            _prepare(begin, payload)
            pool = ProcessPool(
                forked.fork_launcher(lambda: WorkerPayload.adopt(unship(payload)), self)
            )
            try:
                self._serve(pool, begin)
            finally:
                pool.close()
                pool.session.finish(wait=True)
        except BaseException as error:
            with self._changed:
                self._fault = "".join(traceback.format_exception_only(error)).strip()
                self._changed.notify_all()

    def _serve(self, pool: ProcessPool, begin: Begin) -> None:
        process, (epoch, repeats) = pool.add(begin.worker), begin.had
        pool.wake_on(self._wakeup)
        self._send([(Started(process.serial, process.pid or 0), {})])
        while True:
            self._wakeup.clear()  # clear before checking, or a wake-up could be missed
            if self._over:
                return
            while self._read in self._inbox:
                for message in self._inbox.pop(self._read):
                    pool.submit(begin.worker, message)
                self._read += 1
            while self._actions:
                self._actions.popleft()(process)
            pool.return_buffers()
            news: list[tuple[Any, dict[int, Bytes]]] = []
            for _, event in pool.wait(None):
                if type(event) is Died:
                    news.append((_status_of(process), {}))
                elif type(event) in RESULTS and (event.epoch, 0) < (epoch, repeats):
                    repeats -= event.epoch == epoch
                    if type(event) is Loaded:
                        process.buffers.discard(event.content)
                else:
                    news.append(
                        (event, _used_memory(process, event) if type(event) is Loaded else {})
                    )
            self._send(news)

    def _send(self, news: list[tuple[Any, dict[int, Bytes]]]) -> None:
        with self._changed:
            if news and not self._over:
                self._outbox += news
                self._changed.notify_all()
        news.clear()  # otherwise the buffers would stay leased through the next wait
