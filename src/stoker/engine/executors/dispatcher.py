"""Keeping the workers supplied: from the sampler to their queues. Runs in the trainer."""

from typing import Any

from stoker.compiler.effects.analysis import is_stateless
from stoker.compiler.gather import can_gather
from stoker.engine import dispatch
from stoker.engine.config import RuntimeConfig
from stoker.engine.context import LoaderContext
from stoker.engine.dispatch import Wanted
from stoker.engine.executors.group import WorkerGroup
from stoker.engine.sampling.epoch import EpochRun
from stoker.fetch.spec import FetchSpec
from stoker.plan import keys, pace
from stoker.plan.dynamic import DynamicScheduler
from stoker.plan.scheduler import Scheduler, TaskState
from stoker.plan.static import StaticScheduler
from stoker.sizes import format_size
from stoker.transport.codec import pack_indices


class Dispatcher:
    """One epoch's."""

    def __init__(
        self,
        spec: FetchSpec,
        config: RuntimeConfig,
        context: LoaderContext,
        group: WorkerGroup,
        run: EpochRun,
    ):
        self._config, self._context, self._group, self._order = config, context, group, run.queue
        self._splits = spec.splits and not can_gather(spec)
        self._batch_size = 1
        # Idle workers may take part of a batch only if no sample relies on the one before it.
        self._steals = self._splits and not config.remote and is_stateless(spec.dataset)
        self.depth = 0
        """The batches in flight for a worker, where that is more than `prefetch_factor`."""
        self.sampler_error: Exception | None = None
        """Under the dynamic schedule, it waits until the batches before it are delivered."""
        shape = group.count, config.prefetch, config.in_order, config.budget
        self.dynamic = DynamicScheduler(*shape, context.batch_bytes) if spec.dynamic else None
        self.scheduler: Scheduler = self.dynamic or StaticScheduler(
            *shape, context.batch_bytes, run.next_stream
        )

    def start(self) -> None:
        self.keep_pace()
        self._draw()
        self.scheduler.admit()
        if self.dynamic is not None and self._steal_after() == 0:
            self.dynamic.spread()
        self._dispatch()

    def abandon(self) -> None:
        if self.dynamic is None:
            # torch's workers have loaded these, which advances their random streams.
            for task in self.scheduler.unsent():
                self._group.pool.submit(task.worker, dispatch.load_message(task))

    def resize(self, count: int) -> None:
        assert self.dynamic is not None
        self.dynamic.resize(count)
        self._group.resize(count)
        self.keep_pace()
        self.refill()

    def keep_pace(self) -> None:
        """Where the user gave no `prefetch_factor`, queue more batches the quicker they are."""
        if self.dynamic is not None and self._config.picks_prefetch:
            seconds, size = self._context.metrics.batch_seconds, self.scheduler.batch_bytes
            depth = pace.depth_for(seconds, size, self._group.count, self._config.budget)
            self.depth = depth if depth > self._config.prefetch else 0
            self.dynamic.prefetch = self.depth or self._config.prefetch

    def sleep_seconds(self) -> float:
        assert self.dynamic is not None
        self.refill()
        return pace.sleep_for(self._context.metrics.batch_seconds, self.dynamic.shortest_queue)

    def refill(self) -> None:
        try:
            self._draw()
        finally:
            self.scheduler.admit()
            self._dispatch()

    def top_up(self) -> None:
        """After a delivery. Deep queues are refilled several batches to a message."""
        if not self.depth or len(self.scheduler.tasks) <= self._group.count * self.depth * 3 // 4:
            self.refill()

    def again(self, task: TaskState, indices: Any) -> None:
        self.scheduler.again(task, self._wanted(indices))
        self._dispatch()

    def steal(self, waited: float, most: float | None) -> float | None:
        """Put idle workers on the awaited batches. Returns how long to block for."""
        scheduler = self.dynamic
        if scheduler is None or not scheduler.has_idle or (after := self._steal_after()) is None:
            return most
        if waited < after:
            return after - waited if most is None else min(most, after - waited)
        scheduler.steal(lambda task: dispatch.claims_of(self._group, task).begun())
        self._dispatch()
        return most

    def _steal_after(self) -> float | None:
        context = self._context
        if not self._steals or context.unsendable or context.keeps_state or self._group.count < 2:
            return None
        work, size = self._context.metrics.work, self._batch_size
        seconds = work.read / work.samples * size if work.samples else None
        return pace.steal_after(seconds, self.scheduler.batch_bytes, keys.piece_count(size))

    def _wanted(self, indices: Any) -> Wanted:
        packed, pieces = pack_indices(indices, self._group.pool.serialize), 1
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
            scheduler.add(TaskState(number, wanted, wanted, wanted.pieces))

    def _dispatch(self) -> None:
        scheduler, group = self.scheduler, self._group
        dispatch.carry_out(scheduler, group)
        if scheduler.bound_bit:
            scheduler.bound_bit = False
            if not self.depth:
                self._tell_of_bound()
        if len(group.handles) > group.count and self.dynamic is not None:
            staying = max(group.count, 1 if scheduler.tasks else 0)
            for process in group.handles[:]:
                if process.worker >= staying and self.dynamic.is_idle(process.worker):
                    group.remove(process)

    def _tell_of_bound(self) -> None:
        self._context.notice(
            f"Batches of {format_size(self.scheduler.batch_bytes)} are held back to keep those in "
            f"flight within {format_size(self._config.budget)}, so fewer are prefetched than "
            "prefetch_factor asks for. The data is the same. prefetch_bytes sets the cap.",
            once="bound",
        )
