"""The policy of "auto" against simulated machines."""

import dataclasses
import math
import random

import pytest

from stoker.plan.tuner import MAX_WORKERS, Reading, Tuner


@dataclasses.dataclass
class Machine:
    """Times are seconds for a batch of 64."""

    cores: float
    cpu: float
    io: float = 0.0
    step: float = 0.001
    disk: float = math.inf
    """Batches a second."""
    room: int = MAX_WORKERS
    may_inline: bool = True
    hidden_cores: float | None = None
    """What is really to be had, where others use the cores too."""

    def rate(self, count):
        alone = self.cpu + self.io
        if count == 0:
            return 1 / (alone + self.step)
        cores = self.hidden_cores or self.cores
        return min(count / alone, cores / self.cpu, self.disk, 1 / self.step)

    def reading(self, count, noise):
        rate, alone = self.rate(count), self.cpu + self.io
        limited = count and rate < min(count / alone, 1 / self.step)
        load = count / rate if limited else alone
        queued = load - alone if limited and rate < self.disk else 0.0
        return Reading(
            seconds=0.5,
            step=self.step,
            waiting=1 / rate - self.step,
            load=load * noise,
            cpu=self.cpu * noise,
            queued=queued * noise,
            batch_size=64,
            room=self.room,
            may_inline=self.may_inline,
        )


def settle(machine, tuner=None, readings=30, seed=0):
    tuner, rng = tuner or Tuner(machine.cores), random.Random(seed)
    counts = [
        tuner.observe(machine.reading(tuner.count, rng.uniform(0.98, 1.02)))
        for _ in range(readings)
    ]
    assert len(set(counts[-10:])) == 1, counts
    assert max(counts) <= machine.room
    return counts[-1]


@pytest.mark.parametrize("cores", [2, 8, 32, 128])
def test_decoding_ends_at_the_cores(cores):
    assert settle(Machine(cores, cpu=0.2, io=0.005)) == cores


@pytest.mark.parametrize(("cores", "count"), [(128 / 8, 16), (2.5, 2), (2 / 8, 1)])
def test_eight_ranks_or_a_quota_get_their_share(cores, count):
    assert settle(Machine(cores, cpu=0.2)) == count


@pytest.mark.parametrize("cores", [2, 16, 128])
def test_cheap_data_ends_in_the_trainer(cores):
    assert settle(Machine(cores, cpu=0.0002)) == 0
    assert settle(Machine(cores, cpu=0.001, step=0.2)) == 0
    assert settle(Machine(cores, cpu=0.0002, may_inline=False)) >= 1


def test_slow_storage_gets_far_more_than_the_cores():
    assert settle(Machine(2, cpu=0.005, io=0.64)) == MAX_WORKERS
    assert 20 <= settle(Machine(2, cpu=0.05, io=0.5)) <= 25


@pytest.mark.parametrize("disk", [5, 20, 70])
@pytest.mark.parametrize("seed", range(5))
def test_a_saturated_disk_stops_the_growth(disk, seed):
    machine = Machine(8, cpu=0.01, io=0.5, disk=disk)
    count = settle(machine, seed=seed)
    assert machine.rate(count) >= 0.9 * disk
    assert count <= max(4, 1.4 * disk * 0.51)


def test_a_passing_burst_on_the_cores_does_not_hold_the_count_down():
    tuner, busy = Tuner(64), Machine(64, cpu=0.2, hidden_cores=4)
    assert [tuner.observe(busy.reading(tuner.count, 1)) for _ in range(2)] == [16, 4]
    assert settle(Machine(64, cpu=0.2), tuner) == 64


def test_a_passing_stall_of_the_storage_does_not_hold_the_count_down():
    tuner, machine = Tuner(2), Machine(2, cpu=0.005, io=0.64)
    stalled = dataclasses.replace(machine, disk=3)
    assert [tuner.observe(one.reading(tuner.count, 1)) for one in (machine, stalled)] == [8, 2]
    assert settle(machine, tuner, readings=60) == MAX_WORKERS


def test_workers_that_find_no_free_core_are_not_kept():
    assert settle(Machine(64, cpu=0.2, hidden_cores=4)) <= 5


@pytest.mark.parametrize(("step", "fewest"), [(1.0, 1), (0.1, 3), (0.02, 15)])
def test_a_slow_step_needs_few(step, fewest):
    assert fewest <= settle(Machine(128, cpu=0.3, step=step)) <= math.ceil(1.3 * fewest)


def test_memory_bounds_the_count_and_can_lower_it():
    machine, tuner = Machine(64, cpu=0.2, room=10), Tuner(64)
    assert settle(machine, tuner) == 10
    machine.room = 6
    assert settle(machine, tuner) == 6


def test_it_follows_a_change_of_pace():
    tuner = Tuner(4)
    assert settle(Machine(4, cpu=0.01, io=0.5, disk=10), tuner) <= 7
    assert settle(Machine(4, cpu=0.01, io=2.0), tuner) == MAX_WORKERS
    assert settle(Machine(4, cpu=0.2), tuner) == 4
    assert settle(Machine(4, cpu=0.2, step=1.0), tuner) == 1
    assert settle(Machine(4, cpu=0.0002), tuner) == 0
    assert settle(Machine(4, cpu=0.2), tuner) == 4


def test_workers_are_not_given_up_for_their_first_slow_batches():
    machine, tuner = Machine(2, cpu=0.002, step=0.0001), Tuner(2)
    starting = dataclasses.replace(machine.reading(2, 1), waiting=0.01, seconds=0.02)
    assert {tuner.observe(starting) for _ in range(10)} == {2}
    assert settle(machine, tuner) == 2


def test_a_new_worker_is_not_judged_by_its_first_slow_batches():
    machine, tuner = Machine(2, cpu=0.002, step=0.0001, may_inline=False), Tuner(2, 1)
    assert tuner.observe(machine.reading(1, 1)) == 2
    cold = [dataclasses.replace(machine.reading(2, slower), seconds=0.02) for slower in (4, 2)]
    assert [tuner.observe(reading) for reading in cold] == [2, 2]
    assert settle(machine, tuner) == 2


def test_workers_that_stay_slow_on_free_cores_go_and_are_soon_tried_again():
    machine, tuner = Machine(2, cpu=0.002, step=0.0001, may_inline=False), Tuner(2, 1)
    assert tuner.observe(machine.reading(1, 1)) == 2
    slow = dataclasses.replace(machine.reading(2, 2), seconds=0.02)
    assert [tuner.observe(slow) for _ in range(4)] == [2, 2, 2, 1]
    assert settle(machine, tuner) == 2


def test_workers_that_lost_to_the_trainer_in_a_bad_moment_are_tried_again():
    tuner, crowded = Tuner(2), Machine(2, cpu=0.002, step=0.0001, hidden_cores=0.5)
    assert [tuner.observe(crowded.reading(tuner.count, 1)) for _ in range(3)][-1] == 0
    assert settle(Machine(2, cpu=0.002, step=0.0001), tuner) == 2


def test_on_cores_that_stay_taken_the_trainer_does_most_of_the_loading():
    tuner, crowded = Tuner(2), Machine(2, cpu=0.002, step=0.0001, hidden_cores=0.5)
    counts = [tuner.observe(crowded.reading(tuner.count, 1)) for _ in range(200)]
    assert counts.count(0) > 180
