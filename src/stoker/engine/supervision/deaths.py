"""What to do about a dead worker, and what to tell the user. Runs in the trainer."""

import signal

from stoker.engine.context import Ledger
from stoker.engine.executors.group import Team
from stoker.engine.supervision import memory
from stoker.engine.supervision.hangs import whereabouts
from stoker.fetch.progress import BATCH, POSITION
from stoker.fetch.spec import Job
from stoker.plan.restarts import Restarts, Verdict
from stoker.plan.scheduler import Scheduler, Stage
from stoker.pools.interface import Member
from stoker.pools.process.pool import LocalPool
from stoker.sizes import format_size
from stoker.system import limits

_REMOTE_MEMORY_NOTE = (
    "Unless someone killed it, memory most likely ran out on its node. Lower num_workers or "
    "prefetch_factor, wrap big lists in stoker.share(), or add nodes."
)


def recover(
    process: Member,
    job: Job,
    team: Team,
    scheduler: Scheduler,
    restarts: Restarts,
    ledger: Ledger,
) -> None:
    """Replace the worker and have its work done again, or raise."""
    if process.record.refusal is not None:
        raise RuntimeError(
            f"DataLoader worker {process.worker} could not be started: {process.record.refusal}. "
            "Lower num_workers, or raise the limit on processes or memory."
        )
    progress = process.board.progress
    task = scheduler.tasks.get(progress[BATCH])
    if task is not None and task.stage is Stage.DONE:
        task = None
    position = progress[POSITION] if progress[POSITION] >= 0 else None
    # Programs match on these opening words, which are torch's.
    headline = (
        f"DataLoader worker (pid {process.record.pid}) {_cause(process)}. Worker {process.worker} "
        f"exited unexpectedly {whereabouts(process, job, scheduler)}."
    )
    obstacle = _obstacle(process, job, team, restarts)
    if obstacle is None:
        verdict = restarts.died(task.number if task else None, position)
        if task is not None and verdict is Verdict.SINGLY and not job.stream:
            task.order = task.order._replace(singly=True)
        elif task is not None and verdict is Verdict.SKIP:
            task.order = task.order._replace(avoid=(*task.order.avoid, position))
        if verdict is not Verdict.GIVE_UP:
            ledger.notice(f"{headline} It was replaced, and its work is being done again.")
            team.replace(process)
            scheduler.worker_lost(process.worker)
            return
        obstacle = f"All {restarts.most} restarts are used up (max_restarts={restarts.most})."
        if task is not None and (deaths := restarts.deaths_at(task.number, position)) > 1:
            what = "That batch" if position is None else "That sample"
            obstacle = (
                f"{what} has killed a worker {deaths} times. Load it with num_workers=0 to "
                "debug it, or pass on_error='skip' to leave such samples out."
            )
    lines = [headline, obstacle]
    if process.record.exitcode == -signal.SIGKILL and not process.ended_by_user:
        local = isinstance(team.pool, LocalPool)
        lines.append(_memory_note(team, scheduler, ledger) if local else _REMOTE_MEMORY_NOTE)
    if stack := process.stack():
        lines.append(stack)
    raise RuntimeError("\n".join(lines))


def _cause(process: Member) -> str:
    code = process.record.exitcode or 0
    if code >= 0:
        return f"ended with exit code {code}"
    names = {int(number): number.name for number in signal.Signals}
    return f"is killed by signal: {names.get(-code, -code)}"


def _obstacle(process: Member, job: Job, team: Team, restarts: Restarts) -> str | None:
    if process.ended_by_user or process.record.exitcode in (-signal.SIGTERM, -signal.SIGINT):
        return "It was ended on purpose, so it is not replaced."
    if not restarts.most:
        return "Pass max_restarts=3 or schedule='dynamic' to have dead workers replaced."
    return stream_obstacle(process, job, team)


def stream_obstacle(process: Member, job: Job, team: Team) -> str | None:
    if job.stream and not ((place := team.streams[process.worker]).state or place.ended):
        return (
            "It cannot be replaced, because its place in the stream is not known. Give the "
            "IterableDataset state_dict and load_state_dict methods that use plain data."
        )
    return None


def _memory_note(team: Team, scheduler: Scheduler, ledger: Ledger) -> str:
    limit, free = limits.memory()
    return (
        "Unless someone killed it, memory most likely ran out. With that worker gone, "
        f"{format_size(limit - free)} of {format_size(limit)} are in use"
        f"{memory.breakdown(ledger.counters, scheduler.in_flight * scheduler.batch_bytes)}. "
        "Lower num_workers, prefetch_factor or prefetch_bytes, wrap big lists in stoker.share(), "
        "or raise the memory limit. SIGKILL leaves no Python stack."
    )
