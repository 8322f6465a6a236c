"""What shares memory in a batch is what does under torch, also after a later fork."""

import itertools
import random

import numpy as np
import pytest
import torch
from support import FORK, Calls, assert_same, first

import stoker
from stoker.transport import codec

LOADERS = torch.utils.data.DataLoader, stoker.DataLoader


def values_of(part):
    if isinstance(part, torch.UntypedStorage):
        part = torch.empty(0, dtype=torch.uint8).set_(part)
    if isinstance(part, torch.Tensor):
        return (part.conj() if part.is_conj() else part).detach().numpy()
    return part


def aliases(parts):
    pairs = itertools.combinations(enumerate(map(values_of, parts)), 2)
    return {(i, j) for (i, one), (j, other) in pairs if np.shares_memory(one, other)}


def mix(tensor, chooser):
    """Some arrays, views, tensors and storages over a square tensor's bytes."""
    side, raw = len(tensor), tensor.numpy()
    top, left = chooser.randrange(4), chooser.randrange(4)
    makers = [
        lambda: raw,
        lambda: raw[:],
        lambda: raw.T,
        lambda: raw[top:],
        lambda: torch.from_numpy(raw),
        lambda: torch.from_numpy(raw)[top],
        lambda: tensor[top],
        lambda: tensor[top : top + 2],
        lambda: tensor[:, left],
        lambda: tensor[:0],
        lambda: tensor[top, left],
        lambda: tensor[top : top + 3, left : left + 3],
        lambda: tensor[2:6, 2:6],
        lambda: tensor[2:6, 2:6].t(),
        lambda: tensor[top, 1:].view(torch.uint8)[1:],
        lambda: tensor[top].detach().requires_grad_(),
    ]
    if chooser.random() < 0.4:
        makers += [lambda: tensor, tensor.t, tensor.untyped_storage, lambda: tensor[side // 4 :]]
    return [chooser.choice(makers)() for _ in range(chooser.randrange(2, 7))]


def mixed_batch(samples):
    (index,) = samples
    side = (8, 100, 600)[index % 3]
    rows = list(torch.arange(float(side * side)).view(side, side))
    # Only a collate's result lies in a shared buffer from the start.
    tensor = torch.utils.data.default_collate(rows) if index % 2 else torch.stack(rows)
    return mix(tensor, random.Random(index))


def test_any_mix_has_torchs_aliases():
    # torch moves a storage as it sends it, which leaves the arrays over it dangling. So the
    # oracle gets the same objects over memory that NumPy owns.
    def safe_batch(samples):
        (index,) = samples
        side = (8, 100, 600)[index % 3]
        raw = np.arange(side * side, dtype=np.float32).reshape(side, side)
        kept.append(raw)
        return mix(torch.from_numpy(raw), random.Random(index))

    kept, options = [], {"num_workers": 1, "multiprocessing_context": FORK}
    theirs = LOADERS[0](range(240), collate_fn=safe_batch, **options)
    ours = LOADERS[1](range(240), collate_fn=mixed_batch, **options)
    for index, (got, expected) in enumerate(zip(ours, theirs, strict=True)):
        assert aliases(got) == aliases(expected), index
        for one, other in zip(got, expected, strict=True):
            assert type(one) is type(other)
            assert getattr(one, "requires_grad", None) == getattr(other, "requires_grad", None)
            assert np.array_equal(values_of(one), values_of(other)), index


def test_a_conjugate_is_still_a_view():
    def read(_):
        tensor = torch.rand(5, dtype=torch.complex64)
        return tensor, tensor.conj()

    ((tensor, conjugate),) = stoker.DataLoader(Calls(read, 1), num_workers=1, collate_fn=first)
    tensor.fill_(1j)
    assert conjugate.tolist() == [-1j] * 5


@pytest.mark.parametrize("seed", range(20))
def test_overlapping_crops_travel_without_the_rest_of_their_image(seed):
    chooser = random.Random(seed)
    image = torch.arange(300_000.0).view(200, 500, 3).permute(chooser.sample(range(3), 3))
    corners = [[chooser.randrange(9) if size > 3 else 0 for size in image.shape] for _ in range(4)]
    crops = [image[tuple(slice(at, at + 6) for at in corner)] for corner in corners]
    crops += [image.flatten()[:0], *(crop[:] for crop in crops[:1])]
    serialized = codec.serialize(crops)
    got = codec.deserialize(codec.inline(serialized), {})
    assert all(map(torch.equal, got, crops))
    assert aliases(got) == aliases(crops)
    assert codec.size_of(serialized) < 5000


@pytest.mark.parametrize("size", [10, 10_000, 400_000])
def test_a_kept_array_is_private_after_a_fork(size):
    def read(_):
        return np.ones(size, np.float32), torch.ones(size)

    def write(array, written):
        written.wait()
        assert array[0] == 1
        array[1] = 3

    for loader in LOADERS:
        ((array, _tensor),) = loader(Calls(read, 1), num_workers=1, collate_fn=first)
        written = FORK.Event()
        child = FORK.Process(target=write, args=(array, written))
        child.start()
        array[0] = 2
        written.set()
        child.join()
        assert (child.exitcode, array[1]) == (0, 1)


class Aliased:
    def __init__(self):
        raw = np.ones((200, 200), np.float32)
        tensor = torch.from_numpy(raw)
        self.parts = [raw, raw, raw[:], tensor, tensor[0], tensor.t(), torch.from_numpy(raw)]

    def __len__(self):
        return 1

    def __getitem__(self, _index):
        with open("/proc/self/maps") as maps:
            spans = [line.split()[0].split("-") for line in maps if "memfd:stoker" in line]
        address = self.parts[0].ctypes.data
        mapped = any(int(start, 16) <= address < int(end, 16) for start, end in spans)
        return sorted(aliases(self.parts)), mapped


def test_a_spawned_dataset_has_torchs_aliases_and_its_arrays_are_held_once():
    options = {"multiprocessing_context": "forkserver"}
    (expected, _), (got, mapped) = (
        next(iter(loader(Aliased(), num_workers=1, collate_fn=first, **options)))
        for loader in LOADERS
    )
    assert_same(got, expected)
    assert mapped
