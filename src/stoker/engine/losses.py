"""What to do about a worker that went with its Ray actor or node. Runs in the trainer."""

import math
from typing import TYPE_CHECKING, cast

from stoker.engine.config import RuntimeConfig
from stoker.engine.context import LoaderContext
from stoker.engine.executors.group import WorkerGroup
from stoker.engine.supervision import deaths
from stoker.fetch.meter import clock
from stoker.fetch.spec import FetchSpec
from stoker.plan.scheduler import Scheduler
from stoker.pools.interface import Lost, WorkerHandle

if TYPE_CHECKING:
    from stoker.pools.ray.handle import RemoteWorker


class Losses:
    """A node takes all its workers at once, so what counts against the limit is the incident.

    A worker that was there at the last incident is taken for one more victim of it. Replacements
    are younger, so a cluster that goes on losing workers does reach the limit.
    """

    def __init__(self, spec: FetchSpec, config: RuntimeConfig, context: LoaderContext) -> None:
        self._spec, self._config, self._context = spec, config, context
        self._last = -math.inf
        self._count = self._batches = 0

    def recover(
        self, handle: WorkerHandle, event: Lost, group: WorkerGroup, scheduler: Scheduler
    ) -> None:
        """Replace the worker and have its work done again, or raise."""
        remote, metrics = cast("RemoteWorker", handle), self._context.metrics
        assert remote.calls is not None
        headline = (
            f"DataLoader worker {handle.worker} was lost on Ray node "
            f"{remote.calls.actor.node[:8]} ({event.reason})."
        )
        if remote.calls.opened_at > self._last:
            # As for local workers, each delivered batch earns a restart back.
            self._count = max(0, self._count - (metrics.batches - self._batches)) + 1
            self._last, self._batches = clock(), metrics.batches
        if (obstacle := self._obstacle(remote, group)) is not None:
            raise RuntimeError(f"{headline}\n{obstacle}")
        self._context.notice(f"{headline} It was replaced, and its work is being done again.")
        if remote.can_replay:
            metrics.restarts += 1
            remote.replay()
        else:
            group.replace(handle)
            scheduler.worker_lost(handle.worker)

    def _obstacle(self, handle: "RemoteWorker", group: WorkerGroup) -> str | None:
        most = self._config.max_losses
        if not most:
            return "Pass max_restarts=3 to have lost workers replaced."
        if self._count > most:
            return (
                f"All {most} restarts are used up (max_restarts={most}). Ray's logs say why its "
                "actors die; if memory runs out, lower num_workers or add nodes."
            )
        if handle.can_replay:
            return None
        if not self._config.max_restarts:
            return (
                "Its replacement would draw other random numbers, so none is started by default. "
                "Pass max_restarts=3 to accept that, or schedule='dynamic'."
            )
        return deaths.stream_obstacle(handle, self._spec, group)
