"""Hugging Face `datasets`, from local files."""

import itertools
import json

import datasets
import pytest
import torch
from support import assert_same, seed_all
from training import Stock, assert_loader_is_drop_in, assert_trains_as_stock

import stoker


def add_noise(rows):
    return {"id": rows["id"], "x": [torch.tensor(x) + torch.rand(2) for x in rows["x"]]}


@pytest.fixture
def load(tmp_path):
    files = [tmp_path / f"{shard}.jsonl" for shard in range(4)]
    for shard, file in enumerate(files):
        rows = [{"id": 6 * shard + i, "x": [i / 2, float(shard)]} for i in range(6)]
        file.write_text("\n".join(map(json.dumps, rows)))
    # `load_dataset` would report the use of its JSON builder to the hub.
    paths, cache = list(map(str, files)), str(tmp_path / "cache")
    return lambda kind: kind.from_json(paths, cache_dir=cache)


@pytest.mark.parametrize("context", ["fork", "forkserver"])
def test_map_style(load, context):
    dataset = load(datasets.Dataset).with_transform(add_noise)
    assert_trains_as_stock(
        lambda: stoker.DataLoader(dataset, 4, True, num_workers=2, multiprocessing_context=context),
        lambda: Stock(dataset, 4, True, num_workers=2),
        lambda batch: batch["x"],
    )


def test_map_style_is_the_same_at_any_count(load):
    def epoch(workers):
        seed_all(0)
        return list(stoker.DataLoader(dataset, 4, True, num_workers=workers, schedule="dynamic"))

    dataset = load(datasets.Dataset).with_transform(add_noise)
    assert_same([epoch("auto"), epoch(3)], [epoch(0)] * 2)


def stream(load):
    return load(datasets.IterableDataset).with_format("torch")


def test_streaming_shards_itself(load):
    seen = assert_loader_is_drop_in(
        lambda kind: kind(stream(load), 4, num_workers=2), lambda batch: batch["x"]
    )
    assert sorted(torch.cat([batch["id"] for batch in seen]).tolist()) == sorted([*range(24)] * 2)


def test_set_epoch_reaches_persistent_workers(load):
    def epochs(kind):
        dataset = stream(load).shuffle(seed=1, buffer_size=4)
        loader = kind(dataset, 4, num_workers=2, persistent_workers=True)
        for epoch in range(2):
            dataset.set_epoch(epoch)
            yield [batch["id"].tolist() for batch in loader]

    ours = list(epochs(stoker.DataLoader))
    assert ours == list(epochs(Stock))
    assert ours[0] != ours[1]


def test_streaming_resumes_by_its_own_state(load):
    loader, again = (stoker.DataLoader(stream(load), 4, num_workers=2) for _ in range(2))
    batches = iter(loader)
    for _ in range(3):
        next(batches)
    again.load_state_dict(loader.state_dict())
    assert_same(list(again), list(batches))


@pytest.mark.parametrize("options", [{}, {"num_workers": 2, "persistent_workers": True}])
@pytest.mark.parametrize("taken", [1, None])
def test_the_epochs_after_a_resumed_one_are_whole(options, taken):
    def build():
        rows = datasets.Dataset.from_dict({"n": range(24)}).to_iterable_dataset(num_shards=4)
        return stoker.DataLoader(rows, 2, **options)

    with build() as saver, build() as loader:
        list(itertools.islice(saver, 5))
        loader.load_state_dict(saver.state_dict())
        assert len(list(itertools.islice(loader, taken))) == (taken or 7)
        assert [len(list(loader)) for _ in range(2)] == [12, 12]
