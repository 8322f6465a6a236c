"""Keeping the workers supplied: from the sampler to their queues. Runs in the trainer."""

from typing import Any

import numpy as np
import torch

from stoker import torch_internals
from stoker.engine.config import RuntimeConfig
from stoker.engine.context import LoaderContext
from stoker.engine.executors.group import WorkerGroup
from stoker.engine.sampling.epoch import EpochRun
from stoker.fetch.interface import Task
from stoker.fetch.spec import FetchSpec
from stoker.plan import keys, pace
from stoker.plan.dynamic import DynamicScheduler
from stoker.plan.scheduler import (
    Command,
    HandBack,
    Release,
    Scheduler,
    Send,
    StaticScheduler,
    Steal,
    TaskState,
)
from stoker.sizes import format_size
from stoker.transport.codec import pack_indices
from stoker.worker.claims import Claims
from stoker.worker.protocol import Load, LoadPiece, PiecesLoaded, Proceed, Relay, ranges_between

_SEQUENCES = list, tuple, np.ndarray, torch.Tensor


def _load(task: TaskState, allowance: int = 0) -> Load:
    indices, bounds = task.message
    return Load(task.number, indices, bounds, allowance, task.work.avoid, task.work.singly)


class Dispatcher:
    """Draws one epoch's batches of indices, and sends the scheduler's commands to the workers."""

    def __init__(
        self,
        spec: FetchSpec,
        config: RuntimeConfig,
        context: LoaderContext,
        group: WorkerGroup,
        run: EpochRun,
    ):
        self._config, self._context, self._group, self._queue = config, context, group, run.queue
        traits = context.profile.traits
        self._has_ranges = spec.reads_in_turn and not traits.vectorized
        # Idle workers may take part of a batch only if no sample relies on the one before it.
        self._steals = spec.splits and self._has_ranges and bool(traits.stateless)
        self._steals &= not group.pool.traits.copies_batches
        self._batch_size = 1
        self._owners: set[int] = set()
        self.depth = 0
        """The batches in flight for a worker, where that is more than `prefetch_factor`."""
        self.sampler_error: Exception | None = None
        """The sampler's error, which the dynamic schedule raises after the batches before it."""
        shape = group.count, config.prefetch, config.in_order, config.budget
        self.dynamic = (
            DynamicScheduler(*shape, context.profile.batch_bytes) if spec.dynamic else None
        )
        self.scheduler: Scheduler = self.dynamic or StaticScheduler(
            *shape, context.profile.batch_bytes, run.next_stream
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
                self._group.pool.submit(task.worker, _load(task))

    def resize(self, count: int) -> None:
        assert self.dynamic is not None
        self.dynamic.resize(count)
        self._group.resize(count)
        self.keep_pace()
        self.refill()

    def keep_pace(self) -> None:
        """Queue more batches the quicker they are, unless the user gave a `prefetch_factor`."""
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
        """Refill after a delivery. Deep queues get several batches in one message."""
        if not self.depth or len(self.scheduler.tasks) <= self._group.count * self.depth * 3 // 4:
            self.refill()

    def again(self, task: TaskState, indices: Any) -> None:
        work, task.message = self._task(task.number, indices, whole=True)
        self.scheduler.again(task, work)
        self._dispatch()

    def steal(self, waited: float, limit: float | None) -> float | None:
        """Put idle workers on the awaited batches, and return how long to block for."""
        scheduler = self.dynamic
        if scheduler is None or not scheduler.has_idle or (after := self._steal_after()) is None:
            return limit
        if waited < after:
            return after - waited if limit is None else min(limit, after - waited)
        scheduler.steal(lambda task: self._claims(task).begun())
        self._dispatch()
        return limit

    def relay(self, thief: int, answer: PiecesLoaded) -> None:
        assert self.dynamic is not None
        number = answer.batch
        if wanted := [at for at in answer.pieces if self.dynamic.stolen(thief, number, at)]:
            blob = answer.blob if wanted == answer.pieces else None
            self._group.pool.submit(self.dynamic.tasks[number].worker, Relay(number, wanted, blob))
            self._group.pool.flush()

    def _claims(self, task: TaskState) -> Claims:
        progress = self._group.pool.workers[task.worker].status_page.progress
        return Claims(progress, self._group.epoch, task.number)

    @property
    def _may_steal(self) -> bool:
        profile = self._context.profile
        return (
            self._steals
            and self._group.count > 1
            and profile.threads == 1
            and not (profile.unsendable or profile.keeps_state)
        )

    def _steal_after(self) -> float | None:
        if not self._may_steal:
            return None
        work, size = self._context.metrics.work, self._batch_size
        seconds = work.read / work.samples * size if work.samples else None
        return pace.steal_after(seconds, self.scheduler.batch_bytes, keys.piece_count(size))

    def _task(self, number: int, indices: Any, *, whole: bool = False) -> tuple[Task, Any]:
        """Return a task and its message, packed now since the sampler may reuse its list."""
        packed = pack_indices(indices, self._group.pool.serialize)
        bounds = self._bounds(indices) if self._has_ranges and not whole else ()
        ranges = ranges_between(bounds) if bounds else ()
        return Task(number, packed if type(packed) is list else indices, ranges), (packed, bounds)

    def _bounds(self, indices: Any) -> tuple[int, ...]:
        """Return where to split a batch so that its parts can be stolen, probed or weighed."""
        is_new = not self.scheduler.batch_bytes
        if self.dynamic is None:
            is_sequence = is_new and type(indices) in _SEQUENCES and getattr(indices, "ndim", 1) > 0
            return (0, 1, len(indices)) if is_sequence and len(indices) > 1 else ()
        size = self._batch_size = len(indices)
        if size and (is_new or self._may_steal or not self._group.is_probed):
            return keys.bounds(size)
        return ()

    def _draw(self) -> None:
        scheduler = self.scheduler
        while scheduler.wants_more():
            try:
                number, indices = self._queue.draw()
            except StopIteration:
                scheduler.sampler_ended()
                continue
            except Exception as error:
                if self.dynamic is None:
                    raise  # at torch's moment
                self.sampler_error = error
                scheduler.sampler_ended()
                continue
            work, message = self._task(number, indices)
            pieces = len(work.ranges) if self.dynamic and work.ranges else 1
            scheduler.add(TaskState(number, work, work, pieces, message))

    def _dispatch(self) -> None:
        scheduler, group = self.scheduler, self._group
        for command in scheduler.outbox:
            self._carry_out(command)
        scheduler.outbox.clear()
        group.pool.flush()
        if scheduler.hit_bound:
            scheduler.hit_bound = False
            if not self.depth:
                self._warn_of_bound()
        if len(group.handles) > group.count:
            self._retire_spare_workers()

    def _retire_spare_workers(self) -> None:
        """End the idle workers past the count, unless a batch still needs them.

        A CUDA tensor arrives as a handle to its producer's memory. The producer must be alive when
        the handle is opened, and for as long as the tensor is used. A batch is opened just after
        the dispatch that follows its delivery, so the owners at the previous dispatch stay too.
        """
        if self.dynamic is None:
            return
        group, owners = self._group, {task.worker for task in self.dynamic.tasks.values()}
        needed, self._owners = owners | self._owners, owners
        staying = max(group.count, 1 if owners else 0)
        for process in group.handles[:]:
            worker = process.worker
            is_spare = worker >= staying and worker not in needed and self.dynamic.is_idle(worker)
            if is_spare and not torch_internals.uses_ipc_memory():
                group.remove(process)

    def _carry_out(self, command: Command) -> None:
        task, submit = command.task, self._group.pool.submit
        match command:
            case Send(_, allowance):
                submit(task.worker, _load(task, allowance))
            case Steal(_, piece, thief) if self._claims(task).take_from(piece):
                submit(thief, LoadPiece(_load(task), piece))
            case Steal(_, piece, thief) if self.dynamic is not None:
                self.dynamic.stolen(thief, task.number, piece)
                submit(task.worker, Relay(task.number, [piece], None))
            case HandBack(_, piece):
                submit(task.worker, Relay(task.number, [piece], None))
            case Release():
                submit(task.worker, Proceed(task.number))

    def _warn_of_bound(self) -> None:
        self._context.notices.add(
            f"Batches of {format_size(self.scheduler.batch_bytes)} are held back to keep those in "
            f"flight within {format_size(self._config.budget)}, so fewer are prefetched than "
            "prefetch_factor asks for. The data is the same. prefetch_bytes sets the cap.",
            once="bound",
        )
