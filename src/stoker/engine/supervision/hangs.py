"""Explaining a wait that goes on too long. Runs in the trainer."""

import logging
import math

from stoker.engine.executors.group import WorkerGroup
from stoker.fetch import progress as stages
from stoker.fetch.interface import name_samples
from stoker.fetch.spec import FetchSpec
from stoker.metrics import clock
from stoker.plan.scheduler import Scheduler, TaskStage
from stoker.pools.interface import WorkerHandle
from stoker.system.limits import MAX_WAIT_SECONDS

MIN_SECONDS = 10.0
FIRST_BATCH_SECONDS = 30.0
_TIMES_USUAL = 20

log = logging.getLogger("stoker")


class Timeout(RuntimeError):
    """The wait for a batch outlasted `timeout`."""


class WaitLimit:
    """Decides how long to wait for a batch before raising or logging."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout if 0 < timeout < math.inf else 0  # NaN is no limit in torch either
        self._longest: float | None = None
        self._since = 0.0
        self._logged = False

    def restart(self) -> None:
        self._since = clock()

    def arrived(self) -> None:
        """Restart the clock, as torch does for any batch that arrives."""
        now = clock()
        self._longest = max(now - self._since, 0.98 * (self._longest or 0))
        self._since, self._logged = now, False

    def left(self, spec: FetchSpec, group: WorkerGroup, scheduler: Scheduler) -> float | None:
        """Return the seconds to block for. Past the limit, raise or log a warning."""
        waited = clock() - self._since
        if self._timeout:
            if waited < self._timeout:
                return min(self._timeout, waited + MAX_WAIT_SECONDS) - waited
            explanation = explain(spec, group, scheduler)
            raise Timeout(f"DataLoader timed out after {self._timeout} seconds.\n{explanation}")
        if self._logged:
            return None
        limit = FIRST_BATCH_SECONDS
        if self._longest is not None:
            limit = max(MIN_SECONDS, _TIMES_USUAL * self._longest)
        if waited < limit:
            return limit - waited
        self._logged = True
        log.warning(
            "No batch has come for %.0f s, far longer than usual. Still waiting; pass timeout= to "
            "raise instead.\n%s",
            waited,
            explain(spec, group, scheduler),
        )
        return None


def position_of(process: WorkerHandle, spec: FetchSpec, scheduler: Scheduler) -> str:
    number, position = (process.status_page.progress[at] for at in (stages.BATCH, stages.POSITION))
    if position == stages.UNKNOWN:
        return "on a node that does not answer"
    if position == stages.STARTING:
        return "while starting (in unpickling or worker_init_fn)"
    if number == stages.NOTHING:
        return "between batches"
    doing = {stages.COLLATING: "collating", stages.SENDING: "sending"}.get(position, "loading")
    task = scheduler.tasks.get(number)
    if task is None or spec.stream:
        return f"while {doing} batch {number}"
    samples = name_samples(task.work.indices, spec.batched, position)
    return f"while {doing} {samples}, of batch {number}"


def explain(spec: FetchSpec, group: WorkerGroup, scheduler: Scheduler) -> str:
    """Describe where each worker that the trainer is waiting for is stuck."""
    task = next((x for x in scheduler.tasks.values() if x.stage is not TaskStage.DONE), None)
    awaited = [] if task is None else sorted({task.worker, *task.thieves.values()})
    lines = []
    for process in filter(None, map(group.pool.workers.get, awaited)):
        if process.record.pid is None:
            lines += group.pool.explain(process, "")
            continue
        stack, where = process.stack(), position_of(process, spec, scheduler)
        lines.append(f"Worker {process.worker} (pid {process.record.pid}) is stuck {where}.")
        lines += [*group.pool.explain(process, stack), stack or "It does not give its stack."]
    return "\n".join(lines)
