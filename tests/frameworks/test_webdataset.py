"""WebDataset, from tar files."""

import itertools

import numpy as np
import pytest
import torch
import webdataset
from support import assert_same, seed_all
from training import Counter, assert_loader_is_drop_in

import stoker


@pytest.fixture
def shards(tmp_path):
    paths = [str(tmp_path / f"{shard}.tar") for shard in range(4)]
    for shard, path in enumerate(paths):
        with open(path, "wb") as file, webdataset.TarWriter(file) as tar:
            for i in range(6 * shard, 6 * shard + 6):
                tar.write({"__key__": f"{i:03}", "npy": np.full(3, i, np.float32), "cls": i})
    return paths


def jitter(sample):
    return torch.from_numpy(sample["npy"]) + torch.rand(3), sample["cls"]


def pipeline(shards, **options):
    return webdataset.WebDataset(shards, shardshuffle=False, **options).decode().map(jitter)


@pytest.mark.parametrize("batched_inside", [False, True])
def test_workers_divide_the_shards(shards, batched_inside):
    def build(kind):
        if batched_inside:
            return kind(pipeline(shards).batched(4), None, num_workers=2)
        return kind(pipeline(shards), 4, num_workers=2)

    seen = assert_loader_is_drop_in(build, lambda batch: batch[0])
    assert sorted(torch.cat([batch[1] for batch in seen[:6]]).tolist()) == list(range(24))


def test_patch_reaches_its_own_loader(shards):
    def epoch():
        seed_all(0)
        return list(webdataset.WebLoader(pipeline(shards), batch_size=4, num_workers=2))

    counter = Counter()
    with stoker.patch(device_transform=counter):
        ours = epoch()
    assert counter.batches == 6
    assert_same(ours, epoch())


def test_a_pipeline_without_a_worker_split_warns(shards):
    dataset = webdataset.WebDataset(shards, shardshuffle=False, workersplitter=None)
    with pytest.warns(stoker.StokerWarning, match="same samples"):
        list(stoker.DataLoader(dataset, None, num_workers=2))


@pytest.mark.parametrize("workers", [0, 2, "auto"])
@pytest.mark.parametrize("seed", [None, 3])
def test_resuming_a_shuffle_loses_no_sample(shards, workers, seed):
    def build():
        stream = webdataset.WebDataset(shards, shardshuffle=False).shuffle(12, seed=seed)
        return stoker.DataLoader(stream.to_tuple("cls").map_tuple(int), 4, num_workers=workers)

    saver, loader = build(), build()
    head = list(itertools.islice(saver, 4))
    loader.load_state_dict(saver.state_dict())
    with pytest.warns(stoker.StokerWarning) as seen:
        rest = list(loader)
    assert {x for (batch,) in head + rest for x in batch.tolist()} == set(range(24))
    assert any("afresh" in str(one.message) for one in seen) == (seed is None)
    assert seed is None or len(rest) == 2
