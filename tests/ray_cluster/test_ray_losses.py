"""Workers, actors and nodes that go, and loaders that let go of theirs."""

import gc
import os
import signal
import threading
import time

import psutil
import pytest
import ray
import ray_loopback
import torch
from support import Calls, Counting, Shards, assert_gone, assert_same, noisy, seed_all

import stoker


def heavy(index):
    """Big enough for its batch to lie in the object store."""
    return noisy(index), torch.rand(128, 256)


def epoch(loader, after=None, act=None):
    seed_all(5)
    batches, seen = iter(loader), []
    for batch in batches:
        seen.append(batch)
        if len(seen) == after:
            act(batches._workers)
    return seen


def kill_actor(workers):
    ray.kill(workers[0].calls.actor.handle)
    workers[0].join()


def family(_index=None):
    """A worker, its launcher and its actor."""
    return [os.getpid(), os.getppid(), psutil.Process().parent().ppid()]


@pytest.fixture
def doomed(nodes):
    """Ray lists a removed node until its health checks fail, and the next test must not meet it."""
    node = ray_loopback.add_node(nodes, 8)
    yield node
    while any(one["Alive"] and one["NodeID"] == node.node_id for one in ray.nodes()):
        time.sleep(0.1)  # Ray offers no event for it, and the test's timeout bounds this


@pytest.mark.parametrize("schedule", ["static", "dynamic"])
def test_a_node_removed_in_mid_epoch_loses_nothing(nodes, doomed, schedule):
    victims = []

    def remove_node(workers):
        assert all(worker.pid for worker in workers)
        victims.extend(x for x in workers if x.calls.actor.node == doomed.node_id)
        nodes.remove_node(doomed, allow_graceful=False)

    dataset, options = Calls(heavy, 160), {"num_workers": 3, "schedule": schedule}
    with (
        stoker.DataLoader(dataset, 4, cluster="ray", max_restarts=1, **options) as loader,
        pytest.warns(UserWarning, match=f"lost on Ray node {doomed.node_id[:8]}"),
    ):
        got = epoch(loader, 7, remove_node)
    assert loader.stats().restarts == len(victims) > 1
    assert_same(got, epoch(stoker.DataLoader(dataset, 4, **options)))


@pytest.mark.parametrize("schedule", ["static", "dynamic"])
def test_a_lost_actor_is_replaced_by_default_and_the_data_stays(on_ray, schedule):
    options = {"num_workers": 2, "schedule": schedule, "persistent_workers": True}
    dataset = Calls(heavy, 64)
    local, remote = stoker.DataLoader(dataset, 4, **options), on_ray(dataset, 4, **options)
    assert_same(epoch(remote), epoch(local))
    with pytest.warns(UserWarning, match="worker 0 was lost"):
        assert_same(epoch(remote, 5, kill_actor), epoch(local))
    assert_same(epoch(remote), epoch(local))
    assert remote.stats().restarts == 1


@pytest.mark.parametrize("schedule", ["static", "dynamic"])
def test_a_lost_actors_replacement_has_the_dataset_of_this_epoch(on_ray, schedule):
    class Dated(Calls):
        def __getitem__(self, index):
            return self.epoch

    dataset = Dated(None, 32)
    dataset.epoch = 0
    loader = on_ray(dataset, None, num_workers=1, schedule=schedule, persistent_workers=True)
    assert set(epoch(loader)) == {0}
    dataset.epoch = 1
    with pytest.warns(UserWarning, match="worker 0 was lost"):
        assert epoch(loader, 3, kill_actor) == [1] * 32
    dataset.epoch = 2
    assert (set(epoch(loader)), loader.stats().replaced_for) == ({2}, "dataset.epoch")


def test_a_stream_with_a_state_goes_on_from_it(on_ray):
    with pytest.warns(UserWarning, match="was lost"):
        got = epoch(on_ray(Counting(20), None, num_workers=1, max_restarts=1), 3, kill_actor)
    assert got == list(range(20))


@pytest.mark.parametrize(
    ("dataset", "options", "message"),
    [
        (Calls(int, 40), {"max_restarts": 0}, "Pass max_restarts=3 to have lost"),
        (Calls(int, 40), {}, "would draw other random numbers"),
        (Shards([40], int), {"max_restarts": 1}, "place in the stream is not known"),
    ],
)
def test_a_loss_that_may_not_be_made_good_raises(on_ray, monkeypatch, dataset, options, message):
    monkeypatch.setattr("stoker.pools.ray.handle.MAX_HISTORY", 5)
    with pytest.raises(RuntimeError, match=f"(?s)worker 0 was lost on Ray node.*{message}"):
        epoch(on_ray(dataset, None, num_workers=1, **options), 9, kill_actor)


def test_actors_that_keep_dying_use_up_the_restarts(on_ray):
    def kill_own_actor(_index):
        os.kill(family()[2], signal.SIGKILL)
        threading.Event().wait()

    loader = on_ray(Calls(kill_own_actor), num_workers=1, schedule="dynamic", max_restarts=1)
    with pytest.warns(UserWarning), pytest.raises(RuntimeError, match="restarts are used up"):
        list(loader)


def test_an_actor_that_went_between_epochs_costs_no_restart(on_ray):
    loader = on_ray(Calls(family, 2), None, num_workers=1, max_restarts=0)
    (*_, before), _ = loader
    actor = psutil.Process(before)
    actor.kill()
    assert_gone([actor])
    (*_, after), _ = loader
    assert (after != before, loader.stats().restarts) == (True, 0)


def test_a_worker_that_dies_in_a_living_actor_is_handled_as_a_local_one(on_ray):
    def poisoned(index):
        if index == 5:
            os.kill(os.getpid(), signal.SIGKILL)
        return index

    with pytest.raises(RuntimeError, match=r"(?s)SIGKILL.*sample at index 5.*on its node"):
        list(on_ray(Calls(poisoned), 2, num_workers=1))
    loader = on_ray(Calls(poisoned), 2, num_workers=1, schedule="dynamic", on_error="skip")
    with pytest.warns(UserWarning):
        assert torch.cat(list(loader)).tolist() == [0, 1, 2, 3, 4, 6, 7]


def test_a_timeout_shows_where_the_remote_worker_stands(on_ray):
    def stuck_in_here(index):
        return index if index < 1 else threading.Event().wait()

    loader = on_ray(Calls(stuck_in_here), None, num_workers=1, timeout=1)
    batches = iter(loader)
    worker = psutil.Process(batches._workers[0].pid)
    with pytest.raises(RuntimeError, match=r"(?s)timed out.*index 1.*stuck_in_here"):
        list(batches)
    batches.close()
    assert_gone([worker])


def test_a_worker_that_the_user_ends_is_not_replaced(on_ray):
    batches = iter(on_ray(Calls(int, 40), num_workers=1, schedule="dynamic"))
    batches._workers[0].terminate()
    batches._workers[0].join()
    with pytest.raises(RuntimeError, match="ended on purpose"):
        list(batches)


def test_closing_or_dropping_a_loader_ends_its_actors():
    loader = stoker.DataLoader(Calls(family, 40), None, num_workers=1, cluster="ray")
    batches = iter(loader)
    processes = [psutil.Process(pid) for pid in next(batches)]
    loader.close()
    assert_gone(processes)
    with pytest.raises(RuntimeError, match="was closed"):
        next(batches)
    batches = iter(loader)
    processes = [psutil.Process(pid) for pid in next(batches)]
    del loader, batches
    gc.collect()
    assert_gone(processes)
