"""The scheduler's commands, as messages to workers. Runs in the trainer."""

from typing import Any, NamedTuple

from stoker.engine.executors.group import WorkerGroup
from stoker.plan.dynamic import DynamicScheduler
from stoker.plan.scheduler import HandBack, Release, Scheduler, Send, Steal, TaskState
from stoker.transport.codec import Indices
from stoker.worker.claims import Claims
from stoker.worker.protocol import Help, Helped, Load, Proceed, Relay


class Wanted(NamedTuple):
    """A task's `order`."""

    indices: Any
    packed: Indices
    pieces: int
    avoid: tuple[int, ...] = ()
    singly: bool = False


def load_message(task: TaskState, allowance: int = 0) -> Load:
    _, packed, pieces, avoid, singly = task.work
    return Load(task.number, packed, pieces, allowance, avoid, singly)


def claims_of(group: WorkerGroup, task: TaskState) -> Claims:
    return Claims(group.pool.workers[task.worker].status_page.progress, group.epoch, task.number)


def carry_out(scheduler: Scheduler, group: WorkerGroup) -> None:
    pool = group.pool
    for command in scheduler.outbox:
        task = command.task
        match command:
            case Send(_, allowance):
                if task.work.pieces != task.pieces:
                    claims_of(group, task).clear()
                pool.submit(task.worker, load_message(task, allowance))
            case Steal(_, piece, thief) if claims_of(group, task).take_from(piece):
                pool.submit(thief, Help(load_message(task), piece))
            case Steal(_, piece, thief) if isinstance(scheduler, DynamicScheduler):
                scheduler.stolen(thief, task.number, piece)
                pool.submit(task.worker, Relay(task.number, [piece], None))
            case HandBack(_, piece):
                pool.submit(task.worker, Relay(task.number, [piece], None))
            case Release():
                pool.submit(task.worker, Proceed(task.number))
    scheduler.outbox.clear()
    pool.flush()


def relay(scheduler: DynamicScheduler, group: WorkerGroup, thief: int, answer: Helped) -> None:
    wanted = [piece for piece in answer.pieces if scheduler.stolen(thief, answer.batch, piece)]
    if wanted:
        blob = answer.blob if wanted == answer.pieces else None
        group.pool.submit(scheduler.tasks[answer.batch].worker, Relay(answer.batch, wanted, blob))
