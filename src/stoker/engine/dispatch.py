"""The scheduler's commands, as messages to workers. Runs in the trainer."""

from typing import Any, NamedTuple

from stoker.engine.executors.group import Team
from stoker.plan.dynamic import DynamicScheduler
from stoker.plan.scheduler import HandBack, Release, Scheduler, Send, Share, Task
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


def load_message(task: Task, allowance: int = 0) -> Load:
    _, packed, pieces, avoid, singly = task.order
    return Load(task.number, packed, pieces, allowance, avoid, singly)


def claims_of(team: Team, task: Task) -> Claims:
    return Claims(team.pool.workers[task.worker].board.progress, team.epoch, task.number)


def carry_out(scheduler: Scheduler, team: Team) -> None:
    pool = team.pool
    for command in scheduler.outbox:
        task = command.task
        match command:
            case Send(_, allowance):
                if task.order.pieces != task.pieces:
                    claims_of(team, task).clear()
                pool.submit(task.worker, load_message(task, allowance))
            case Share(_, piece, helper) if claims_of(team, task).take_from(piece):
                pool.submit(helper, Help(load_message(task), piece))
            case Share(_, piece, helper) if isinstance(scheduler, DynamicScheduler):
                scheduler.helped(helper, task.number, piece)
                pool.submit(task.worker, Relay(task.number, [piece], None))
            case HandBack(_, piece):
                pool.submit(task.worker, Relay(task.number, [piece], None))
            case Release():
                pool.submit(task.worker, Proceed(task.number))
    scheduler.outbox.clear()
    pool.flush()


def relay(scheduler: DynamicScheduler, team: Team, helper: int, answer: Helped) -> None:
    wanted = [piece for piece in answer.pieces if scheduler.helped(helper, answer.batch, piece)]
    if wanted:
        crate = answer.crate if wanted == answer.pieces else None
        team.pool.submit(scheduler.tasks[answer.batch].worker, Relay(answer.batch, wanted, crate))
