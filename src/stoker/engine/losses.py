"""What to do about a worker that went with its Ray actor or node. Runs in the trainer."""

import math
from typing import TYPE_CHECKING, cast

from stoker.engine.config import Settings
from stoker.engine.context import Ledger
from stoker.engine.executors.group import Team
from stoker.engine.supervision import deaths
from stoker.fetch.meter import clock
from stoker.fetch.spec import Job
from stoker.plan.scheduler import Scheduler
from stoker.pools.interface import Lost, Member

if TYPE_CHECKING:
    from stoker.pools.ray.handle import RemoteWorker


class Losses:
    """A node takes all its workers at once, so what counts against the limit is the incident.

    A worker that was there at the last incident is taken for one more victim of it. Replacements
    are younger, so a cluster that goes on losing workers does reach the limit.
    """

    def __init__(self, job: Job, settings: Settings, ledger: Ledger) -> None:
        self._job, self._settings, self._ledger = job, settings, ledger
        self._last = -math.inf
        self._count = self._batches = 0

    def recover(self, member: Member, event: Lost, team: Team, scheduler: Scheduler) -> None:
        """Replace the worker and have its work done again, or raise."""
        remote, counters = cast("RemoteWorker", member), self._ledger.counters
        assert remote.line is not None
        headline = (
            f"DataLoader worker {member.worker} was lost on Ray node "
            f"{remote.line.actor.node[:8]} ({event.reason})."
        )
        if remote.line.opened_at > self._last:
            # As for local workers, each delivered batch earns a restart back.
            self._count = max(0, self._count - (counters.batches - self._batches)) + 1
            self._last, self._batches = clock(), counters.batches
        if (obstacle := self._obstacle(remote, team)) is not None:
            raise RuntimeError(f"{headline}\n{obstacle}")
        self._ledger.notice(f"{headline} It was replaced, and its work is being done again.")
        if remote.can_replay:
            counters.restarts += 1
            remote.replay()
        else:
            team.replace(member)
            scheduler.worker_lost(member.worker)

    def _obstacle(self, member: "RemoteWorker", team: Team) -> str | None:
        most = self._settings.max_losses
        if not most:
            return "Pass max_restarts=3 to have lost workers replaced."
        if self._count > most:
            return (
                f"All {most} restarts are used up (max_restarts={most}). Ray's logs say why its "
                "actors die; if memory runs out, lower num_workers or add nodes."
            )
        if member.can_replay:
            return None
        if not self._settings.max_restarts:
            return (
                "Its replacement would draw other random numbers, so none is started by default. "
                "Pass max_restarts=3 to accept that, or schedule='dynamic'."
            )
        return deaths.stream_obstacle(member, self._job, team)
