"""The wait loop: from the workers' messages to the next batch. Runs in the trainer."""

import time
from collections.abc import Callable, Iterable
from typing import Any

from stoker.engine import dispatch
from stoker.engine.arrival import Arrival
from stoker.engine.config import Settings
from stoker.engine.context import Ledger
from stoker.engine.device import DEPTH, stage_for
from stoker.engine.executors import probes
from stoker.engine.executors.dispatcher import Supply
from stoker.engine.executors.group import Team
from stoker.engine.losses import Losses
from stoker.engine.sampling.epoch import EpochRun, advanced
from stoker.engine.supervision import deaths, hangs
from stoker.engine.supervision.memory import MemoryWatch
from stoker.engine.supervision.skips import SkipBook
from stoker.fetch.meter import Work, clock
from stoker.fetch.probe import Findings
from stoker.fetch.spec import Job
from stoker.introspect.changes import Patch
from stoker.plan.restarts import Restarts
from stoker.plan.scheduler import Scheduler, Task
from stoker.plan.state import Bookmark
from stoker.plan.static import StaticScheduler
from stoker.pools.interface import Died, Lost, Member
from stoker.worker.footprint import Usage
from stoker.worker.protocol import AllSkipped, Failed, Helped, Loaded, Patched, StreamEnded, TooBig

_LOOK_SECONDS = 0.001  # between looks at the workers, while batches are ready anyway


class WorkerFeed:
    _run: EpochRun
    _supply: Supply

    def __init__(self, job: Job, settings: Settings, ledger: Ledger, count: int) -> None:
        self.team = Team(job, settings, ledger, count)
        self.sound = True
        """False once an error has left the workers unusable."""
        self._job, self._settings, self._ledger = job, settings, ledger
        self._restarts = Restarts(settings.max_restarts, job.skips)
        self._losses = Losses(job, settings, ledger)
        self._patience = hangs.Patience(settings.timeout)
        self._watch = MemoryWatch(ledger)
        self._stage = stage_for(settings, ledger.counters, ahead=True)
        self._scheduler = Scheduler(True, 0, 0)
        self._skips: SkipBook | None = None
        self._looked_at = 0.0
        self._has_delivered = False

    def begin(self, run: EpochRun, skips: SkipBook | None, patches: Iterable[Patch] = ()) -> None:
        for task in self._scheduler.tasks.values():
            if type(task.result) is Arrival:
                task.result.discard()
        if self.team.epoch:
            self._supply.abandon()
        self._run, self._skips, self._has_delivered = run, skips, False
        self._supply = Supply(self._job, self._settings, self._ledger, self.team, run)
        self._scheduler = self._supply.scheduler
        self._restarts.new_epoch()
        self.team.begin(run, patches)
        self._confirm_patches(run)
        self._supply.start()

    def _confirm_patches(self, run: EpochRun) -> None:
        """One refusal replaces all: another worker may have written a value equal to the old."""
        team = self.team
        self._patience.restart()
        while team.unconfirmed and team.stale is None:
            team.pool.flush()
            self._receive(self._patience.left(self._job, team, self._scheduler))
        if team.stale is not None:
            team.start_afresh(run)

    @property
    def drained(self) -> bool:
        return not self._scheduler.tasks and self._supply.sampler_error is None

    @property
    def finished(self) -> bool:
        return self.drained and ((dynamic := self._supply.dynamic) is None or dynamic.has_ended)

    def resize(self, count: int) -> None:
        self._supply.resize(count)

    def next(self, meanwhile: Callable[[], None] | None = None) -> Any:
        """`meanwhile` is called after each event of a wait."""
        while True:
            task = self._await(meanwhile)
            try:
                if type(task.result) is not AllSkipped:
                    return self._deliver(task)
                self._fill(task)
            except (KeyboardInterrupt, SystemExit):
                self.sound = False  # a message may be half written
                raise

    def _await(self, meanwhile: Callable[[], None] | None) -> Task:
        scheduler, supply, pool = self._scheduler, self._supply, self.team.pool
        try:
            self._patience.restart()
            if (task := scheduler.due()) is None:
                task = self._wait(meanwhile)
            elif self._stage is not None or clock() > self._looked_at + _LOOK_SECONDS:
                self._absorb(0)
        except BaseException as error:
            self.sound = pool.waiting or isinstance(error, hangs.Timeout)
            pool.waiting = False
            raise
        if task is None and supply.sampler_error is not None:
            try:
                raise supply.sampler_error
            finally:
                supply.sampler_error = None
        if task is None:
            self._run.finished = True
            raise StopIteration
        return task

    def _wait(self, meanwhile: Callable[[], None] | None) -> Task | None:
        scheduler, supply = self._scheduler, self._supply
        if not scheduler.tasks:
            supply.refill()
        elif self._has_delivered and supply.depth:
            self._doze()
        started = clock()
        while (task := scheduler.due()) is None and scheduler.tasks:
            seconds = self._patience.left(self._job, self.team, scheduler)
            self._absorb(supply.share(clock() - started, seconds))
            if meanwhile is not None:
                meanwhile()
        return task

    def _doze(self) -> None:
        self._absorb(0)
        if self._scheduler.due() is None and (seconds := self._supply.doze_seconds()):
            started, pool = clock(), self.team.pool
            pool.waiting = True
            time.sleep(seconds)
            pool.waiting = False
            self._ledger.counters.blocked += clock() - started
            self._absorb(0)

    def _deliver(self, task: Task) -> Any:
        scheduler, result = self._scheduler, task.result
        self._make_ready()
        scheduler.delivered(task)
        self._has_delivered = True
        self._restarts.delivered(task.number)
        if self._job.stream:
            bookmark = result.message.note if type(result) is Arrival else None
            self._run.stream_advanced(task.worker, bookmark)
        else:
            self._run.order.deliver(task.number, task.first_order.indices)
        self._supply.top_up()
        if not scheduler.tasks:
            self._run.finished = self.finished
            self.team.pool.return_buffers()
        if clock() > self._watch.due_at:
            here = 0 if self._settings.remote else self.team.count
            self._watch.look(here, scheduler.in_flight * scheduler.batch_bytes)
        if type(result) is Failed:
            raise result.failure.exception()
        batch = result.batch()
        if self._skips is not None:
            self._skips.loaded(task.number, task.order.indices, result.message.note)
            self._skips.check()
        return batch

    def _make_ready(self) -> None:
        if self._stage is not None:
            for task in self._scheduler.next_due(DEPTH):
                if type(task.result) is Arrival:
                    task.result.make_ready(self._stage)

    def _fill(self, task: Task) -> None:
        assert self._skips is not None
        tasks = self._scheduler.tasks.values()
        later = (other.first_order.indices for other in tasks if other.number > task.number)
        try:
            indices = self._skips.stand_ins(
                task.number, task.order.indices, task.result.skips, later
            )
        except RuntimeError:
            self._scheduler.delivered(task)
            self._run.order.deliver(task.number, task.first_order.indices)
            self._supply.refill()
            raise
        self._supply.again(task, indices)

    def _absorb(self, seconds: float | None) -> None:
        self._receive(seconds)
        if self._scheduler.has_news:
            self._supply.refill()
        self._make_ready()

    def _receive(self, seconds: float | None) -> None:
        started, counters = clock(), self._ledger.counters
        events = self.team.pool.wait(seconds)
        self._looked_at = clock()
        counters.blocked += self._looked_at - started
        for process, event in events:
            kind = type(event)
            if kind is Work:
                counters.add(process.worker, event)
                self._supply.keep_pace()
            elif kind is Usage:
                counters.add_usage(process.worker, event)
            elif kind is Findings:
                probes.take_in(event, self._ledger)
            elif kind is Died:
                scheduler, restarts = self._scheduler, self._restarts
                deaths.recover(process, self._job, self.team, scheduler, restarts, self._ledger)
            elif kind is Lost:
                self._losses.recover(process, event, self.team, self._scheduler)
            elif event.epoch == self.team.epoch:
                self._take(process, event)
            elif kind is Loaded:
                process.buffers.discard(event.parcel)

    def _take(self, process: Member, event: Any) -> None:
        scheduler, team, worker = self._scheduler, self.team, process.worker
        if type(event) in (Loaded, Failed, AllSkipped):
            self._patience.arrived()
            result, size, note = event, 0, None
            if type(event) is Loaded:
                held = process.buffers.hold(event.parcel, self._supply.depth)
                result, size, note = Arrival(process, event, held), event.size, event.note
            scheduler.finished(event.batch, result, size)
            self._ledger.batch_bytes = scheduler.batch_bytes
            if team.streams:
                team.streams[worker] = advanced(team.streams[worker], note)
            return
        match event:
            case Helped() if self._supply.dynamic is not None:
                self._ledger.unsendable |= event.unsendable
                dispatch.relay(self._supply.dynamic, team, worker, event)
                team.pool.flush()
            case Patched():
                team.confirm(worker, event)
            case TooBig(_, batch, size):
                scheduler.too_big(batch, size)
            case StreamEnded() if isinstance(scheduler, StaticScheduler):
                team.streams[worker] = Bookmark(ended=True)
                if scheduler.stream_ended(worker):
                    self._run.streams[worker] = Bookmark(ended=True)
            case _:
                raise TypeError(f"The trainer cannot act on {event!r}")

    def close(self) -> None:
        self._scheduler.tasks.clear()
        self.team.pool.close()
        if self._stage is not None:
            self._stage.close()
