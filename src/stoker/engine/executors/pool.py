"""The wait loop: from the workers' messages to the next batch. Runs in the trainer."""

import functools
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from stoker.engine.config import RuntimeConfig
from stoker.engine.context import LoaderContext
from stoker.engine.device import DEPTH, DeviceStage, stage_for
from stoker.engine.executors import probes
from stoker.engine.executors.dispatcher import Dispatcher
from stoker.engine.executors.group import WorkerGroup
from stoker.engine.sampling.epoch import EpochRun, advanced
from stoker.engine.supervision import deaths, hangs
from stoker.engine.supervision.memory import MemoryWatch
from stoker.engine.supervision.skips import SkipLog
from stoker.fetch.interface import Traits
from stoker.fetch.probe import ProbeReport
from stoker.fetch.spec import FetchSpec
from stoker.metrics import Usage, Work, clock
from stoker.pipeline import traits_of
from stoker.plan.scheduler import Scheduler, StaticScheduler, TaskState
from stoker.plan.state import Cursor
from stoker.pools.interface import Died, Lost, WorkerHandle
from stoker.worker.protocol import (
    AllSkipped,
    Failed,
    Loaded,
    PiecesLoaded,
    StreamEnded,
    TooBig,
)

_POLL_SECONDS = 0.001  # between polls of the workers, while batches are ready anyway


@dataclass(slots=True)
class ReceivedBatch:
    """A batch that lies in its worker's buffers, or is being pinned or copied from there."""

    process: WorkerHandle
    message: Loaded
    held: Any
    finish: Callable[[], Any] | None = None

    def make_ready(self, stage: DeviceStage) -> None:
        """Hand the batch to the device stage. An error is raised only at the batch's turn."""
        if self.finish is None:
            try:
                self.finish = stage.submit(self._open())
            except Exception as error:
                self.finish = functools.partial(_raise, error)

    def batch(self) -> Any:
        return self._open() if self.finish is None else self.finish()

    def discard(self) -> None:
        if self.finish is None:
            self.process.buffers.discard(self.message.content)

    def _open(self) -> Any:
        return self.process.buffers.open(self.message.content, self.held)


def _raise(error: Exception) -> None:
    raise error


class PoolExecutor:
    """Loads batches in workers, and waits for them in one loop."""

    _run: EpochRun
    _dispatcher: Dispatcher

    def __init__(
        self, spec: FetchSpec, config: RuntimeConfig, context: LoaderContext, count: int
    ) -> None:
        if not config.auto:  # which has just done this. Forked workers inherit the analysis.
            context.profile.traits = traits_of(spec)
        self.group = WorkerGroup(spec, config, context, count)
        self.handles, self.sound = self.group.handles, True
        self._spec, self._config, self._context = spec, config, context
        self._recovery = deaths.Recovery(spec, config, context, self.group)
        self._limit = hangs.WaitLimit(config.timeout)
        self._watch = MemoryWatch(context)
        self._stage = stage_for(config, context.metrics, ahead=True)
        self._scheduler = Scheduler(True, 0, 0)
        self._skips: SkipLog | None = None
        self._polled_at = 0.0
        self._has_delivered = False

    def begin(self, run: EpochRun, skips: SkipLog | None) -> None:
        for task in self._scheduler.tasks.values():
            if type(task.result) is ReceivedBatch:
                task.result.discard()
        if self.group.epoch:
            self._dispatcher.abandon()
        if self.group.epoch and not self._config.auto:
            self._context.profile.traits = traits_of(self._spec)
        self._run, self._skips, self._has_delivered = run, skips, False
        self._dispatcher = Dispatcher(self._spec, self._config, self._context, self.group, run)
        self._scheduler = self._dispatcher.scheduler
        self._recovery.restarts.new_epoch()
        self.group.begin(run)
        self._dispatcher.start()

    @property
    def drained(self) -> bool:
        return not self._scheduler.tasks and self._dispatcher.sampler_error is None

    @property
    def finished(self) -> bool:
        return self.drained and ((dynamic := self._dispatcher.dynamic) is None or dynamic.has_ended)

    def resize(self, count: int) -> None:
        self._dispatcher.resize(count)

    def next(self, meanwhile: Callable[[], None] | None = None) -> Any:
        """Return the next batch, calling `meanwhile` after each event of a wait."""
        while True:
            task = self._await(meanwhile)
            try:
                if type(task.result) is not AllSkipped:
                    return self._deliver(task)
                self._fill(task)
            except (KeyboardInterrupt, SystemExit):
                self.sound = False  # a message may be half written
                raise

    def _await(self, meanwhile: Callable[[], None] | None) -> TaskState:
        scheduler, dispatcher, pool = self._scheduler, self._dispatcher, self.group.pool
        try:
            self._limit.restart()
            if (task := scheduler.due()) is None:
                task = self._wait(meanwhile)
            elif self._stage is not None or clock() - self._polled_at > _POLL_SECONDS:
                self._absorb(0)
        except BaseException as error:
            self.sound = pool.waiting or isinstance(error, hangs.Timeout)
            pool.waiting = False
            raise
        if task is None and dispatcher.sampler_error is not None:
            try:
                raise dispatcher.sampler_error
            finally:
                dispatcher.sampler_error = None
        if task is None:
            self._run.finished = True
            raise StopIteration
        return task

    def _wait(self, meanwhile: Callable[[], None] | None) -> TaskState | None:
        scheduler, dispatcher = self._scheduler, self._dispatcher
        if not scheduler.tasks:
            dispatcher.refill()
        elif self._has_delivered and dispatcher.depth:
            self._sleep()
        started = clock()
        while (task := scheduler.due()) is None and scheduler.tasks:
            seconds = self._limit.left(self._spec, self.group, scheduler)
            self._absorb(dispatcher.steal(clock() - started, seconds))
            if meanwhile is not None:
                meanwhile()
        return task

    def _sleep(self) -> None:
        self._absorb(0)
        if self._scheduler.due() is None and (seconds := self._dispatcher.sleep_seconds()):
            started, pool = clock(), self.group.pool
            pool.waiting = True
            time.sleep(seconds)
            pool.waiting = False
            self._context.metrics.record_blocked(clock() - started)
            self._absorb(0)

    def _deliver(self, task: TaskState) -> Any:
        scheduler, result = self._scheduler, task.result
        self._make_ready()
        scheduler.delivered(task)
        self._has_delivered = True
        if self._context.metrics.restarts:
            self._recovery.restarts.delivered(task.number)
        if self._spec.stream:
            cursor = result.message.cursor if type(result) is ReceivedBatch else None
            self._run.stream_advanced(task.worker, cursor)
        else:
            self._run.queue.deliver(task.number, task.original.indices)
        self._dispatcher.top_up()
        if not scheduler.tasks:
            self._run.finished = self.finished
            self.group.pool.return_buffers()
        if clock() > self._watch.due_at:
            here = self.group.count if self.group.pool.traits.shares_memory else 0
            self._watch.look(here, scheduler.in_flight * scheduler.batch_bytes)
        if type(result) is Failed:
            raise result.failure.exception()
        batch = result.batch()
        if self._skips is not None:
            self._skips.loaded(task.number, task.work.indices, result.message.skips)
            self._skips.check()
        return batch

    def _make_ready(self) -> None:
        if self._stage is not None:
            for task in self._scheduler.next_due(DEPTH):
                if type(task.result) is ReceivedBatch:
                    task.result.make_ready(self._stage)

    def _fill(self, task: TaskState) -> None:
        assert self._skips is not None
        tasks = self._scheduler.tasks.values()
        later = (other.original.indices for other in tasks if other.number > task.number)
        try:
            indices = self._skips.substitutes(
                task.number, task.work.indices, task.result.skips, later
            )
        except RuntimeError:
            self._scheduler.delivered(task)
            self._run.queue.deliver(task.number, task.original.indices)
            self._dispatcher.refill()
            raise
        self._dispatcher.again(task, indices)

    def _absorb(self, seconds: float | None) -> None:
        self._receive(seconds)
        if self._scheduler.has_news:
            self._dispatcher.refill()
        self._make_ready()

    def _receive(self, seconds: float | None) -> None:
        started, metrics = clock(), self._context.metrics
        events = self.group.pool.wait(seconds)
        self._polled_at = clock()
        metrics.record_blocked(self._polled_at - started)
        for process, event in events:
            kind = type(event)
            if kind is Work:
                metrics.record_work(process.worker, event)
                self._dispatcher.keep_pace()
            elif kind is Usage:
                metrics.record_usage(process.worker, event)
            elif kind is ProbeReport:
                probes.take_in(event, self._context)
            elif kind is Traits:
                self._context.profile.keeps_state |= not event.stateless
            elif kind is Died:
                self._recovery.died(process, self._scheduler)
            elif kind is Lost:
                self._recovery.lost(process, event, self._scheduler)
            elif event.epoch == self.group.epoch:
                self._take(process, event)
            elif kind is Loaded:
                process.buffers.discard(event.content)

    def _take(self, process: WorkerHandle, event: Any) -> None:
        scheduler, group, worker = self._scheduler, self.group, process.worker
        if type(event) in (Loaded, Failed, AllSkipped):
            self._limit.arrived()
            result, size, cursor = event, 0, None
            if type(event) is Loaded:
                held = process.buffers.hold(event.content, self._dispatcher.depth)
                result, size, cursor = ReceivedBatch(process, event, held), event.size, event.cursor
            scheduler.finished(event.batch, result, size)
            self._context.profile.batch_bytes = scheduler.batch_bytes
            if cursor is not None and cursor.ended:
                group.streams[worker] = Cursor(ended=True)  # a replacement has nothing to replay
            elif group.streams:
                group.streams[worker] = advanced(group.streams[worker], cursor)
            return
        match event:
            case PiecesLoaded():
                self._context.profile.unsendable |= event.unsendable
                self._dispatcher.relay(worker, event)
            case TooBig(_, batch, size):
                scheduler.too_big(batch, size)
            case StreamEnded() if isinstance(scheduler, StaticScheduler):
                group.streams[worker] = Cursor(ended=True)
                if scheduler.stream_ended(worker):
                    self._run.stream_ended(worker)
            case _:
                raise TypeError(f"The trainer cannot act on {event!r}")

    def close(self) -> None:
        self._scheduler.tasks.clear()
        self.group.pool.close()
        if self._stage is not None:
            self._stage.close()
