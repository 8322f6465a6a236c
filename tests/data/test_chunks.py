import itertools
import json

import h5py
import numpy as np
import pytest
import torch
from support import FORK, Calls, Shards
from torch.utils.data import DistributedSampler, Subset

import stoker
from stoker import ChunkSampler


def order(sampler, epoch=0):
    sampler.set_epoch(epoch)
    return list(sampler)


def most_open(chunks):
    """The most chunks that have been begun and not finished at one time."""
    last, begun, most = {chunk: at for at, chunk in enumerate(chunks)}, set(), 0
    for at, chunk in enumerate(chunks):
        begun.add(chunk)
        most = max(most, len(begun))
        if last[chunk] == at:
            begun.remove(chunk)
    return most


@pytest.mark.parametrize("size", [0, 1, 7, 64, 1001])
@pytest.mark.parametrize(("chunk_size", "window"), [(1, 1), (8, 1), (16, 4), (5000, 3)])
def test_each_sample_comes_once_with_few_chunks_in_use(size, chunk_size, window):
    sampler = ChunkSampler(range(size), chunk_size, window)
    indices = list(sampler)
    assert sorted(indices) == list(range(len(sampler))) == list(range(size))
    assert {type(index) for index in indices} <= {int}
    assert most_open([index // chunk_size for index in indices]) <= window


def test_the_order_is_a_stored_format():
    assert order(ChunkSampler(range(14), 3, 2, seed=5), epoch=2) == [
        0,
        2,
        13,
        1,
        12,
        5,
        4,
        6,
        3,
        8,
        7,
        11,
        10,
        9,
    ]


def test_the_order_follows_the_seed_and_the_epoch_alone():
    sampler = ChunkSampler(range(200), 10)
    assert order(sampler, 1) == order(ChunkSampler(range(200), 10), 1) != order(sampler, 2)
    assert order(sampler, 1) != order(ChunkSampler(range(200), 10, seed=1), 0)
    with pytest.warns(UserWarning, match="set_epoch"):
        list(sampler)


def test_it_mixes():
    sampler = ChunkSampler(range(4096), 64, window=8)
    epochs = np.array([order(sampler, epoch) for epoch in range(40)])
    assert np.mean([len(set(batch // 64)) for batch in epochs.reshape(-1, 64)]) > 7.9
    assert np.mean(np.diff(epochs) == 1) < 0.01
    mean_place = epochs.argsort().mean(axis=0) / 4096
    assert 0.3 < mean_place.min() < mean_place.max() < 0.7


@pytest.mark.parametrize("size", [2, 96, 1001])
@pytest.mark.parametrize("remainder", ["keep", "pad", "drop"])
def test_ranks_get_even_shares_of_their_own_chunks(size, remainder):
    samplers = [
        ChunkSampler(range(size), 16, num_replicas=6, rank=rank, remainder=remainder)
        for rank in range(6)
    ]
    shares = [order(sampler, 3) for sampler in samplers]
    lengths, everything = list(map(len, shares)), list(itertools.chain(*shares))
    assert lengths == list(map(len, samplers))
    assert max(lengths) - min(lengths) <= (remainder == "keep")
    total = {"keep": size, "pad": size + -size % 6, "drop": size - size % 6}[remainder]
    assert len(everything) == samplers[0].total_size == total
    assert len(set(everything)) == min(size, total)
    assert sum(len({index // 16 for index in share}) for share in shares) <= size // 16 + 7


def test_the_rank_is_looked_up_on_use(monkeypatch):
    sampler = ChunkSampler(range(101), 10)
    assert isinstance(sampler, DistributedSampler)
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.warns(UserWarning, match='remainder="pad"'):
        indices = list(sampler)
    assert indices == list(ChunkSampler(range(101), 10, num_replicas=2, rank=1, remainder="keep"))
    assert len(ChunkSampler(range(101), 10, num_replicas=1)) == 101


def test_chunks_may_differ_in_length():
    lengths = [5, 0, 40, 1, 17, 30]
    chunk_of = np.repeat(range(6), lengths)
    indices = list(ChunkSampler(chunk_of, np.array(lengths), window=2))
    assert sorted(indices) == list(range(93))
    assert most_open(chunk_of[indices].tolist()) == 2


def test_a_subset_is_chunked_by_where_its_samples_are_stored():
    outer = Subset(Subset(range(500), torch.randperm(500)[:400].tolist()), range(-300, 0))
    indices = list(ChunkSampler(outer, 50, window=2))
    assert sorted(indices) == list(range(300))
    assert most_open([outer[index] // 50 for index in indices]) == 2


@pytest.mark.parametrize("drawn", [0, 1, 40, 57, 103])
def test_it_resumes(drawn):
    sampler = ChunkSampler(range(103), 10, seed=4)
    whole = order(sampler, 3)
    sampler.set_epoch(3)
    head = list(itertools.islice(sampler, drawn))
    state = json.loads(json.dumps(sampler.state_dict()))
    assert {type(value) for value in state.values()} == {int}

    resumed = ChunkSampler(range(103), 10)
    resumed.load_state_dict(state)
    assert (resumed.epoch, resumed.state_dict()) == (3, state)
    assert head + order(resumed, 3) == whole
    assert order(resumed, 3) == whole
    resumed.load_state_dict(state)
    assert order(resumed, 4) == order(sampler, 4)


@pytest.mark.parametrize("loader_class", [stoker.DataLoader, torch.utils.data.DataLoader])
@pytest.mark.parametrize("batch_size", [None, 1])
def test_a_loader_continues_from_a_loaded_state(loader_class, batch_size):
    sampler = ChunkSampler(range(30), 4)
    whole = order(sampler)
    sampler.load_state_dict(sampler.state_dict() | {"drawn": 11})
    options = {"sampler": sampler, "num_workers": 2, "multiprocessing_context": FORK}
    assert list(map(int, loader_class(range(30), batch_size, **options))) == whole[11:]


def test_another_samplers_state_is_refused():
    sampler = ChunkSampler(range(100), 10)
    for state in {}, None, sampler.state_dict() | {"version": 2}, {"version": 1}:
        with pytest.raises(ValueError, match="not a ChunkSampler state"):
            sampler.load_state_dict(state)
    for damage in {"drawn": -1}, {"window": "4"}, {"window": 2, "epoch": None}:
        with pytest.raises(ValueError, match="must be an integer"):
            sampler.load_state_dict(sampler.state_dict() | damage)


def test_a_state_that_does_not_fit_starts_its_epoch_afresh():
    sampler, fresh = ChunkSampler(range(100), 10), ChunkSampler(range(100), 10)
    fresh.set_epoch(3)
    state = ChunkSampler(range(100), 10, 2).state_dict() | {"epoch": 3, "drawn": 17}
    with pytest.warns(UserWarning, match=r"does not fit.*window=2.*window=4.*afresh"):
        sampler.load_state_dict(state)
    assert list(sampler) == list(fresh)


@pytest.mark.parametrize("workers", [0, 2, "auto"])
def test_a_loader_whose_sampler_does_not_fit_starts_afresh(workers):
    def build(window):
        sampler = ChunkSampler(range(100), 10, window)
        return stoker.DataLoader(range(100), 5, sampler=sampler, num_workers=workers)

    saved, resumed = build(2), build(4)
    batches = iter(saved)
    for _ in range(7):
        next(batches)
    resumed.load_state_dict(saved.state_dict())
    with pytest.warns(UserWarning, match="does not fit.*afresh"):
        got = [batch.tolist() for batch in resumed]
    assert got == [batch.tolist() for batch in build(4)]


def test_a_compressed_hdf5_file_is_read_once(tmp_path):
    class Metered:
        def __init__(self, file):
            self.file, self.bytes = file, 0
            self.seek, self.tell, self.read = file.seek, file.tell, file.read

        def readinto(self, buffer):
            self.bytes += len(buffer)
            return self.file.readinto(buffer)

    path, rows = tmp_path / "rows.h5", np.random.default_rng(0).integers(0, 99, (1024, 128))
    with h5py.File(path, "w") as file:
        file.create_dataset("rows", data=rows, chunks=(32, 128), compression="gzip")

    def passes(sampler):
        with path.open("rb") as raw:
            metered = Metered(raw)
            with h5py.File(metered, rdcc_nbytes=5 * 32 * 128 * 8, rdcc_w0=0) as file:
                dataset = Calls(file["rows"].__getitem__, 1024)
                assert sum(map(torch.sum, stoker.DataLoader(dataset, 64, sampler=sampler))) == total
        return metered.bytes / path.stat().st_size

    total = rows.sum()
    assert passes(ChunkSampler(rows, 32)) < 1.2
    assert passes(torch.randperm(1024).tolist()) > 20


@pytest.mark.parametrize(
    ("arguments", "kind", "message"),
    [
        ({"dataset": Shards([1])}, TypeError, "shuffle itself"),
        ({"dataset": 100}, TypeError, "__len__"),
        ({"chunk_size": 0}, ValueError, "chunk_size must be an integer"),
        ({"chunk_size": 2.5}, ValueError, "chunk_size must be an integer"),
        ({"chunk_size": (4, 3, 32, 32)}, ValueError, "add up to 71"),
        ({"window": 0}, ValueError, "window"),
        ({"seed": -1}, ValueError, "seed"),
        ({"num_replicas": 2, "rank": 2}, ValueError, "below num_replicas"),
        ({"remainder": "all"}, ValueError, "remainder"),
    ],
)
def test_bad_input_is_explained(arguments, kind, message):
    with pytest.raises(kind, match=message):
        ChunkSampler(**{"dataset": range(10), "chunk_size": 2} | arguments)
