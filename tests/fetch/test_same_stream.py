"""The warning for an IterableDataset that gives every worker the same stream."""

import threading

import numpy as np
import pytest
import torch
from torch.utils.data import IterableDataset, get_worker_info

import stoker


class Stream(IterableDataset):
    def __init__(self, function, length=40, shards=False):
        self.function, self.length, self.shards = function, length, shards

    def __iter__(self):
        info = get_worker_info()
        start, step = (info.id, info.num_workers) if self.shards else (0, 1)
        return map(self.function, range(start, self.length, step))


SAMPLES = {
    "number": int,
    "text": str,
    "array": lambda i: np.full((300, 200), i).T,
    "record": lambda i: {"x": torch.full((3, 4), i, dtype=torch.bfloat16).T, "y": torch.tensor(1)},
}


@pytest.mark.parametrize("kind", SAMPLES)
@pytest.mark.parametrize(("length", "batch_size"), [(40, 4), (6, None), (6, 32)])
def test_a_copied_stream_warns_once(kind, length, batch_size):
    loader = stoker.DataLoader(Stream(SAMPLES[kind], length), batch_size, num_workers=2)
    with pytest.warns(stoker.StokerWarning, match="same samples.*get_worker_info") as seen:
        list(loader)
        list(loader)
    assert len(seen) == 1


QUIET = {
    "shards": Stream(int, shards=True),
    "constant": Stream(lambda _: torch.zeros(3), shards=True),
    "few values in turn": Stream(lambda i: i // 2 % 3, shards=True),
    "same labels": Stream(lambda i: (torch.tensor(i), i // 2), shards=True),
    "random": Stream(lambda _: torch.rand(2)),
    "unpicklable": Stream(lambda i: (i, threading.Lock()), shards=True),
}


@pytest.mark.filterwarnings("error::stoker.StokerWarning")
@pytest.mark.parametrize("kind", QUIET)
def test_other_streams_do_not_warn(kind):
    assert sum(stoker.DataLoader(QUIET[kind], 4, num_workers=2, collate_fn=len)) >= 40


@pytest.mark.filterwarnings("error::stoker.StokerWarning")
@pytest.mark.parametrize("workers", [0, 1, "auto"])
def test_one_reader_does_not_warn(workers):
    assert list(stoker.DataLoader(Stream(int), None, num_workers=workers)) == list(range(40))
