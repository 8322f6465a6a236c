"""WebDataset, from tar files."""

import copy
import itertools
import json
import random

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


def test_explain_times_the_stages(shards):
    lines = stoker.DataLoader(pipeline(shards), 4).explain(profile=True).lines
    assert "Decoder" in {line.step for line in lines}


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


def usual(shards, **options):
    return webdataset.WebDataset(shards, shardshuffle=4, **options).shuffle(12)


def split_after_shuffling(shards):
    return webdataset.DataPipeline(
        webdataset.SimpleShardList(shards, seed=True),
        webdataset.detshuffle(4, seed=random.getrandbits(30)),
        webdataset.split_by_worker,
        webdataset.tarfile_to_samples(),
        webdataset.shuffle(12),
    )


def resampled(shards):
    return webdataset.WebDataset(shards, resampled=True, shardshuffle=False).shuffle(12)


class Holding(torch.utils.data.IterableDataset):
    def __init__(self, stream):
        self.stream = stream

    def __iter__(self):
        yield from self.stream


SHUFFLED = {
    "usual": usual,
    "seeded": lambda shards: usual(shards, seed=3, detshuffle=True).shuffle(5, seed=3),
    "split after shuffling": split_after_shuffling,
    "resampled": lambda shards: resampled(shards).with_epoch(12),
    "mixed": lambda shards: webdataset.RoundRobin([usual(shards[:2]), usual(shards[2:])], True),
    "in a user's class": lambda shards: Holding(usual(shards)),
}


def keys(samples):
    return [sample["__key__"] for sample in samples]


def resumed(loader, state):
    loader.load_state_dict(json.loads(json.dumps(state)))
    with pytest.warns(stoker.StokerWarning, match="read again"):
        return iter(loader)


@pytest.mark.parametrize("workers", [0, 2, "auto"])
@pytest.mark.parametrize("kind", SHUFFLED)
def test_a_shuffle_goes_on_with_each_remaining_sample_once(shards, workers, kind):
    """The run is stopped twice in its second epoch, first before worker 1 has given a batch."""

    def build():
        options = {"num_workers": workers, "persistent_workers": workers == 2}
        return stoker.DataLoader(SHUFFLED[kind](shards), 3, collate_fn=keys, **options)

    with build() as saver, build() as second, build() as third:
        list(saver)
        batches = iter(saver)
        seen = next(batches)
        again, rest = resumed(second, saver.state_dict()), list(batches)
        seen += next(again) + next(again)
        last = list(resumed(third, second.state_dict()))
        assert last == list(again)
    assert workers == 2 or last == rest[2:]
    assert kind == "resampled" or sorted(sum(last, seen)) == [f"{i:03}" for i in range(24)]


@pytest.mark.parametrize("make", [usual, lambda shards: resampled(shards).with_epoch(24)])
def test_a_shuffle_with_no_seed_stays_unpredictable_and_unchanged(shards, make):
    def settings():
        names = "kw", "seed", "deterministic"
        return repr([getattr(stage, name, None) for stage in stream.pipeline for name in names])

    stream, orders = make(shards), set()
    before = settings()
    for _ in range(3):
        seed_all(0)
        batches = iter(stoker.DataLoader(stream, 12, collate_fn=keys))
        orders.add((*next(batches), *next(batches)))
        assert settings() == before
    assert len(orders) == 3


def in_a_worker(stream):
    return torch.utils.data.DataLoader(stream, None, num_workers=1, multiprocessing_context="fork")


@pytest.mark.parametrize("elsewhere", [in_a_worker, copy.deepcopy])
@pytest.mark.parametrize("make", [usual, webdataset.ResampledShards])
def test_passes_over_copies_of_a_pipeline_differ(shards, make, elsewhere):
    class Repeating(Holding):
        def __iter__(self):
            for _ in range(2):
                samples = itertools.islice(elsewhere(self.stream), 24)
                yield [sample.get("__key__") or sample["url"] for sample in samples]

    first, second = stoker.DataLoader(Repeating(make(shards)), None)
    assert first != second


def test_a_seed_that_is_set_in_mid_epoch_is_kept(shards):
    stream = webdataset.ResampledShards(shards, nshards=4)
    for seed, _ in enumerate(stoker.DataLoader(Holding(stream), None), 1):
        assert (stream.seed, stream.deterministic) == (seed - 1, False)
        stream.seed = seed


def test_a_shuffle_that_is_out_of_reach_starts_afresh(shards):
    class Building(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(usual(shards))

    saver, loader = (stoker.DataLoader(Building(), 12, collate_fn=keys) for _ in range(2))
    next(iter(saver))
    batches = resumed(loader, saver.state_dict())
    with pytest.warns(stoker.StokerWarning, match="afresh"):
        assert len({key for batch in batches for key in batch}) == 24
