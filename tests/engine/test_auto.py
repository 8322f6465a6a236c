"""`num_workers="auto"`: where it loads, and that the place never shows in the data."""

import os
import time
from unittest import mock

import numpy as np
import pytest
import torch
from support import PATIENCE, Calls, Shards, own_processes
from torch.utils.data import ConcatDataset, StackDataset, Subset, TensorDataset, get_worker_info

import stoker
from stoker.base import context_of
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
    [range(24), list(torch.arange(24)), Subset(ConcatDataset([range(30)]), range(24))],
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


def test_a_batch_that_is_not_stacked_shares_nothing_with_the_dataset():
    samples = [torch.ones(4) for _ in range(40)]
    loader = auto(samples, collate_fn=list)
    assert all(x.mul_(2).tolist() == [2] * 4 for _ in range(4) for batch in loader for x in batch)


def test_a_stream_gets_one_worker():
    loader = auto(Shards([5, 5], int), None)
    assert list(loader) == list(range(5))
    assert loader.stats().workers == 1
