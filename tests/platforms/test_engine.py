"""The engine where nothing is forked. Each epoch costs a spawn, so the tests have few."""

import faulthandler
import os
import threading

import numpy as np
import psutil
import pytest
import torch
from PIL import Image
from support import SPAWN, Calls, Counting, assert_parity, assert_same, big, noisy, seed_all
from torch.utils.data import Dataset, get_worker_info

import stoker
from stoker.kernels import pixels
from stoker.pools.process import standbys

pytestmark = pytest.mark.timeout(300)


def spawned(dataset, batch_size=4, workers=2, kind=stoker.DataLoader, **options):
    return kind(dataset, batch_size, num_workers=workers, multiprocessing_context=SPAWN, **options)


def mixed(index):
    return noisy(index), big(index), "é" * index, get_worker_info().id


def test_the_batches_are_torchs():
    assert_parity(lambda kind: spawned(Calls(mixed, 30), kind=kind, shuffle=True), epochs=1)


def test_each_epoch_gets_new_interpreters_and_a_fresh_dataset():
    class Counts(Dataset):  # as in a notebook: no worker could import it
        calls = 0

        def __len__(self):
            return 4

        def __getitem__(self, index):
            self.calls += 1
            return os.getpid(), self.calls

    loader = spawned(Counts(), None, 1)
    epochs = [list(loader), list(loader)]
    assert len({pid for epoch in epochs for pid, _ in epoch}) == 2
    assert [[calls for _, calls in epoch] for epoch in epochs] == [[1, 2, 3, 4]] * 2


def test_big_messages_pass_both_ways():
    batches = list(spawned(Calls(str, 120_000), 30_000, timeout=120))
    assert [x for batch in batches for x in batch] == list(map(str, range(120_000)))


def test_auto_and_the_dynamic_schedule_give_the_same_data():
    runs = []
    for workers, options in (("auto", {}), (2, {"schedule": "dynamic"})):
        seed_all(3)
        runs.append(list(spawned(Calls(noisy, 200), 16, workers, shuffle=True, **options)))
    seed_all(3)
    assert_same(*runs)
    assert_same(runs[0], list(stoker.DataLoader(Calls(noisy, 200), 16, True, schedule="dynamic")))


def test_an_epoch_that_is_left_early_frees_its_handles(monkeypatch):
    monkeypatch.setattr(standbys, "MAX_STANDBYS", 0)  # whose handles come and go

    def held():
        process = psutil.Process()
        return process.num_handles() if psutil.WINDOWS else process.num_fds()

    def leave_early():
        with spawned(Calls(big, 400), workers=1) as loader:
            assert next(iter(loader))[1, 0, 0] == 1

    leave_early()
    before = held()
    for _ in range(3):
        leave_early()
    assert held() < before + 3


def test_persistent_workers_follow_a_change():
    dataset = Calls(int)
    with spawned(dataset, persistent_workers=True) as loader:
        assert torch.cat(list(loader)).tolist() == list(range(8))
        dataset.function = np.arange(100_000, 200_000).item
        assert torch.cat(list(loader)).tolist() == list(range(100_000, 100_008))


def test_values_locks_queues_and_tensors_stay_shared():
    count, queue, tensor = SPAWN.Value("i"), SPAWN.SimpleQueue(), torch.zeros(8).share_memory_()

    def read(index):
        with count.get_lock():
            count.value += 1
        queue.put(index)
        tensor[index] = index
        return index

    assert len(list(spawned(Calls(read)))) == 2
    assert count.value == 8 and sorted(queue.get() for _ in range(8)) == tensor.tolist()


def test_a_killed_worker_is_replaced(tmp_path):
    def read(index):
        if index == 9 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            psutil.Process().kill()
        return noisy(index)

    seed_all(1)
    with pytest.warns(stoker.StokerWarning, match="index 9.*replaced"):
        got = list(spawned(Calls(read, 40), schedule="dynamic"))
    seed_all(1)
    assert_same(got, list(stoker.DataLoader(Calls(noisy, 40), 4, schedule="dynamic")))


def test_a_crash_names_the_sample_and_the_line():
    def crashing(index):
        return faulthandler._sigsegv() if index == 1 else index

    with pytest.raises(RuntimeError, match=r"(?s)unexpectedly .*index 1.*in crashing"):
        list(spawned(Calls(crashing), workers=1))


def test_a_stuck_worker_gives_its_stack_and_is_ended():
    def waiting(index):
        return threading.Event().wait() if index else os.getpid()

    with spawned(Calls(waiting), None, 1, timeout=3) as loader:
        batches, worker = iter(loader), None
        while worker is None:
            try:
                worker = psutil.Process(next(batches))
            except RuntimeError as error:  # the spawn counts against the timeout
                assert "timed out" in str(error)
        with pytest.raises(RuntimeError, match=r"(?s)timed out.*index 1.*in waiting"):
            next(batches)
    assert not psutil.wait_procs([worker], 30)[1]


@pytest.mark.parametrize("dataset", [Calls(noisy, 40), Counting(20)], ids=["map", "stream"])
def test_a_run_resumes(dataset):
    options = {"schedule": "dynamic", "shuffle": True} if isinstance(dataset, Calls) else {}
    batches = iter(loader := spawned(dataset, **options))
    for _ in range(3):
        next(batches)
    (resumed := spawned(dataset, **options)).load_state_dict(loader.state_dict())
    assert_same(list(resumed), list(batches))


class Rows(Dataset):
    def __init__(self):
        self.table = np.random.default_rng(0).random((3000, 8))

    def __len__(self):
        return len(self.table)

    def __getitem__(self, index):
        return torch.tensor(self.table[index, 1:], dtype=torch.float32) * 2, index


@pytest.mark.parametrize("workers", [0, 2])
def test_a_dataset_is_compiled(workers):
    loader = spawned(Rows(), 100) if workers else stoker.DataLoader(Rows(), 100)
    assert_same(list(loader), list(torch.utils.data.DataLoader(Rows(), 100)))
    assert loader.explain().compiled


def test_share_and_cache_are_one_for_all_workers():
    items = stoker.share([bytes([at]) * 100_000 for at in range(20)])
    cached = stoker.cache(Calls(lambda at: (items[at][0], os.urandom(8)), 20), "1MB", name="tést")
    first = sorted(spawned(cached, None, collate_fn=tuple, shuffle=True))
    assert [number for number, _ in first] == list(range(20))
    assert list(spawned(cached, None, collate_fn=tuple)) == first == [cached[x] for x in range(20)]


class Photos(Dataset):
    def __init__(self, paths):
        self.paths = paths

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        image = Image.open(self.paths[index]).convert("RGB").resize((48, 40), Image.BICUBIC)
        return torch.from_numpy(np.array(image)).permute(2, 0, 1).float().div(255)


@pytest.mark.parametrize("where", ["memory", "folder"])
def test_images_are_pillows_and_their_cache_is_never_stale(tmp_path, where):
    (folder := tmp_path / "dätä 图").mkdir()
    rng, paths = np.random.default_rng(0), [folder / f"{at}.jpg" for at in range(8)]
    for path in paths:
        Image.fromarray(rng.integers(0, 256, (200, 300, 3), np.uint8)).save(path)
    options = {"cache_bytes": "10MB"} if where == "memory" else {"cache_dir": folder / "cache"}
    with spawned(Photos(paths), persistent_workers=where == "memory", **options) as loader:
        for _ in range(3):
            assert_same(list(loader), list(torch.utils.data.DataLoader(Photos(paths), 4)))
            paths[0].write_bytes(paths[rng.integers(1, 8)].read_bytes())
        assert loader.stats().cache_hits >= 14
    assert pixels.native is not None
