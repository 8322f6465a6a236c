"""`"auto"` gives a worker's data, for datasets that rely on their module's state."""

import functools
import threading

import numpy as np
import pytest
import torch
from support import Calls

import stoker

LITERAL = 3.0
SCALE = 1.0
LOCAL, BITS = threading.local(), np.random.PCG64(0)
LOCAL.rng = np.random.default_rng(0)


class Rows:
    offset = 0.0

    def __init__(self):
        self.x, self.factor = torch.ones(256, 2), 5.0

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index] * self.factor * LITERAL


class Scaled(Rows):
    def __getitem__(self, index):
        return self.x[index] * SCALE


class Shifted(Rows):
    def __getitem__(self, index):
        return self.x[index] + self.offset


class Hooked(Rows):
    def __getstate__(self):
        return vars(self) | {"factor": 1.0}


@pytest.mark.parametrize(("kind", "value"), [(Rows, 15), (Scaled, 1), (Shifted, 1), (Hooked, 3)])
def test_under_spawn_it_gives_what_a_new_import_would(kind, value, monkeypatch):
    monkeypatch.setitem(globals(), "SCALE", 2.0)
    monkeypatch.setattr(Rows, "offset", 10.0)
    loader = stoker.DataLoader(kind(), 64, num_workers="auto", multiprocessing_context="spawn")
    assert torch.cat(list(loader)).unique().tolist() == [value]
    assert loader.stats().workers


@pytest.mark.parametrize("wrap", [list, torch.utils.data.TensorDataset])
def test_under_spawn_plain_data_is_read_in_the_trainer(wrap):
    dataset = torch.utils.data.Subset(wrap(torch.arange(64)), list(range(0, 64, 2)))
    loader = stoker.DataLoader(dataset, 8, num_workers="auto", multiprocessing_context="spawn")
    batches = iter(loader)
    dataset.indices.reverse()
    assert np.ravel(list(batches)).tolist() == list(range(0, 64, 2))
    assert not loader.stats().workers


@functools.cache
def cached():
    return np.random.default_rng(0)


def draws(rng):
    while True:
        yield rng.random()


STREAM = draws(np.random.default_rng(0))


@pytest.mark.parametrize(
    "draw",
    [
        lambda _: cached().random(),
        lambda _: LOCAL.rng.random(),
        lambda _: np.random.Generator(BITS).random(),
        lambda _: next(STREAM),
    ],
    ids=["lru_cache", "threading.local", "bit generator", "Python generator"],
)
def test_a_hidden_generator_is_seeded_for_each_piece(draw):
    cached()
    options = {"num_workers": 2, "schedule": "dynamic", "multiprocessing_context": "fork"}
    assert len(torch.cat(list(stoker.DataLoader(Calls(draw, 64), 8, **options))).unique()) == 64
