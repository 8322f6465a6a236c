"""Workers on a cluster give what local workers give."""

import ctypes
import dataclasses
import multiprocessing
import os
import threading
import time

import numpy as np
import pytest
import ray
import torch
from support import Calls, Counting, assert_same, big, noisy, run_epochs, seed_all
from torch.utils.data import TensorDataset

import stoker
from stoker.base import context_of
from stoker.engine.observations import observe


def mixed(index):
    return noisy(index), torch.rand(64, 256), np.random.rand(4096), str(index)


def assert_as_local(on_ray, dataset, stop_after=None, **options):
    runs = []
    for build in (on_ray, stoker.DataLoader):
        seed_all(3)
        runs.append(run_epochs(build(dataset, **options), 2, stop_after))
    assert_same(*runs)


class Holder(Calls):
    """Sample i is `function(self, i)`."""

    def __init__(self, function, size=4, **attributes):
        super().__init__(function, size)
        vars(self).update(attributes)

    def __getitem__(self, index):
        return self.function(self, index)


@pytest.mark.parametrize("schedule", ["static", "dynamic"])
@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("stop_after", [None, 2])
def test_batches_and_the_trainers_draws_are_a_local_runs(on_ray, schedule, persistent, stop_after):
    options = {"schedule": schedule, "persistent_workers": persistent, "shuffle": True}
    assert_as_local(on_ray, Calls(mixed, 50), stop_after, batch_size=9, num_workers=2, **options)


def test_a_stream_is_a_local_runs(on_ray):
    assert_as_local(on_ray, Counting(7, noisy), batch_size=2, num_workers=2)


def test_workers_spread_over_the_nodes_with_cpus(on_ray, nodes):
    dataset = Calls(lambda _: os.environ["RAY_RAYLET_PID"], 4)
    raylets = {str(node.all_processes["raylet"][0].process.pid) for node in nodes.worker_nodes}
    assert set(on_ray(dataset, None, num_workers=2)) == raylets


def test_auto_goes_by_the_cluster_and_stays_out_of_the_trainer(on_ray, monkeypatch):
    monkeypatch.setattr(stoker.ranks, "cores_for_rank", lambda: 1)
    loader = on_ray(TensorDataset(torch.arange(600)), 2, num_workers="auto")
    batches = iter(loader)
    assert loader.stats().workers == 2
    assert torch.cat([batch for (batch,) in batches]).tolist() == list(range(600))
    assert min(context_of(loader).metrics.by_worker) >= 0
    assert observe(context_of(loader))[1].cores == 2
    assert_as_local(on_ray, Calls(mixed, 20), batch_size=9, num_workers="auto")


def test_kept_batches_are_writable_and_never_change(on_ray):
    kept = []
    for index, batch in enumerate(on_ray(Calls(big, 40), None, num_workers=2)):
        assert batch.data_ptr() % 64 == 0
        batch += 1000
        if index % 3 == 0:
            kept.append((index, batch[5].numpy()))
    assert all((row == index + 1000).all() for index, row in kept)


def test_far_more_than_the_object_store_holds_can_be_kept(on_ray):
    dataset = Calls(lambda index: torch.full((4 << 20,), index, dtype=torch.int32), 20)
    kept = list(on_ray(dataset, None, num_workers=2))
    assert [(int(x.min()), int(x.max())) for x in kept] == [(i, i) for i in range(20)]


def test_batches_in_flight_are_bounded(on_ray, tmp_path):
    def mark(index):
        (tmp_path / str(index)).touch()
        return big(index)

    for delivered, _ in enumerate(on_ray(Calls(mark, 30), None, num_workers=2), 1):
        assert len(list(tmp_path.iterdir())) <= delivered + 4
    tight = on_ray(Calls(big, 24), 4, num_workers=2, prefetch_bytes="300KB")
    with pytest.warns(UserWarning, match="held back"):
        assert torch.cat(list(tight))[:, 0, 0].tolist() == list(range(24))


def test_an_unchanged_dataset_goes_to_the_object_store_once(on_ray, monkeypatch):
    puts, put = [], ray.put
    monkeypatch.setattr(ray, "put", lambda value: puts.append(1) or put(value))
    dataset = Holder(lambda self, i: int(self.table[i]), table=np.arange(100_000))
    loader = on_ray(dataset, None, num_workers=2)
    assert [list(loader), list(loader), len(puts)] == [[0, 1, 2, 3], [0, 1, 2, 3], 1]
    dataset.table[1] = 7
    assert [list(loader), len(puts)] == [[0, 7, 2, 3], 2]


def test_each_epoch_has_fresh_workers_with_writable_arrays_of_their_own(on_ray):
    def count(self, _):
        self.table[0] += 1
        os.environ["CALLS"] = os.environ.get("CALLS", "") + "x"
        return int(self.table[0]), os.environ["CALLS"]

    loader = on_ray(Holder(count, table=np.zeros(100_000)), None, num_workers=2, collate_fn=tuple)
    assert list(loader) == list(loader) == [(1, "x"), (1, "x"), (2, "xx"), (2, "xx")]


def test_local_classes_travel_by_value_and_come_back_as_themselves(on_ray):
    @dataclasses.dataclass
    class Pair:
        values: list

    class Odd(Exception):
        pass

    def fail(index):
        raise Odd(index)

    loader = on_ray(Calls(lambda i: -i, 4), 2, num_workers=2, collate_fn=lambda x: Pair(x))
    assert list(loader) == [Pair([0, -1]), Pair([-2, -3])]
    with pytest.raises(Odd, match="sample at index 0"):
        list(on_ray(Calls(fail), num_workers=1))


def test_persistent_workers_follow_changes(on_ray):
    dataset = Holder(lambda self, i: (os.getpid(), self.epoch + self.table[i]), 2, epoch=0)
    dataset.table = [0, 1]
    loader = on_ray(dataset, None, num_workers=1, persistent_workers=True)
    (first, _), _ = loader
    assert list(loader) == [[first, 0], [first, 1]]
    dataset.epoch = 10
    _, (second, value) = loader
    assert (second != first, value, loader.stats().replaced_for) == (True, 11, "dataset.epoch")
    dataset.table[1] = 5
    _, (third, value) = loader
    assert (third != second, value, loader.stats().replaced_for) == (True, 15, "dataset.table[1]")


def test_a_change_replaces_a_worker_and_what_it_has_written(on_ray):
    def count(self, _index):
        self.reads += 1
        return self.reads + self.offset

    dataset = Holder(count, 2, reads=0, offset=0)
    loader = on_ray(dataset, None, num_workers=1, persistent_workers=True)
    assert list(loader) == [1, 2]
    dataset.reads = 10
    assert (list(loader), loader.stats().replaced_for) == ([11, 12], "dataset.reads")
    dataset.offset = 100
    assert list(loader) == [111, 112]


@pytest.mark.parametrize("schedule", ["static", "dynamic"])
def test_a_local_state_resumes_on_the_cluster(on_ray, schedule):
    dataset = Calls(noisy if schedule == "dynamic" else int, 30)
    options = {"shuffle": True, "num_workers": 2, "schedule": schedule}
    local, remote = stoker.DataLoader(dataset, 4, **options), on_ray(dataset, 4, **options)
    batches = iter(local)
    next(batches), next(batches)
    remote.load_state_dict(local.state_dict())
    assert_same(list(remote), list(batches))


def test_statistics_count_remote_work_on_the_trainers_clock(on_ray, monkeypatch):
    def clock():  # as on a machine that was started a day earlier
        return time.perf_counter() + 86_400

    monkeypatch.setattr("stoker.pools.ray.pool.clock", clock)
    loader = on_ray(Calls(lambda i: 1 // (i - 3), 16), 4, num_workers=2, on_error="skip")
    before = clock()
    with pytest.warns(UserWarning):
        list(loader)
    stats = loader.stats()
    assert (stats.batches, stats.workers, [skip.index for skip in stats.skipped]) == (4, 2, [3])
    assert str(stats)
    spans = context_of(loader).metrics.spans
    assert spans
    assert all(before < start <= end for _, start, end in spans)


def test_share_is_read_in_place_and_per_worker_opens_there(on_ray):
    def read(self, index):
        return self.names[-index], type(self.names._memory) is memoryview, self.pid() == os.getpid()

    names = stoker.share(f"name {i}" for i in range(100_000))
    dataset = Holder(read, 2, names=names, pid=stoker.per_worker(os.getpid))
    expected = [["name 0", True, True], ["name 99999", True, True]]
    assert list(on_ray(dataset, None, num_workers=2)) == expected


ONE_MACHINE = {
    "cache": (lambda: stoker.cache(Calls(int), "1MB"), r"stoker\.cache"),
    "tensor": (lambda: torch.ones(3).share_memory_(), "shared memory"),
    "value": (lambda: multiprocessing.Value("i"), "one machine"),
    "raw value": (lambda: multiprocessing.RawValue(ctypes.c_int), "shared memory"),
    "raw array": (lambda: multiprocessing.RawArray("d", 4), "shared memory"),
    "lock": (multiprocessing.Lock, "one machine"),
    "queue": (multiprocessing.Queue, "one machine"),
    "thread lock": (threading.Lock, "lock"),
    "reference": (lambda: ray.put(1), "ObjectRef"),
}


@pytest.mark.parametrize("kind", ONE_MACHINE)
def test_what_lives_in_one_machine_is_refused_by_name_or_excluded(on_ray, kind):
    make, reason = ONE_MACHINE[kind]
    dataset = Holder(lambda _, index: index, thing=make())
    with pytest.raises(TypeError, match=rf"^dataset\.thing cannot .*{reason}.*exclude=\['thing'\]"):
        iter(on_ray(dataset, num_workers=1))
    assert list(on_ray(dataset, None, num_workers=1, exclude=["thing"])) == [0, 1, 2, 3]


def test_no_workers_is_refused():
    with pytest.raises(ValueError, match="num_workers=0 starts none"):
        stoker.DataLoader(Calls(int), cluster="ray")


def test_patch_sends_the_loaders_that_have_workers():
    dataset = Calls(lambda _: "RAY_RAYLET_PID" in os.environ, 2)
    with stoker.patch(cluster="ray"):
        assert list(torch.utils.data.DataLoader(dataset, None, num_workers=1)) == [True, True]
        assert list(torch.utils.data.DataLoader(dataset, None)) == [False, False]
