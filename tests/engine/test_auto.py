"""`num_workers="auto"`: where it loads, and that the place never shows in the data."""

import contextlib
import functools
import mmap
import multiprocessing
import os
import time
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import torch
from support import PATIENCE, Calls, Shards, assert_same, own_processes
from torch.multiprocessing import reductions
from torch.utils.data import StackDataset, Subset, TensorDataset, get_worker_info

import stoker
from stoker.base import context_of
from stoker.introspect.gpu_tensors import reaches_gpu
from stoker.plan.tuner import Tuner


def auto(dataset, batch_size=8, **options):
    return stoker.DataLoader(dataset, batch_size, num_workers="auto", **options)


def until(loader, condition, seconds=PATIENCE):
    """Run whole epochs until the tuner has got there."""
    deadline = time.monotonic() + seconds
    while not condition(loader.stats().workers) or not loader.stats().epochs:
        assert time.monotonic() < deadline
        assert torch.cat(list(loader)).tolist() == list(range(len(loader.dataset)))


def test_it_is_tuned_in_epochs_that_are_shorter_than_a_workers_silence():
    with auto(Calls(int, 32), 1, persistent_workers=True, compile=False) as loader:
        tuner = context_of(loader).profile.tuner = Tuner(2, 8)
        with mock.patch.object(tuner, "observe", return_value=8):
            for _ in range(40):  # past the reports that a new worker sends at once
                list(loader)
        deadline = time.monotonic() + PATIENCE
        while tuner.count == 8:
            assert time.monotonic() < deadline
            list(loader)


def test_it_follows_a_change_of_pace():
    dataset = Calls(None, 800)
    dataset.function, dataset.delay = (
        lambda i: (dataset.delay and time.sleep(dataset.delay)) or i,
        0.01,
    )
    with auto(dataset, 2, persistent_workers=True) as loader:
        until(loader, lambda workers: workers > 8)
        dataset.delay = 0
        until(loader, lambda workers: workers <= 4)


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize(
    "dataset",
    [range(24), list(torch.arange(24)), Subset(range(30), range(24))],
    ids=["range", "tensors", "wrappers"],
)
def test_proved_data_ends_in_the_trainer(dataset, persistent):
    with auto(dataset, persistent_workers=persistent) as loader:
        until(loader, lambda workers: workers == 0)


@pytest.mark.filterwarnings("ignore:Batches of")
def test_it_moves_into_the_trainer_with_batches_held_back():
    with auto(range(8000), 4, prefetch_bytes=100) as loader:
        until(loader, lambda workers: workers == 0)


@pytest.mark.parametrize(
    "option", [{"worker_init_fn": int}, {"timeout": 60}, {"exclude": ["tensors"]}]
)
def test_it_gathers_in_the_trainer_unless_an_option_needs_a_worker(option):
    table = TensorDataset(torch.arange(64))
    table.log = []
    option = {"exclude": ["log"]} if "exclude" in option else option
    for options, in_trainer in ({}, True), (option, False):
        loader = auto(table, **options)
        assert torch.cat([rows for (rows,) in loader]).tolist() == list(range(64))
        assert (loader.stats().workers == 0) == in_trainer


@pytest.mark.parametrize("persistent", [False, True])
def test_the_trainer_reads_the_table_as_it_was_at_iter(persistent):
    table = TensorDataset(torch.zeros(16))
    with auto(table, persistent_workers=persistent) as loader:
        for value in range(3):
            batches = iter(loader)
            table.tensors[0].add_(1)
            assert [rows.tolist() for (rows,) in batches] == [[value] * 8] * 2
            assert not own_processes()
        loader.collate_fn = len
        assert list(loader) == [8, 8]


class OpensLate(Calls):
    file = None

    def __getitem__(self, index):
        self.file = self.file or os.open(self.function, os.O_RDONLY)
        os.lseek(self.file, index % 200, os.SEEK_SET)
        return os.read(self.file, 1)[0]


def test_a_file_that_is_opened_late_stays_out_of_the_trainer(tmp_path):
    (tmp_path / "bytes").write_bytes(bytes(range(200)))
    dataset = OpensLate(str(tmp_path / "bytes"), 4000)
    loader = auto(dataset)
    for _ in range(3):
        assert torch.cat(list(loader)).tolist() == list(range(200)) * 20
    assert dataset.file is None


@pytest.mark.parametrize(
    "ask", [lambda: get_worker_info().id >= 0, lambda: bool(get_worker_info())]
)
def test_a_dataset_that_asks_for_its_worker_has_one(ask):
    loader = auto(StackDataset(Calls(lambda _: ask(), 400)))
    assert all(answers.all() for _ in range(4) for (answers,) in loader)


class NormalisesInPlace(Calls):
    def __getitem__(self, index):
        row = self.function[index]
        row /= 255
        return row


def test_edits_in_place_fall_on_a_copy():
    rows = np.full((80, 4000), 255, np.float32)
    loader = auto(NormalisesInPlace(rows, 80))
    assert all((batch == 1).all() for _ in range(4) for batch in loader)
    assert (rows == 255).all()


def test_a_list_of_many_small_tensors_is_left_to_workers_since_a_copy_takes_longer():
    pairs = [(torch.full((4,), at), at) for at in range(10_000)]
    loader = auto(pairs, 500)
    assert_same(list(loader), list(torch.utils.data.DataLoader(pairs, 500)))
    assert loader.stats().workers > 0


def test_a_batch_that_is_not_stacked_shares_nothing_with_the_dataset():
    samples = [torch.ones(4) for _ in range(40)]
    loader = auto(samples, collate_fn=list)
    assert all(x.mul_(2).tolist() == [2] * 4 for _ in range(4) for batch in loader for x in batch)


def test_a_stream_gets_one_worker():
    loader = auto(Shards([5, 5], int), None)
    assert list(loader) == list(range(5))
    assert loader.stats().workers == 1


LABELS = 1200  # in batches of 8, more than can be in flight


def raw_array():
    return multiprocessing.RawArray("q", LABELS)


def label_file(folder):
    (folder / "labels").write_bytes(bytes(8 * LABELS))
    return str(folder / "labels")


BANKS = {
    "RawArray": lambda _: np.frombuffer(raw_array(), np.int64),
    "ctypes": lambda _: raw_array(),
    "view of mmap": lambda _: np.ndarray((LABELS, 2), np.int64, mmap.mmap(-1, 16 * LABELS))[:, 0],
    "frombuffer": lambda _: torch.frombuffer(raw_array(), dtype=torch.int64),
    "from_numpy": lambda _: torch.from_numpy(np.frombuffer(raw_array(), np.int64)),
    "strided shared tensor": lambda _: torch.zeros(LABELS, 2).share_memory_()[:, 0],
    "array of shared tensor": lambda _: torch.zeros(LABELS).share_memory_().numpy(),
    "array of memmap": lambda x: np.asarray(np.memmap(label_file(x), np.int64)),
    "from_file": lambda x: torch.from_file(label_file(x), True, LABELS),
    "copy-on-write file": lambda x: torch.from_file(label_file(x), False, LABELS),
    "series": lambda _: pd.Series(np.frombuffer(raw_array(), np.int64), copy=False),
}


class Labels(Calls):
    def __getitem__(self, index):
        return self.function[index]


@pytest.mark.parametrize("bank", BANKS)
@pytest.mark.parametrize("wrap", [functools.partial(Labels, size=LABELS), StackDataset])
def test_writes_to_shared_memory_are_seen_as_workers_see_them(bank, wrap, tmp_path):
    labels = BANKS[bank](tmp_path)
    batches = iter(auto(wrap(labels), multiprocessing_context="fork"))
    next(batches)
    labels[LABELS - 1] = 1
    assert np.ravel(list(batches)[-1])[-1] == (bank != "copy-on-write file")


@pytest.mark.parametrize(
    "rows", [torch.from_numpy(np.zeros(16)), np.frombuffer(bytearray(128)), torch.zeros(16).numpy()]
)
def test_private_memory_that_is_borrowed_is_still_read_in_the_trainer(rows):
    batches = iter(auto(Labels(rows, 16)))
    rows[:] = 1
    assert not own_processes()
    assert not torch.cat(list(batches)).any()


@pytest.mark.parametrize(
    "function", [lambda x, i: x[i] - x.mean(), lambda x, i: x[i] * (x.T @ x)[0]]
)
def test_a_reduction_has_the_bits_of_a_worker(function):
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        for seed in range(2):
            table = torch.rand(2000, 100, generator=torch.Generator().manual_seed(seed))
            dataset = Calls(functools.partial(function, table), 16)
            expected = list(torch.utils.data.DataLoader(dataset, 8, num_workers=1))
            assert_same(list(loader := auto(dataset)), expected)
            assert (loader.stats().workers > 0, torch.get_num_threads()) == (True, 2)
    finally:
        torch.set_num_threads(before)


@contextlib.contextmanager
def flushing_denormals():
    torch.set_flush_denormal(True)
    yield
    assert np.float32(1e-38) / np.float32(4) == 0
    torch.set_flush_denormal(False)


TINY = torch.cat([torch.ones(8, 2), torch.full((8, 2), 1e-38)])
HALVES = torch.ones(16, 2, dtype=torch.float16)


@pytest.mark.parametrize(
    ("setting", "dataset"),
    [
        (flushing_denormals, Calls(lambda i: TINY[i] / 4, 16)),
        (lambda: np.errstate(all="raise"), Calls(lambda i: TINY[i].numpy() / 3, 16)),
        (lambda: torch.device("meta"), Calls(lambda i: torch.tensor(i), 16)),
        (lambda: torch.device("meta"), range(16)),
        (lambda: torch.autocast("cpu"), list(HALVES)),
    ],
)
def test_settings_that_the_loop_changes_do_not_reach_the_batches(setting, dataset):
    expected = list(torch.utils.data.DataLoader(dataset, 8))
    for loader in auto(dataset), stoker.DataLoader(dataset, 8, schedule="dynamic"):
        context_of(loader).profile.tuner = Tuner(2, 0)
        batches = iter(loader)
        with setting():
            got = list(batches)
        assert_same(got, expected)
        assert loader.stats().workers == 0


class OnGpu(torch.Tensor):
    is_cuda = True


MEAN = torch.zeros(2).as_subclass(OnGpu)


class Trainer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", MEAN)
        self.pad = 0

    def pads(self, rows):
        return rows, self.pad

    def centres(self, rows):
        return self.pads(rows), self.centre()

    def centre(self):
        return self.mean


@pytest.mark.parametrize(
    ("root", "found"),
    [
        ([(i, {"x": torch.zeros(1)}) for i in range(99)] + [(0, {"x": MEAN})], True),
        (np.array([None, {"x": MEAN}]), True),
        (functools.partial(max, MEAN), True),
        (lambda rows: rows - MEAN, True),
        (Calls(lambda _, mean=MEAN: mean), True),
        (Trainer().centres, True),
        (Trainer().pads, False),
        (Calls([(str(i), torch.zeros(1)) for i in range(99)]), False),
    ],
)
def test_cuda_tensors_are_found_wherever_loading_can_use_them(root, found):
    assert reaches_gpu([root], thorough=True) == found


def test_cuda_tensors_are_not_forked(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    rows = [MEAN] * 65
    loader = auto(Calls(lambda i: len(rows[i]) and os.getpid()), multiprocessing_context="fork")
    with pytest.warns(stoker.StokerWarning, match="holds CUDA tensors"):
        assert [set(batch.tolist()) for _ in range(2) for batch in loader] == [{os.getpid()}] * 2


def opened(pid, is_on_gpu):
    """Stands for `rebuild_cuda_tensor`, and registers its storage in the same way."""
    storage = torch.UntypedStorage(1)
    if is_on_gpu:
        reductions.shared_cache[os.urandom(8), 0] = reductions.StorageWeakRef(storage)
    return pid, pid in {worker.pid for worker in own_processes()}, storage


class Handle:
    def __init__(self, is_on_gpu, _samples):
        self.is_on_gpu = is_on_gpu

    def __reduce__(self):
        return opened, (os.getpid(), self.is_on_gpu)


@pytest.mark.parametrize("is_on_gpu", [False, True])
def test_a_worker_outlives_the_batches_that_need_it(is_on_gpu, monkeypatch):
    monkeypatch.setattr(Tuner, "observe", lambda tuner, _: tuner.count)
    options = {"collate_fn": functools.partial(Handle, is_on_gpu), "prefetch_factor": 2}
    with auto(Calls(int, 24), 1, compile=False, **options) as loader:
        context_of(loader).profile.tuner = Tuner(2, 3)
        batches = iter(loader)
        kept = [next(batches) for _ in range(3)]
        batches._executor._workers.resize(1)
        kept += [next(batches) for _ in range(15)]
        assert all(was_alive for _, was_alive, _ in kept)
        assert len(batches._workers) == (3 if is_on_gpu else 1)
