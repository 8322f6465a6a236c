"""Replacing a dead worker, or explaining why it cannot be replaced. Runs in the trainer."""

import math
from collections.abc import Callable

from stoker.engine.config import RuntimeConfig
from stoker.engine.context import LoaderContext
from stoker.engine.executors.group import WorkerGroup
from stoker.engine.supervision import memory
from stoker.engine.supervision.hangs import position_of
from stoker.fetch.progress import BATCH, POSITION
from stoker.fetch.spec import FetchSpec
from stoker.metrics import clock
from stoker.plan.restarts import RestartAction, Restarts
from stoker.plan.scheduler import Scheduler, TaskStage
from stoker.pools.interface import Lost, WorkerHandle
from stoker.sizes import format_size
from stoker.system import limits, signals

_REMOTE_MEMORY_NOTE = (
    "Unless someone killed it, memory most likely ran out on its node. Lower num_workers or "
    "prefetch_factor, wrap big lists in stoker.share(), or add nodes."
)


class Recovery:
    """Replaces a dead or lost worker and has its work done again, or else raises."""

    def __init__(
        self, spec: FetchSpec, config: RuntimeConfig, context: LoaderContext, group: WorkerGroup
    ) -> None:
        self._spec, self._config, self._context, self._group = spec, config, context, group
        self.restarts = Restarts(
            config.max_restarts * group.pool.traits.survives_crashes, spec.skips
        )
        self._lost_at = -math.inf
        self._losses = self._batches_at_loss = 0

    def died(self, process: WorkerHandle, scheduler: Scheduler) -> None:
        if process.record.refusal is not None:
            raise RuntimeError(
                f"DataLoader worker {process.worker} could not be started: "
                f"{process.record.refusal}. Lower num_workers, or raise the limit on processes or "
                "memory."
            )
        cause = signals.cause_of(process.record.exitcode or 0)
        # Programs match on these opening words, which are torch's.
        headline = (
            f"DataLoader worker (pid {process.record.pid}) {cause}. Worker "
            f"{process.worker} exited unexpectedly {position_of(process, self._spec, scheduler)}."
        )
        if (obstacle := self._obstacle(process) or self._blame(process, scheduler)) is None:
            return self._replace(process, scheduler, headline)
        lines = [headline, obstacle]
        if process.record.exitcode == signals.KILLED and not process.ended_by_user:
            lines.append(self._memory_note(scheduler))
        raise RuntimeError("\n".join(filter(None, [*lines, process.stack()])))

    def lost(self, process: WorkerHandle, event: Lost, scheduler: Scheduler) -> None:
        """Replace a worker that the cluster has lost, or raise.

        A node takes all its workers with it, so the limit counts incidents. A worker that started
        before the last incident counts as part of it. Replacements start later, so a cluster that
        keeps losing workers does reach the limit.
        """
        headline = (
            f"DataLoader worker {process.worker} was lost on Ray node {event.node[:8]} "
            f"({event.reason})."
        )
        if event.started_at > self._lost_at:
            # As for local workers, each delivered batch earns a restart back.
            batches = self._context.metrics.batches
            self._losses = max(0, self._losses - (batches - self._batches_at_loss)) + 1
            self._lost_at, self._batches_at_loss = clock(), batches
        if (obstacle := self._loss_obstacle(process, event)) is not None:
            raise RuntimeError(f"{headline}\n{obstacle}")
        self._replace(process, scheduler, headline, event.replay)

    def _replace(
        self,
        process: WorkerHandle,
        scheduler: Scheduler,
        headline: str,
        replay: Callable[[], None] | None = None,
    ) -> None:
        self._context.notices.add(f"{headline} It was replaced, and its work is being done again.")
        if replay is not None:
            self._context.metrics.record_restart()
            replay()
        else:
            self._group.replace(process)
            scheduler.worker_lost(process.worker)

    def _blame(self, process: WorkerHandle, scheduler: Scheduler) -> str | None:
        """Count the death against its sample, and return the reason to give up, if there is one."""
        progress, restarts = process.status_page.progress, self.restarts
        task = scheduler.tasks.get(progress[BATCH])
        if task is not None and task.stage is TaskStage.DONE:
            task = None
        position = progress[POSITION] if progress[POSITION] >= 0 else None
        action = restarts.died(task.number if task else None, position)
        if task is not None and action is RestartAction.SINGLY and not self._spec.stream:
            task.work = task.work._replace(singly=True)
        elif task is not None and action is RestartAction.SKIP:
            task.work = task.work._replace(avoid=(*task.work.avoid, position))
        if action is not RestartAction.GIVE_UP:
            return None
        if task is not None and (deaths := restarts.deaths_at(task.number, position)) > 1:
            what = "That batch" if position is None else "That sample"
            return (
                f"{what} has killed a worker {deaths} times. Load it with num_workers=0 to "
                "debug it, or pass on_error='skip' to leave such samples out."
            )
        return f"All {restarts.limit} restarts are used up (max_restarts={restarts.limit})."

    def _obstacle(self, process: WorkerHandle) -> str | None:
        if process.ended_by_user or process.record.exitcode in signals.ENDED_ON_PURPOSE:
            return "It was ended on purpose, so it is not replaced."
        if not self.restarts.limit:
            return "Pass max_restarts=3 or schedule='dynamic' to have dead workers replaced."
        return self._stream_obstacle(process)

    def _loss_obstacle(self, process: WorkerHandle, event: Lost) -> str | None:
        if not (limit := self._config.max_losses):
            return "Pass max_restarts=3 to have lost workers replaced."
        if self._losses > limit:
            return (
                f"All {limit} restarts are used up (max_restarts={limit}). Ray's logs say why its "
                "actors die; if memory runs out, lower num_workers or add nodes."
            )
        if event.replay is not None:
            return None
        if not self._config.max_restarts:
            return (
                "Its replacement would draw other random numbers, so none is started by default. "
                "Pass max_restarts=3 to accept that, or schedule='dynamic'."
            )
        return self._stream_obstacle(process)

    def _stream_obstacle(self, process: WorkerHandle) -> str | None:
        streams = self._group.streams
        if streams and not (streams[process.worker].state or streams[process.worker].ended):
            return (
                "It cannot be replaced, because its place in the stream is not known. That takes "
                "state_dict and load_state_dict methods that use plain data. A Hugging Face "
                "stream's count only while it is not shuffled or mapped in batches."
            )
        return None

    def _memory_note(self, scheduler: Scheduler) -> str:
        if not self._group.pool.traits.shares_memory:
            return _REMOTE_MEMORY_NOTE
        (limit, free), in_flight = limits.memory(), scheduler.in_flight * scheduler.batch_bytes
        return (
            "Unless someone killed it, memory most likely ran out. With that worker gone, "
            f"{format_size(limit - free)} of {format_size(limit)} are in use"
            f"{memory.breakdown(self._context.metrics, in_flight)}. Lower num_workers, "
            "prefetch_factor or prefetch_bytes, wrap big lists in stoker.share(), or raise the "
            "memory limit. SIGKILL leaves no Python stack."
        )
