"""What to do about a dead worker, and what to tell the user. Runs in the trainer."""

from stoker.engine.context import LoaderContext
from stoker.engine.executors.group import WorkerGroup
from stoker.engine.supervision import memory
from stoker.engine.supervision.hangs import position_of
from stoker.fetch.progress import BATCH, POSITION
from stoker.fetch.spec import FetchSpec
from stoker.plan.restarts import Restarts, Verdict
from stoker.plan.scheduler import Scheduler, Stage
from stoker.pools.interface import WorkerHandle
from stoker.pools.process.pool import ProcessPool
from stoker.sizes import format_size
from stoker.system import limits, signals

_REMOTE_MEMORY_NOTE = (
    "Unless someone killed it, memory most likely ran out on its node. Lower num_workers or "
    "prefetch_factor, wrap big lists in stoker.steal(), or add nodes."
)


def recover(
    process: WorkerHandle,
    spec: FetchSpec,
    group: WorkerGroup,
    scheduler: Scheduler,
    restarts: Restarts,
    context: LoaderContext,
) -> None:
    """Replace the worker and have its work done again, or raise."""
    if process.record.refusal is not None:
        raise RuntimeError(
            f"DataLoader worker {process.worker} could not be started: {process.record.refusal}. "
            "Lower num_workers, or raise the limit on processes or memory."
        )
    progress = process.status_page.progress
    task = scheduler.tasks.get(progress[BATCH])
    if task is not None and task.stage is Stage.DONE:
        task = None
    position = progress[POSITION] if progress[POSITION] >= 0 else None
    # Programs match on these opening words, which are torch's.
    headline = (
        f"DataLoader worker (pid {process.record.pid}) {_cause(process)}. Worker {process.worker} "
        f"exited unexpectedly {position_of(process, spec, scheduler)}."
    )
    obstacle = _obstacle(process, spec, group, restarts)
    if obstacle is None:
        verdict = restarts.died(task.number if task else None, position)
        if task is not None and verdict is Verdict.SINGLY and not spec.stream:
            task.work = task.work._replace(singly=True)
        elif task is not None and verdict is Verdict.SKIP:
            task.work = task.work._replace(avoid=(*task.work.avoid, position))
        if verdict is not Verdict.GIVE_UP:
            context.notice(f"{headline} It was replaced, and its work is being done again.")
            group.replace(process)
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
    if process.record.exitcode == signals.KILLED and not process.ended_by_user:
        local = isinstance(group.pool, ProcessPool)
        lines.append(_memory_note(group, scheduler, context) if local else _REMOTE_MEMORY_NOTE)
    if stack := process.stack():
        lines.append(stack)
    raise RuntimeError("\n".join(lines))


def _cause(process: WorkerHandle) -> str:
    code = process.record.exitcode or 0
    if code >= 0:
        return f"ended with exit code {code}"
    return f"is killed by signal: {signals.name_of(code)}"


def _obstacle(
    process: WorkerHandle, spec: FetchSpec, group: WorkerGroup, restarts: Restarts
) -> str | None:
    if process.ended_by_user or process.record.exitcode in signals.ENDED_ON_PURPOSE:
        return "It was ended on purpose, so it is not replaced."
    if not restarts.most:
        return "Pass max_restarts=3 or schedule='dynamic' to have dead workers replaced."
    return stream_obstacle(process, spec, group)


def stream_obstacle(process: WorkerHandle, spec: FetchSpec, group: WorkerGroup) -> str | None:
    if spec.stream and not ((place := group.streams[process.worker]).state or place.ended):
        return (
            "It cannot be replaced, because its place in the stream is not known. Give the "
            "IterableDataset state_dict and load_state_dict methods that use plain data."
        )
    return None


def _memory_note(group: WorkerGroup, scheduler: Scheduler, context: LoaderContext) -> str:
    limit, free = limits.memory()
    return (
        "Unless someone killed it, memory most likely ran out. With that worker gone, "
        f"{format_size(limit - free)} of {format_size(limit)} are in use"
        f"{memory.breakdown(context.metrics, scheduler.in_flight * scheduler.batch_bytes)}. "
        "Lower num_workers, prefetch_factor or prefetch_bytes, wrap big lists in stoker.steal(), "
        "or raise the memory limit. SIGKILL leaves no Python stack."
    )
