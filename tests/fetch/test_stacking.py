"""Big samples reach shared memory early, with every bit as under torch."""

import sys
import weakref

import numpy as np
import pytest
import torch
from support import Calls, assert_parity, assert_same, seed_all
from torch.utils.data import default_collate

import stoker
from stoker.system.libc import HUGE_PAGE
from stoker.system.memory import File, SharedMemory

FORKED = {"num_workers": 1, "multiprocessing_context": "fork"}
counts_users = pytest.mark.skipif(
    not hasattr(torch._C, "_storage_Use_Count"), reason="this torch cannot tell who holds a storage"
)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_big_mapping_is_aligned_shared_and_leaves_no_address_space_behind():
    def reserved():
        with open("/proc/self/maps") as maps:
            return [line for line in maps if line.split()[1] == "---p"]

    before, size = reserved(), 2 * HUGE_PAGE + 16384
    file = File.unnamed(size)
    writer, reader = SharedMemory(file, size), SharedMemory(file, size)
    writer.populate(size - 100)
    assert writer.address % HUGE_PAGE == reader.address % HUGE_PAGE == 0
    assert not any(reader.view[::4096])
    writer.view[-1] = writer.view[0] = 7
    assert (reader.view[0], reader.view[-1]) == (7, 7)
    assert reserved() == before


def picture(index):
    return torch.rand(3, 300 + index, 301)


STACKED = {
    "arrays": lambda i: np.random.rand(40_001),
    "nested": lambda i: {"pair": [torch.rand(70_001), torch.rand(70_001).double()]},
    "strided": lambda i: [[torch.rand(300, 301).t() if i % 3 else torch.rand(301, 300)]],
    "other dtype": lambda i: [[torch.rand(70_001).double() if i % 3 else torch.rand(70_001)]],
}


@pytest.mark.parametrize("form", STACKED)
def test_big_samples_are_stacked_as_under_torch(form):
    assert_parity(lambda kind: kind(Calls(STACKED[form], 8), 4, **FORKED), 1)


def test_big_samples_of_different_shapes_raise_torchs_error():
    loader = stoker.DataLoader(Calls(lambda i: [[picture(i)]]), 4, **FORKED)
    with pytest.raises(RuntimeError, match="stack expects each tensor to be equal size"):
        list(loader)


def by_field(samples):
    return list(zip(*samples, strict=True))


def changed_in_place(samples):
    return [image.mul_(2).unsqueeze_(0) for image, _ in samples]


def joined_later(samples):
    images = [image for image, _ in samples]
    return images if samples[0][1] < 6 else torch.cat(images, 1)


@pytest.mark.parametrize("collate", [by_field, changed_in_place, joined_later])
@pytest.mark.parametrize("layout", [torch.Tensor.contiguous, torch.Tensor.t, lambda x: x[1:]])
def test_samples_that_are_only_listed_arrive_as_under_torch(collate, layout):
    dataset = Calls(lambda i: (layout(torch.rand(600, 600)), i), 12)
    assert_parity(lambda kind: kind(dataset, 3, collate_fn=collate, **FORKED), 1)


@pytest.mark.parametrize(
    "grow", [lambda x, like: x.resize_(len(like)), lambda x, like: x.resize_as_(like)]
)
def test_a_collate_may_pad_listed_samples_in_place(grow):
    def pad(samples):
        longest = max(samples, key=len)
        for sample in samples:
            length = len(sample)
            grow(sample, longest)[length:] = 0
        return samples

    def read(index):
        extra = index % 3 * 1000 if index > 3 else 0
        return torch.rand(300_000 + extra), "resize_" in vars(torch.Tensor)

    def collate(samples):
        vectors, patched = zip(*samples, strict=True)
        return pad(vectors), patched

    assert_parity(lambda kind: kind(Calls(read, 12), 3, collate_fn=collate, **FORKED), 1)


def test_a_listed_sample_that_the_dataset_writes_to_later_arrives_as_it_is_at_the_end():
    earlier = []

    def read(index):
        if index % 3:
            earlier.pop().add_(1)
        earlier.append(picture(index))
        return earlier[-1], index

    assert_parity(lambda kind: kind(Calls(read, 9), 3, collate_fn=by_field, **FORKED), 1)


def test_a_collate_that_keeps_listed_samples_and_rewrites_them():
    kept = []

    def collate(samples):
        while kept:
            kept.pop().fill_(-1)
        kept.extend(samples)
        return samples

    dataset = Calls(lambda i: torch.full((300_000,), float(i)), 12)
    batches = list(stoker.DataLoader(dataset, 3, collate_fn=collate, **FORKED))
    assert [x.unique().item() for batch in batches for x in batch] == list(range(12))


def test_listed_samples_are_the_same_at_any_count():
    runs = []
    for workers in 0, 1, 3:
        seed_all(1)
        dataset = Calls(lambda i: {"image": picture(i), "index": i}, 16)
        loader = stoker.DataLoader(
            dataset, 4, num_workers=workers, collate_fn=list, schedule="dynamic"
        )
        runs.append(list(loader))
    assert_same(runs[1], runs[0])
    assert_same(runs[2], runs[0])


@counts_users
@pytest.mark.parametrize(
    ("collate", "alive"),
    [
        (default_collate, [1, 1, 1, 1, 1, 1]),
        (by_field, [1, 2, 3, 1, 2, 3]),
        (lambda samples: default_collate(samples), [1, 2, 3, 1, 2, 3]),
    ],
)
def test_a_big_sample_is_freed_before_the_next_is_read_unless_the_collate_needs_it(collate, alive):
    earlier = []

    def read(_index):
        sample = torch.ones(300_000)
        earlier.append(weakref.ref(sample))
        return sample, sum(one() is not None for one in earlier)

    loader = stoker.DataLoader(Calls(read, 6), 3, collate_fn=collate, **FORKED)
    assert [int(count) for _, counts in loader for count in counts] == alive
