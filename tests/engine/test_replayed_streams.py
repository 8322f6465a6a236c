"""A stream that is read again on resuming is checked against what was delivered."""

import dataclasses
import gc
import itertools
import random
import types
import warnings
import weakref
from collections import UserDict, namedtuple
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import IterableDataset, get_worker_info

import stoker
from stoker.fetch import cursors, witness

WAYS = {
    "inline": {},
    "auto": {"num_workers": "auto"},
    "workers": {"num_workers": 2},
    "persistent": {"num_workers": 2, "persistent_workers": True},
    "unordered": {"num_workers": 2, "in_order": False},
}
ORDER = list(range(24))


class Listed(IterableDataset):
    """Gives each worker its share of `order`, which stands for a shuffle that has no seed."""

    def __init__(self, order, make=int):
        self.order, self.make = order, make

    def __iter__(self):
        info = get_worker_info()
        return map(self.make, self.order[info.id :: info.num_workers] if info else self.order)


def resumed(saver, loader, count):
    """Return the batches before and after a resume, and the text of the warnings."""
    head = list(itertools.islice(saver, count))
    loader.load_state_dict(saver.state_dict())
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        rest = list(loader)
    return head, rest, " ".join(str(one.message) for one in seen)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    "order",
    [
        pytest.param(ORDER[::-1], id="reversed"),
        pytest.param([0, 23, *range(2, 23), 1], id="one early sample of one worker"),
        pytest.param([20, 21], id="shorter than the replay"),
    ],
)
def test_another_order_starts_the_epoch_afresh_and_loses_nothing(way, order):
    saver, loader = (stoker.DataLoader(Listed(x), 2, **WAYS[way]) for x in (ORDER, order))
    with saver, loader:
        head, rest, said = resumed(saver, loader, 7)
        assert {*torch.cat(head + rest).tolist()} >= {*order}
        assert "gave other batches" in said
        assert sorted(torch.cat(rest).tolist()[-len(order) :]) == sorted(order)
        assert sorted(torch.cat(list(loader)).tolist()) == sorted(order)


@pytest.mark.parametrize("way", WAYS)
def test_the_same_order_goes_on_and_leaves_no_cycle(way):
    saver, loader = (stoker.DataLoader(Listed(ORDER), 2, **WAYS[way]) for _ in range(2))
    with saver:
        head, rest, said = resumed(saver, loader, 11)
    assert sorted(torch.cat(head + rest).tolist()) == ORDER
    assert "afresh" not in said and "compared" not in said
    gc.disable()
    try:
        reference, loader = weakref.ref(loader), None
        assert reference() is None
    finally:
        gc.enable()


class Rotating(IterableDataset):
    """Gives worker 0 the short shard in every other pass, which each worker counts for itself."""

    passes = 0

    def __iter__(self):
        self.passes += 1
        yield from (ORDER[3:], ORDER[:3])[(get_worker_info().id + self.passes) % 2]


def test_a_worker_whose_stream_had_ended_still_counts_the_pass():
    saver, loader = (stoker.DataLoader(Rotating(), 2, **WAYS["persistent"]) for _ in range(2))
    with saver, loader:
        head, rest, _ = resumed(saver, loader, 7)
        assert sorted(torch.cat(head + rest).tolist()) == ORDER
        assert sorted(torch.cat(list(loader)).tolist()) == ORDER


@pytest.mark.parametrize("size", [3, 4], ids=["a short last batch", "a full one"])
def test_a_stream_that_had_ended_is_checked_too(size):
    class Split(Listed):
        def __iter__(self):
            return iter((self.order[size:], self.order[:size])[get_worker_info().id])

    swapped = [23, *range(1, 23), 0]
    saver, loader = (stoker.DataLoader(Split(x), 2, num_workers=2) for x in (ORDER, swapped))
    with saver, loader:
        head, rest, said = resumed(saver, loader, 7)
    assert {*torch.cat(head + rest).tolist()} == {*ORDER} and "afresh" in said


def test_a_restarted_epoch_keeps_its_number():
    saver, loader = (stoker.DataLoader(Listed(x), 12) for x in (ORDER, ORDER[::-1]))
    for _ in saver.epochs(2):
        next(iter(saver))
        state = saver.state_dict()
    loader.load_state_dict(state)
    with pytest.warns(stoker.StokerWarning) as seen:
        assert [(epoch, len(list(loader))) for epoch in loader.epochs(3)] == [(1, 2), (2, 2)]
    assert "afresh" in str(seen[-1].message)


def test_batches_that_cannot_be_compared_are_warned_of():
    saver, loader = (stoker.DataLoader(Listed(ORDER, range), None, collate_fn=iter) for _ in "ab")
    _, rest, said = resumed(saver, loader, 3)
    assert len(rest) == 21 and "cannot be compared" in said


@dataclasses.dataclass
class Fields:
    values: list


Pair = namedtuple("Pair", "left right")
KINDS = {
    "number": int,
    "text": lambda i: {"a": [str(i)] * 2, "b": bytes(i)},
    "tensor": lambda i: torch.tensor([0.0, i], requires_grad=True).bfloat16(),
    "strided": lambda i: torch.tensor([[0, 0], [i, 0]]).T[0],
    "big": lambda i: torch.cat([torch.zeros(40_000), torch.tensor([i])]),
    "array": lambda i: np.array([[0, 0], [i, 0]]).T,
    "objects": lambda i: np.array([str(i), None], object),
    "scalar": np.float32,
    "date": lambda i: np.datetime64(i, "D"),
    "path": lambda i: Path(str(i)),
    "named tuple": lambda i: Pair(0, torch.tensor(i)),
    "dataclass": lambda i: Fields([i]),
    "mapping": lambda i: UserDict(x=[i]),
    "namespace": lambda i: types.SimpleNamespace(x=torch.tensor(i)),
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_digest_follows_a_batchs_contents(kind):
    first, again, other = (witness.extend(None, KINDS[kind](i)) for i in (1, 1, 2))
    assert first == again != other and witness.is_whole(first)


def test_digests_keep_their_values():
    """Saved states hold them."""
    digest = None
    for make in KINDS.values():
        digest = witness.extend(digest, make(1))
    assert digest == "dd153163069b52bc"


@pytest.mark.parametrize(
    "make",
    [
        lambda x: Image.new("L", (2, 2), x),
        lambda x: torch.eye(2).mul(x).to_sparse(),
        lambda x: types.SimpleNamespace(inner=types.SimpleNamespace(x=x)),
    ],
    ids=["image", "sparse", "nested object"],
)
def test_a_digest_covers_images_sparse_tensors_and_small_objects(make):
    first, again, other = (witness.extend(None, make(x)) for x in (1, 1, 2))
    assert first == again != other and witness.is_whole(first)


def test_a_digest_changes_no_batch_and_survives_any():
    tensor, cycle = torch.zeros(2), []
    witness.extend(None, tensor)
    assert len(tensor.resize_(1000)) == 1000
    cycle.append(cycle)
    for batch in cycle, tensor.to("meta"), types.SimpleNamespace(x=0, y=len):
        assert not witness.is_whole(witness.extend(witness.extend(None, batch), 0))


class Urn(IterableDataset):
    """Its state is exact, and says nothing of the order in which the rest is drawn."""

    def __init__(self, has_seed):
        self.left, self.has_seed = list(ORDER), has_seed

    def __iter__(self):
        while self.left:
            rng = random if self.has_seed else random.SystemRandom()
            yield self.left.pop(rng.randrange(len(self.left)))

    def state_dict(self):
        return {"left": self.left}

    def load_state_dict(self, state):
        self.left = state["left"]


@pytest.mark.parametrize("has_seed", [True, False])
def test_the_batches_after_a_slow_state_are_checked_too(monkeypatch, has_seed):
    monkeypatch.setattr(cursors, "_FREE_SECONDS", -1)
    monkeypatch.setattr(cursors, "clock", itertools.count().__next__)
    saver, loader = (stoker.DataLoader(Urn(has_seed), 4) for _ in range(2))
    head, rest, said = resumed(saver, loader, 5)
    assert {*torch.cat(head + rest).tolist()} == {*ORDER}
    assert (len(rest), "3 batches come again" in said) == ((1, False) if has_seed else (4, True))
