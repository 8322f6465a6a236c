"""Keeping the workers supplied: from the sampler to their queues. Runs in the trainer."""

from typing import Any

from stoker.compiler.effects.analysis import is_stateless
from stoker.compiler.gather import can_gather
from stoker.engine import dispatch
from stoker.engine.config import Settings
from stoker.engine.context import Ledger
from stoker.engine.dispatch import Wanted
from stoker.engine.executors.group import Team
from stoker.engine.sampling.epoch import EpochRun
from stoker.fetch.spec import Job
from stoker.plan import keys, pace
from stoker.plan.dynamic import DynamicScheduler
from stoker.plan.scheduler import Scheduler, Task
from stoker.plan.static import StaticScheduler
from stoker.sizes import format_size
from stoker.transport.codec import pack_indices


class Supply:
    """One epoch's."""

    def __init__(self, job: Job, settings: Settings, ledger: Ledger, team: Team, run: EpochRun):
        self._settings, self._ledger, self._team, self._order = settings, ledger, team, run.order
        self._splits = job.splits and not can_gather(job)
        self._batch_size = 1
        # Idle workers may take part of a batch only if no sample relies on the one before it.
        self._steals = self._splits and not settings.remote and is_stateless(job.dataset)
        self.depth = 0
        """The batches in flight for a worker, where that is more than `prefetch_factor`."""
        self.sampler_error: Exception | None = None
        """Under the dynamic schedule, it waits until the batches before it are delivered."""
        shape = team.count, settings.prefetch, settings.in_order, settings.budget
        self.dynamic = DynamicScheduler(*shape, ledger.batch_bytes) if job.dynamic else None
        self.scheduler: Scheduler = self.dynamic or StaticScheduler(
            *shape, ledger.batch_bytes, run.next_stream
        )

    def start(self) -> None:
        self.keep_pace()
        self._draw()
        self.scheduler.admit()
        if self.dynamic is not None and self._share_after() == 0:
            self.dynamic.spread()
        self._dispatch()

    def abandon(self) -> None:
        if self.dynamic is None:
            # torch's workers have loaded these, which advances their random streams.
            for task in self.scheduler.unsent():
                self._team.pool.submit(task.worker, dispatch.load_message(task))

    def resize(self, count: int) -> None:
        assert self.dynamic is not None
        self.dynamic.resize(count)
        self._team.resize(count)
        self.keep_pace()
        self.refill()

    def keep_pace(self) -> None:
        """Where the user gave no `prefetch_factor`, queue more batches the quicker they are."""
        if self.dynamic is not None and self._settings.picks_prefetch:
            seconds, size = self._ledger.counters.batch_seconds, self.scheduler.batch_bytes
            depth = pace.depth_for(seconds, size, self._team.count, self._settings.budget)
            self.depth = depth if depth > self._settings.prefetch else 0
            self.dynamic.prefetch = self.depth or self._settings.prefetch

    def doze_seconds(self) -> float:
        assert self.dynamic is not None
        self.refill()
        return pace.doze_for(self._ledger.counters.batch_seconds, self.dynamic.shortest_queue)

    def refill(self) -> None:
        try:
            self._draw()
        finally:
            self.scheduler.admit()
            self._dispatch()

    def top_up(self) -> None:
        """After a delivery. Deep queues are refilled several batches to a message."""
        if not self.depth or len(self.scheduler.tasks) <= self._team.count * self.depth * 3 // 4:
            self.refill()

    def again(self, task: Task, indices: Any) -> None:
        self.scheduler.again(task, self._wanted(indices))
        self._dispatch()

    def share(self, waited: float, most: float | None) -> float | None:
        """Put idle workers on the awaited batches. Returns how long to block for."""
        scheduler = self.dynamic
        if scheduler is None or not scheduler.has_idle or (after := self._share_after()) is None:
            return most
        if waited < after:
            return after - waited if most is None else min(most, after - waited)
        scheduler.share(lambda task: dispatch.claims_of(self._team, task).begun())
        self._dispatch()
        return most

    def _share_after(self) -> float | None:
        ledger = self._ledger
        if not self._steals or ledger.unsendable or ledger.keeps_state or self._team.count < 2:
            return None
        work, size = self._ledger.counters.work, self._batch_size
        seconds = work.read / work.samples * size if work.samples else None
        return pace.share_after(seconds, self.scheduler.batch_bytes, keys.piece_count(size))

    def _wanted(self, indices: Any) -> Wanted:
        packed, pieces = pack_indices(indices, self._team.pool.freeze), 1
        if self._splits:
            self._batch_size = len(indices)
            pieces = keys.piece_count(len(indices))
        return Wanted(packed if type(packed) is list else indices, packed, pieces)

    def _draw(self) -> None:
        scheduler = self.scheduler
        while scheduler.wants_more():
            try:
                number, indices = self._order.draw()
            except StopIteration:
                scheduler.sampler_ended()
                continue
            except Exception as error:
                if self.dynamic is None:
                    raise  # at torch's moment
                self.sampler_error = error
                scheduler.sampler_ended()
                continue
            wanted = self._wanted(indices)
            scheduler.add(Task(number, wanted, wanted, wanted.pieces))

    def _dispatch(self) -> None:
        scheduler, team = self.scheduler, self._team
        dispatch.carry_out(scheduler, team)
        if scheduler.bound_bit:
            scheduler.bound_bit = False
            if not self.depth:
                self._tell_of_bound()
        if len(team.members) > team.count and self.dynamic is not None:
            staying = max(team.count, 1 if scheduler.tasks else 0)
            for process in team.members[:]:
                if process.worker >= staying and self.dynamic.is_idle(process.worker):
                    team.dismiss(process)

    def _tell_of_bound(self) -> None:
        self._ledger.notice(
            f"Batches of {format_size(self.scheduler.batch_bytes)} are held back to keep those in "
            f"flight within {format_size(self._settings.budget)}, so fewer are prefetched than "
            "prefetch_factor asks for. The data is the same. prefetch_bytes sets the cap.",
            once="bound",
        )
