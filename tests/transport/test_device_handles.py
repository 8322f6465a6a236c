"""A tensor on a device travels as a handle, which must be opened once. Meta stands in for CUDA."""

import pytest
import torch
from support import PATIENCE

import stoker
from stoker import torch_internals
from stoker.transport import codec

OPENED = []


def open_handle(length):
    OPENED.append(length)
    return torch.empty(length, device="meta")


@pytest.fixture
def batch(monkeypatch):
    OPENED.clear()
    reducers = torch_internals.process_reducers
    monkeypatch.setitem(reducers, torch.Tensor, lambda x: (open_handle, (len(x),)))
    twice, once = torch.empty(3, device="meta"), torch.empty(5, device="meta")
    return codec.inline(codec.serialize([twice, torch.ones(2), {"again": twice}, once]))


def test_a_delivered_batch_opens_each_handle_once(batch):
    twice, plain, inner, once = codec.deserialize(batch, {})
    assert OPENED == [3, 5]
    assert inner["again"] is twice
    assert (len(twice), plain.tolist(), len(once)) == (3, [1, 1], 5)


def test_a_released_batch_opens_each_handle_once(batch):
    codec.release(batch)
    assert OPENED == [3, 5]


@pytest.mark.usefixtures("batch")
def test_the_handles_of_an_abandoned_epoch_are_opened():
    samples = [torch.empty(length, device="meta") for length in range(3)]
    options = {"num_workers": 1, "prefetch_factor": 3, "persistent_workers": True}
    with stoker.DataLoader(samples, None, multiprocessing_context="fork", **options) as loader:
        batches = iter(loader)
        while any(task.result is None for task in batches._executor._scheduler.tasks.values()):
            batches._executor._absorb(PATIENCE)
        assert len(list(loader)) == 3
    assert sorted(OPENED) == [0, 0, 1, 1, 2, 2]
