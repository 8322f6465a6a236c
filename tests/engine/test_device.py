"""device=, device_transform= and resident()."""

import collections
import dataclasses
import threading
import weakref

import pytest
import torch
from support import PATIENCE, Calls, Shards, assert_same, big, first, noisy
from torch.nn.utils.rnn import pack_sequence

import stoker
from stoker.engine.device import map_tensors

gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DEVICES = ["meta", pytest.param("cuda", marks=gpu)]
Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Box:
    content: object


def nested(index):
    inner = collections.OrderedDict(boxed=Box([big(index)]), text="kept", lock=threading.Lock)
    return Pair(inner, (pack_sequence([torch.ones(2)]), [torch.ones(1) for _ in range(70)]))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("workers", [0, 2, "auto"])
def test_batches_of_any_nesting_arrive_on_the_device(device, workers):
    loader = stoker.DataLoader(
        Calls(nested, 3), num_workers=workers, collate_fn=first, device=device
    )
    batches = list(loader)
    assert len(batches) == 3
    for inner, (packed, many) in batches:
        assert (type(inner), inner["text"]) == (collections.OrderedDict, "kept")
        assert {x.device.type for x in (inner["boxed"].content[0], packed.data, *many)} == {device}
        assert packed.batch_sizes.is_cpu


def test_the_datasets_own_sample_is_left_on_the_cpu():
    sample = Box(torch.ones(2))
    (batch,) = stoker.DataLoader([sample], collate_fn=first, device="meta")
    assert (batch.content.is_meta, sample.content.is_cpu) == (True, True)


@pytest.mark.parametrize("workers", [0, 2])
def test_the_transform_runs_in_the_trainer_after_the_copy(workers):
    def transform(batch):
        return batch.device.type, threading.current_thread().name

    options = {"num_workers": workers, "device": "meta", "device_transform": transform}
    assert set(stoker.DataLoader(Calls(big), **options)) == {("meta", "MainThread")}


@pytest.mark.parametrize("make", [stoker.DataLoader, stoker.resident])
@pytest.mark.parametrize(
    ("device", "text"), [("cuda:99", "does not exist"), ("gpu", "a name such as")]
)
def test_a_missing_device_is_an_error_at_construction(make, device, text):
    with pytest.raises(ValueError, match=text):
        make(Calls(int), device=device)


class SlowCopier:
    """A stream whose copies happen only when it is waited for, as late as a GPU's could."""

    def __init__(self, _device):
        self.queued, self.log, self.copied = [], [], threading.Semaphore(0)

    def copy(self, tensor):
        target = torch.full_like(tensor, -1)
        self.queued.append((weakref.ref(tensor), target))
        return target

    def wait(self):
        while self.queued:
            source, target = self.queued.pop()
            assert source() is not None, "the buffer was given back before its copy was done"
            target.copy_(source())
            self.log.append(("copied", int(target.max()), threading.current_thread().name))
        self.copied.release()

    def claim(self, tensor):
        self.log.append(("claimed", int(tensor.max()), threading.current_thread().name))
        return tensor


def test_the_next_batch_is_copied_during_the_step_and_its_buffer_held_until_then(monkeypatch):
    copier = SlowCopier(None)
    monkeypatch.setattr("stoker.engine.device.copier_for", lambda _device: copier)
    batches = iter(
        stoker.DataLoader(Calls(big, 40), num_workers=1, prefetch_factor=8, device="cpu")
    )
    scheduler = batches._executor._scheduler
    while any(task.result is None for task in scheduler.tasks.values()):
        batches._executor._absorb(PATIENCE)
    seen = [next(batches)]
    assert copier.copied.acquire(timeout=PATIENCE) and copier.copied.acquire(timeout=PATIENCE)
    assert sorted(copier.log) == [
        ("claimed", 0, "MainThread"),
        ("copied", 0, "stoker-copy_0"),
        ("copied", 1, "stoker-copy_0"),  # and no further, though eight are loaded
    ]
    assert [batch.unique().item() for batch in (*seen, *batches)] == list(range(40))


@gpu
def test_a_dropped_batch_is_not_overwritten_under_a_queued_kernel():
    sums = []
    for batch in stoker.DataLoader(Calls(big, 64), num_workers=2, device="cuda"):
        torch.cuda._sleep(50_000_000)  # the sum below runs long after the batch is dropped
        sums.append(batch.mean())
        del batch
    assert torch.stack(sums).tolist() == list(range(64))


def record(index):
    return {"x": torch.full((2, 3), index), "pair": Pair(index / 2, [index, True])}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=gpu)])
@pytest.mark.parametrize("sample", [record, big, lambda i: (big(i).numpy(), i)])
@pytest.mark.parametrize("kind", [stoker.DataLoader, torch.utils.data.DataLoader])
def test_a_resident_dataset_gives_its_sources_batches(device, sample, kind):
    order = [-1, 299, *range(0, 300, 7)]
    expected = list(torch.utils.data.DataLoader([sample(i) for i in range(300)], 8, sampler=order))
    got = list(kind(stoker.resident(Calls(sample, 300), device), 8, sampler=order))
    assert_same(map_tensors(got, torch.Tensor.cpu), expected)


@pytest.mark.parametrize("device", ["cpu", *DEVICES])
def test_a_resident_batch_is_one_gather(device, monkeypatch):
    table = stoker.resident(Calls(record), device)
    monkeypatch.setattr(torch, "stack", None)
    (batch,) = stoker.DataLoader(table, 8, num_workers="auto")
    assert (batch["x"].shape, batch["x"].device.type) == ((8, 2, 3), device)


def test_resident_refuses_with_both_sizes(monkeypatch):
    monkeypatch.setattr("stoker.system.limits.free_memory", lambda: 2_000_000)
    with pytest.raises(MemoryError, match=r"takes 6\.6 MB, and cpu has 2\.0 MB free"):
        stoker.resident(Calls(big, 100), "cpu")


def test_resident_warns_that_it_freezes_a_random_transform():
    with pytest.warns(stoker.StokerWarning, match="freezes"):
        stoker.resident(Calls(noisy), "cpu")


@pytest.mark.parametrize(
    ("dataset", "text"),
    [
        (Calls(lambda i: {"name": "x"}), r"sample\['name'\] is text"),
        (Calls(lambda i: torch.ones(1 + i // 256), 300), "at index 256"),
        (Shards([3]), "map-style"),
    ],
)
def test_resident_explains_what_it_cannot_hold(dataset, text):
    with pytest.raises((TypeError, ValueError), match=text):
        stoker.resident(dataset, "cpu")
