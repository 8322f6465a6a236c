"""Hugging Face `datasets`, from local files."""

import itertools
import json
import sys
import warnings

import datasets
import numpy as np
import pytest
import torch
from datasets.distributed import split_dataset_by_node
from support import assert_parity, assert_same, seed_all
from training import Stock, assert_loader_is_drop_in, assert_trains_as_stock

import stoker
from stoker.compiler.strategies import arrow
from stoker.fetch.getitems import GetitemsPipeline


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


class Delegating(torch.utils.data.IterableDataset):
    def __init__(self, inner):
        self.inner = inner

    def __iter__(self):
        return iter(self.inner)

    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)


def is_kept(row):
    return row["id"] % 5 != 0


STEPS = {
    "plain": (True, lambda x: x),
    "columns": (True, lambda x: x.select_columns("id")),
    "map": (True, lambda x: x.map(dict)),
    "formatted map": (True, lambda x: x.with_format("torch").map(dict)),
    "filter": (True, lambda x: x.filter(is_kept)),
    "formatted filter": (True, lambda x: x.with_format("numpy").filter(is_kept)),
    "rank": (True, lambda x: split_dataset_by_node(x, 1, 3)),
    "shuffle": (False, lambda x: x.shuffle(seed=0, buffer_size=5)),
    "map after a shuffle": (False, lambda x: x.shuffle(seed=0, buffer_size=5).map(dict)),
    "wrapped shuffle": (False, lambda x: Delegating(x.shuffle(seed=0, buffer_size=5))),
    "batched map": (
        False,
        lambda x: x.with_format("arrow").map(lambda t: t, batched=True).with_format("torch"),
    ),
}


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("name", STEPS)
def test_a_stream_resumes_exactly_and_by_its_own_state_only_where_that_is_exact(
    load, name, workers
):
    def build():
        return stoker.DataLoader(steps(load(datasets.IterableDataset)), 2, num_workers=workers)

    (has_exact_state, steps), whole, states = STEPS[name], [], []
    for batch in (saver := build()):
        whole.append(batch["id"].tolist())
        states.append(saver.state_dict())
    for done in range(1, len(whole), 1 + workers):
        (loader := build()).load_state_dict(states[done - 1])
        with warnings.catch_warnings(record=True) as seen:
            warnings.simplefilter("always")
            assert [batch["id"].tolist() for batch in loader] == whole[done:]
        assert any("own state is not used" in str(x.message) for x in seen) != has_exact_state


def numbers(**more):
    rng = np.random.default_rng(0)
    kinds = "int8", "uint8", "int32", "int64", "float32", "float64", "bool"
    columns = {kind: (rng.normal(size=40) * 90).astype(np.int64).astype(kind) for kind in kinds}
    columns |= {f"{kind}s": (rng.random((40, 5)) * 90).astype(kind) for kind in kinds}
    columns["extremes"] = [1e300, float("inf"), 1e-50, -0.0] * 10
    return datasets.Dataset.from_dict(columns | more)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    ("make", "is_gathered"),
    [
        (lambda: numbers().with_format("torch"), True),
        (lambda: numbers().shuffle(1).select(range(3, 36)).with_format("torch"), True),
        (lambda: datasets.concatenate_datasets([numbers()] * 2).with_format("torch"), True),
        (lambda: numbers(text=["a"] * 40).with_format("torch", ["bools", "int8"]), True),
        (lambda: numbers(y=["a", "b"] * 20).class_encode_column("y").with_format("torch"), True),
        (lambda: numbers(text=["a"] * 40).with_format("torch"), False),
        (lambda: numbers().with_format("torch", dtype=torch.float64), False),
        (lambda: numbers(), False),
    ],
)
def test_columns_of_numbers_come_straight_from_the_table(make, is_gathered, workers, monkeypatch):
    dataset, reads, read = make(), [], GetitemsPipeline._read_all
    assert_parity(lambda kind: kind(dataset, 7, True, num_workers=workers))
    monkeypatch.setattr(GetitemsPipeline, "_read_all", lambda *x: reads.append(1) or read(*x))
    batches = list(loader := stoker.DataLoader(dataset, 7))
    assert len(reads) == (0 if is_gathered else len(batches))
    assert loader.explain().compiled == is_gathered


@pytest.mark.parametrize(
    "cells", [[[1, 2]] * 39 + [[1]], [[1, 2]] * 39 + [[1, None]], [1] * 39 + [None]]
)
def test_ragged_and_missing_cells_are_left_to_the_library(cells):
    def last(kind):
        try:
            return repr(list(kind(numbers(odd=cells).with_format("torch"), 8))[-1])
        except (RuntimeError, TypeError) as error:
            return repr(error)

    assert last(stoker.DataLoader) == last(Stock)


@pytest.mark.parametrize("name", ["_format_kwargs", "_indices", "_info", "_getitem"])
def test_a_private_rename_leaves_the_batches_to_the_library(name, monkeypatch):
    def hiding(dataset, asked):
        if asked == name and sys._getframe(1).f_globals is vars(arrow):
            raise AttributeError(asked)
        return object.__getattribute__(dataset, asked)

    dataset = numbers().with_format("torch")
    monkeypatch.setattr(datasets.Dataset, "__getattribute__", hiding)
    assert_same(list(stoker.DataLoader(dataset, 8)), list(Stock(dataset, 8)))


def test_a_gather_that_differs_is_reported_and_dropped(monkeypatch):
    dataset = numbers().with_format("torch")
    monkeypatch.setitem(arrow.DTYPES, "i", torch.int32)
    with pytest.warns(stoker.StokerWarning, match="differs from the library's"):
        assert_same(list(stoker.DataLoader(dataset, 8)), list(Stock(dataset, 8)))


def test_other_columns_are_verified_again(monkeypatch):
    dataset = numbers().with_format("torch", ["bools"])
    monkeypatch.setitem(arrow.DTYPES, "i", torch.int32)
    list(loader := stoker.DataLoader(dataset, 8))
    dataset.set_format("torch")
    with pytest.warns(stoker.StokerWarning, match="differs from the library's"):
        assert_same(list(loader), list(Stock(dataset, 8)))
    assert not loader.explain().compiled
