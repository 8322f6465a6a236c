"""Both policies as pure logic, under random timing, pauses and deaths."""

import random

import pytest

from stoker.engine.sampling.index_queue import LOOKAHEAD
from stoker.plan.dynamic import DynamicScheduler
from stoker.plan.pace import depth_for, sleep_for, steal_after
from stoker.plan.restarts import RestartAction, Restarts
from stoker.plan.scheduler import (
    HandBack,
    Release,
    Send,
    StaticScheduler,
    Steal,
    TaskStage,
    TaskState,
)

SIZE = 100


class Simulation:
    def __init__(self, seed, policy):
        rng = self.rng = random.Random(seed)
        self.workers, self.prefetch = rng.choice([1, 2, 3, 6, 20]), rng.randint(1, 4)
        self.in_order, self.budget = rng.random() < 0.7, rng.choice([1, 3 * SIZE, 10**9])
        self.scheduler = policy(self.workers, self.prefetch, self.in_order, self.budget)
        self.dynamic = policy is DynamicScheduler
        self.batches = list(range(rng.randint(0, rng.choice([8, 40]))))
        self.sampler = iter(self.batches)
        self.allowances, self.missing, self.stolen = {}, {}, []
        self.delivered = []

    def refill(self):
        scheduler = self.scheduler
        while scheduler.wants_more():
            if (number := next(self.sampler, None)) is None:
                scheduler.sampler_ended()
            else:
                scheduler.add(TaskState(number, None, pieces=8 if self.dynamic else 1))
        scheduler.admit()
        if self.dynamic and not self.allowances and self.rng.random() < 0.5:
            scheduler.spread()
        for command in scheduler.outbox:
            number = command.task.number
            match command:
                case Send(_, allowance):
                    self.allowances[number], self.missing[number] = allowance, set()
                case Release():
                    self.allowances[number] = 0
                case Steal(task, piece, thief):
                    assert thief != task.worker
                    assert piece not in self.missing[number]
                    self.missing[number].add(piece)
                    self.stolen.append((thief, number, piece))
                case HandBack(_, piece):
                    self.missing[number].remove(piece)
        scheduler.outbox.clear()

    def step(self):
        scheduler, rng = self.scheduler, self.rng
        sent = [task for task in scheduler.tasks.values() if task.stage is TaskStage.SENT]
        match rng.choice(["work"] * 4 + ["deliver", "steal", "answer", "die", "resize"]):
            case "work" if sent:
                task = rng.choice(sent)
                if 0 < self.allowances[task.number] < SIZE:
                    scheduler.too_big(task.number, SIZE)
                elif not self.missing[task.number]:
                    scheduler.finished(task.number, task.worker, SIZE)
            case "deliver" if task := scheduler.due():
                scheduler.delivered(task)
                self.delivered.append((task.number, task.result))
            case "steal" if self.dynamic:
                scheduler.steal(lambda task: rng.randrange(9))
            case "answer" if self.stolen:
                thief, number, piece = self.stolen.pop(rng.randrange(len(self.stolen)))
                if scheduler.stolen(thief, number, piece):
                    self.missing[number].remove(piece)
            case "die" if rng.random() < 0.3:
                worker = rng.randrange(self.workers)
                self.stolen = [one for one in self.stolen if one[0] != worker]
                scheduler.worker_lost(worker)
            case "resize" if self.dynamic:
                scheduler.resize(rng.randint(1, self.workers))


@pytest.mark.parametrize("policy", [StaticScheduler, DynamicScheduler])
def test_every_batch_comes_once_in_order_and_within_bounds(policy):
    for seed in range(300):
        run = Simulation(seed, policy)
        for _ in range(100_000):
            run.refill()
            tasks = run.scheduler.tasks
            if not tasks:
                break
            assert len(tasks) <= run.workers * run.prefetch
            done = sum(task.stage is TaskStage.DONE for task in tasks.values())
            assert done * SIZE <= max(SIZE, run.budget)
            run.step()
        numbers = [number for number, _ in run.delivered]
        assert (numbers if run.in_order else sorted(numbers)) == run.batches
        if policy is StaticScheduler and run.in_order:
            assert all(worker == number % run.workers for number, worker in run.delivered)


def short_epoch(workers, batches, pieces):
    scheduler = DynamicScheduler(workers, 2, True, 1 << 30)
    for number in range(batches):
        scheduler.add(TaskState(number, None, pieces=pieces))
    scheduler.admit()
    scheduler.spread()
    return scheduler


def test_workers_that_a_short_epoch_leaves_idle_each_take_a_run_of_one_batch():
    scheduler = short_epoch(workers=14, batches=4, pieces=8)
    first, *later = (task.thieves for task in scheduler.tasks.values())
    assert sorted(first.values()) == list(range(4, 11))
    assert later == [dict.fromkeys(range(4, 8), thief) for thief in (11, 12, 13)]


def test_sharing_starts_at_once_only_where_it_pays():
    assert steal_after(None, 0, 8) == steal_after(0.8, 64 << 20, 8) == 0
    assert steal_after(0.001, 200_000, 8) > 0.01
    assert steal_after(0.015, 38_000_000, 8) > 0.1


def test_the_restart_budget_refills_with_progress():
    restarts = Restarts(2, may_skip=False)
    for batch in range(100):
        assert restarts.died(batch, 0) is RestartAction.RETRY
        restarts.delivered(batch)
    assert [restarts.died(None, None) for _ in range(3)][1:] == [
        RestartAction.RETRY,
        RestartAction.GIVE_UP,
    ]


def test_progress_elsewhere_does_not_excuse_a_sample_that_always_kills():
    restarts, verdicts = Restarts(3, may_skip=False), []
    for other in range(4):
        verdicts.append(restarts.died(99, 5))
        restarts.delivered(other)
    assert verdicts == [RestartAction.RETRY] * 3 + [RestartAction.GIVE_UP]


def test_only_quick_small_batches_are_queued_deeper():
    plenty = 1 << 40
    assert depth_for(0.001, 200_000, 2, plenty) == 16
    assert depth_for(0.1, 200_000, 2, plenty) == 1
    assert depth_for(0.001, 38_000_000, 2, plenty) == 0
    assert depth_for(0.0, 200_000, 2, plenty) == depth_for(0.001, 0, 2, plenty) == 0


@pytest.mark.parametrize("seed", range(20))
def test_a_deep_queue_keeps_within_the_cap_and_a_doze_ends_before_it_runs_out(seed):
    rng = random.Random(seed)
    seconds, size = 10 ** rng.uniform(-5, -1), int(10 ** rng.uniform(1, 7))
    workers, budget = rng.randint(1, 40), int(10 ** rng.uniform(3, 9))
    depth = depth_for(seconds, size, workers, budget)
    assert depth * workers * size <= budget
    assert depth * workers <= LOOKAHEAD
    assert all(sleep_for(seconds, queue) <= queue * seconds / 2 for queue in range(depth + 1))


def test_an_idle_worker_helps_where_that_ends_a_batch_sooner():
    scheduler = short_epoch(workers=9, batches=5, pieces=4)
    halved = [task for task in scheduler.tasks.values() if task.kept == 2]
    alone = next(task for task in scheduler.tasks.values() if not task.thieves)
    assert halved[0].number < alone.number
    piece, thief = next(iter(scheduler.tasks[0].thieves.items()))
    scheduler.stolen(thief, 0, piece)
    scheduler.outbox.clear()
    scheduler.steal(lambda _: 1)
    assert scheduler.outbox == [Steal(alone, 3, thief)]
