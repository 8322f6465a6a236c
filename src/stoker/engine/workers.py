"""The wait loop: from the sampler, through workers, to the next batch. Runs in the trainer."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from stoker.engine import deaths, dispatch, findings, hangs
from stoker.engine.dispatch import Wanted
from stoker.engine.epoch import EpochRun, advanced
from stoker.engine.ledger import Ledger
from stoker.engine.losses import Losses
from stoker.engine.memory import MemoryWatch
from stoker.engine.settings import Settings
from stoker.engine.skips import SkipBook
from stoker.engine.stages import DEPTH, stage_for
from stoker.engine.team import Team
from stoker.fetch.gather import can_gather
from stoker.fetch.job import Job
from stoker.fetch.meter import Work, clock
from stoker.fetch.probe import Findings
from stoker.plan import keys
from stoker.plan.dynamic import DynamicScheduler, share_after
from stoker.plan.restarts import Restarts
from stoker.plan.scheduler import Scheduler, Task
from stoker.plan.state import Bookmark
from stoker.plan.static import StaticScheduler
from stoker.pools.footprint import Usage
from stoker.pools.interface import Died, Lost, Member
from stoker.pools.protocol import AllSkipped, Failed, Helped, Loaded, StreamEnded, TooBig
from stoker.sizes import format_size
from stoker.snapshot.changes import Patch
from stoker.transport.codec import pack_indices


@dataclass(slots=True)
class Arrival:
    """A batch that lies in its worker's buffers, or is being made ready from there."""

    process: Member
    message: Loaded
    held: Any
    finish: Callable[[], Any] | None = None

    def open(self) -> Any:
        return self.process.buffers.open(self.message.parcel, self.held)


class WorkerFeed:
    _run: EpochRun
    _scheduler: Scheduler

    def __init__(self, job: Job, settings: Settings, ledger: Ledger, count: int) -> None:
        self.team = Team(job, settings, ledger, count)
        self.sound = True
        """False once an error has left the workers unusable."""
        self._job, self._settings, self._ledger = job, settings, ledger
        self._splits = job.splits and not can_gather(job)
        self._restarts = Restarts(settings.max_restarts, job.skips)
        self._losses = Losses(job, settings, ledger)
        self._patience = hangs.Patience(settings.timeout)
        self._watch = MemoryWatch(ledger)
        self._stage = stage_for(settings, ledger.counters, ahead=True)
        self._scheduler = Scheduler(True, 0, 0)
        self._dynamic: DynamicScheduler | None = None
        self._skips: SkipBook | None = None
        self._batch_size = 1
        self._sampler_error: Exception | None = None

    def begin(self, run: EpochRun, skips: SkipBook | None, patches: Iterable[Patch] = ()) -> None:
        self._abandon_epoch()
        settings, team = self._settings, self.team
        self._run, self._skips, self._sampler_error = run, skips, None
        shape = team.count, settings.prefetch, settings.in_order, settings.budget
        if self._job.dynamic:
            self._scheduler = self._dynamic = DynamicScheduler(*shape, self._ledger.batch_bytes)
        else:
            self._scheduler = StaticScheduler(*shape, self._ledger.batch_bytes)
            self._scheduler.turn = run.next_stream
        self._restarts.new_epoch()
        team.begin(run, patches)
        self._draw()
        self._scheduler.admit()
        if self._dynamic is not None and self._share_after() == 0:
            self._dynamic.spread_first()
        self._dispatch()

    def _abandon_epoch(self) -> None:
        for task in self._scheduler.tasks.values():
            if type(arrival := task.result) is Arrival and arrival.finish is None:
                arrival.process.buffers.discard(arrival.message.parcel)
        if not self._job.dynamic:
            # torch's workers have loaded these, which advances their random streams.
            for task in self._scheduler.unsent():
                self.team.pool.submit(task.worker, dispatch.load_message(task))

    @property
    def drained(self) -> bool:
        return not self._scheduler.tasks and self._sampler_error is None

    @property
    def finished(self) -> bool:
        return self.drained and (self._dynamic is None or self._dynamic.has_ended)

    def resize(self, count: int) -> None:
        assert self._dynamic is not None
        self._dynamic.resize(count)
        self.team.resize(count)
        self._refill()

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
        scheduler, pool = self._scheduler, self.team.pool
        try:
            self._patience.restart()
            if scheduler.due() is not None:
                self._absorb(0)
            elif not scheduler.tasks:
                self._refill()
            started = clock()
            while (task := scheduler.due()) is None and scheduler.tasks:
                seconds = self._patience.left(self._job, self.team, scheduler)
                if self._dynamic is not None:
                    seconds = self._share(self._dynamic, clock() - started, seconds)
                self._absorb(seconds)
                if meanwhile is not None:
                    meanwhile()
        except BaseException as error:
            self.sound = pool.waiting or isinstance(error, hangs.Timeout)
            pool.waiting = False
            raise
        if task is None and self._sampler_error is not None:
            try:
                raise self._sampler_error
            finally:
                self._sampler_error = None
        if task is None:
            self._run.finished = True
            raise StopIteration
        return task

    def _share_after(self) -> float | None:
        if self._settings.remote:
            return None  # pieces are claimed on a board, which takes one machine's memory
        if not self._splits or self._ledger.unsendable or self.team.count < 2:
            return None
        work = self._ledger.counters.work
        seconds = work.read / work.samples * self._batch_size if work.samples else None
        return share_after(seconds, self._scheduler.batch_bytes, keys.piece_count(self._batch_size))

    def _share(
        self, scheduler: DynamicScheduler, waited: float, most: float | None
    ) -> float | None:
        """Put idle workers on the awaited batches. Returns how long to block for."""
        if not scheduler.has_idle or (after := self._share_after()) is None:
            return most
        if waited < after:
            return after - waited if most is None else min(most, after - waited)
        scheduler.share(lambda task: dispatch.claims_of(self.team, task).begun())
        self._dispatch()
        return most

    def _deliver(self, task: Task) -> Any:
        scheduler, result = self._scheduler, task.result
        if self._stage is not None:
            self._make_ready()
        scheduler.delivered(task)
        self._restarts.delivered(task.number)
        if self._job.stream:
            bookmark = result.message.note if type(result) is Arrival else None
            self._run.stream_advanced(task.worker, bookmark)
        else:
            self._run.order.deliver(task.number, task.first_order.indices)
        self._refill()
        if not scheduler.tasks:
            self._run.finished = self.finished
            self.team.pool.return_buffers()
        if clock() > self._watch.due_at:
            here = 0 if self._settings.remote else self.team.count
            self._watch.look(here, scheduler.in_flight * scheduler.batch_bytes)
        if type(result) is Failed:
            raise result.failure.exception()
        batch = result.open() if result.finish is None else result.finish()
        if self._skips is not None:
            self._skips.loaded(task.number, task.order.indices, result.message.note)
            self._skips.check()
        return batch

    def _make_ready(self) -> None:
        assert self._stage is not None
        for task in self._scheduler.next_due(DEPTH):
            if type(arrival := task.result) is Arrival and arrival.finish is None:
                try:
                    arrival.finish = self._stage.submit(arrival.open())
                except Exception as error:
                    arrival.finish = functools.partial(_raise, error)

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
            self._refill()
            raise
        self._scheduler.again(task, self._wanted(indices))
        self._dispatch()

    def _wanted(self, indices: Any) -> Wanted:
        packed, pieces = pack_indices(indices, self.team.pool.freeze), 1
        if self._splits:
            self._batch_size = len(indices)
            pieces = keys.piece_count(len(indices))
        return Wanted(packed if type(packed) is list else indices, packed, pieces)

    def _draw(self) -> None:
        scheduler = self._scheduler
        while scheduler.wants_more():
            try:
                number, indices = self._run.order.draw()
            except StopIteration:
                scheduler.sampler_ended()
                continue
            except Exception as error:
                if self._dynamic is None:
                    raise  # at torch's moment
                self._sampler_error = error
                scheduler.sampler_ended()
                continue
            wanted = self._wanted(indices)
            scheduler.add(Task(number, wanted, wanted, wanted.pieces))

    def _refill(self) -> None:
        try:
            self._draw()
        finally:
            self._scheduler.admit()
            self._dispatch()

    def _dispatch(self) -> None:
        scheduler, team = self._scheduler, self.team
        dispatch.carry_out(scheduler, team)
        if scheduler.bound_bit:
            scheduler.bound_bit = False
            self._ledger.notice(
                f"Batches of {format_size(scheduler.batch_bytes)} are held back to keep those in "
                f"flight within {format_size(self._settings.budget)}, so fewer are prefetched than "
                "prefetch_factor asks for. The data is the same. prefetch_bytes sets the cap.",
                once="bound",
            )
        if len(team.members) > team.count and self._dynamic is not None:
            for process in team.members[:]:
                if process.worker >= max(
                    team.count, bool(scheduler.tasks)
                ) and self._dynamic.is_idle(process.worker):
                    team.dismiss(process)

    def _absorb(self, seconds: float | None) -> None:
        started = clock()
        events = self.team.pool.wait(seconds)
        self._ledger.counters.blocked += clock() - started
        for process, event in events:
            kind = type(event)
            if kind is Work:
                self._ledger.counters.add(process.worker, event)
            elif kind is Usage:
                self._ledger.counters.add_usage(process.worker, event)
            elif kind is Findings:
                findings.take_in(event, self._ledger)
            elif kind is Died:
                scheduler, restarts = self._scheduler, self._restarts
                deaths.recover(process, self._job, self.team, scheduler, restarts, self._ledger)
            elif kind is Lost:
                self._losses.recover(process, event, self.team, self._scheduler)
            elif event.epoch == self.team.epoch:
                self._take(process, event)
            elif kind is Loaded:
                process.buffers.discard(event.parcel)
        if self._scheduler.has_news:
            self._refill()
        if self._stage is not None:
            self._make_ready()

    def _take(self, process: Member, event: Any) -> None:
        scheduler, team, worker = self._scheduler, self.team, process.worker
        if type(event) in (Loaded, Failed, AllSkipped):
            self._patience.arrived()
            loaded = type(event) is Loaded
            result = (
                Arrival(process, event, process.buffers.hold(event.parcel)) if loaded else event
            )
            scheduler.finished(event.batch, result, event.size if loaded else 0)
            self._ledger.batch_bytes = scheduler.batch_bytes
            if team.streams:
                team.streams[worker] = advanced(
                    team.streams[worker], event.note if loaded else None
                )
            return
        match event:
            case Helped() if self._dynamic is not None:
                self._ledger.unsendable |= event.unsendable
                dispatch.relay(self._dynamic, team, worker, event)
                team.pool.flush()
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


def _raise(error: Exception) -> None:
    raise error
