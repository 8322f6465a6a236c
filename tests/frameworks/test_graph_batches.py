"""The substitute for PyTorch Geometric's batching, against the library's own."""

import warnings

import numpy as np
import pytest
import torch
from support import assert_same, seed_all
from torch.utils.data import Subset
from torch_geometric import EdgeIndex
from torch_geometric.data import Data, InMemoryDataset
from torch_geometric.loader import DataLoader

import stoker
from stoker.compiler.collate import geometric
from stoker.compiler.strategies.collates import CollateStrategy

FIELDS = {
    "x": lambda n: torch.rand(n, 3),
    "pos": lambda n: torch.rand(3, n).T,
    "node_kind": lambda n: torch.randint(5, (n,)),
    "num_nodes": lambda n: n,
    "edge_index": lambda n: torch.randint(n, (2, 2 * n - 2)),
    "face": lambda n: torch.randint(n, (3, 2), dtype=torch.int32),
    "root_index": lambda n: torch.tensor(n - 1),
    "index": lambda n: n % 2,
    "edge_attr": lambda n: torch.rand(2 * n - 2, 2, 2).half(),
    "y": lambda n: n / 2 if n % 2 else n,
    "flag": lambda n: torch.tensor(n > 2),
    "name": str,
    "raw": np.arange,
}
KINDS = [
    "x edge_index y",
    "edge_index edge_attr pos face name",
    "edge_index num_nodes root_index index",
    "flag node_kind raw edge_index",
]


def graphs(names, count=12):
    torch.manual_seed(0)
    sizes = [1 + 3 * at % 5 for at in range(count)]
    return [Data.from_dict({name: FIELDS[name](n) for name in names.split()}) for n in sizes]


class Joined(InMemoryDataset):
    def __init__(self, items, **options):
        super().__init__(**options)
        self.data, self.slices = self.collate(items)


SOURCES = {
    "list": list,
    "joined": Joined,
    "chosen": lambda items: Subset(Joined(items)[[5, 3, 3, 11, 0, 7, 8, 1]], range(1, 8)),
}


def contents(batch):
    store = {key: x for key, x in vars(batch._store).items() if key != "_parent"}
    return type(batch).__name__, store


def outcome(make, between=lambda _loader: None):
    """Return the batches or errors of two epochs, and the warnings."""
    seen, loader = [], make()
    seed_all(0)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            batches = iter(loader)
            for _ in range(len(loader)):
                try:
                    seen.append(contents(next(batches)))
                except Exception as error:
                    seen.append(repr(error))
            between(loader)
    return seen, [str(x.message) for x in caught]


def assert_as_stock(*arguments):
    with stoker.patch():
        ours = outcome(*arguments)
    assert_same(ours, outcome(*arguments))


@pytest.fixture
def substituted(monkeypatch):
    """Lists the batches that the substitute makes in this process. None is loaded to time it."""
    made, collate = [], geometric.collate
    monkeypatch.setattr(geometric, "collate", lambda *x: made.append(collate(*x)) or made[-1])
    monkeypatch.setattr(CollateStrategy, "is_timed", False)
    return made


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("names", KINDS)
def test_usual_graphs_are_substituted(source, names, substituted):
    options = {"follow_batch": ["edge_index", "y", "name"], "exclude_keys": ["face"]}
    for more in {}, options:
        substituted.clear()
        assert_as_stock(lambda: DataLoader(SOURCES[source](graphs(names)), 3, True, **more))  # noqa: B023
        assert len(substituted) >= 6
    assert substituted[-1][0].num_nodes == substituted[-1].ptr[1]


@pytest.mark.parametrize("source", ["list", "chosen"])
@pytest.mark.parametrize("names", KINDS)
def test_in_a_worker(source, names):
    assert_as_stock(lambda: DataLoader(SOURCES[source](graphs(names)), 3, True, num_workers=1))


def test_a_worker_cuts_no_graphs_out_of_the_joined_tensors(monkeypatch):
    def collate(collater, view):
        batch = original(collater, view)
        kept = torch.utils.data.get_worker_info().dataset._data_list
        counts[0] = sum(x is not None for x in kept)
        return batch

    counts, original = torch.zeros(1).share_memory_(), geometric.collate
    monkeypatch.setattr(geometric, "collate", collate)
    with stoker.patch():
        list(DataLoader(Joined(graphs(KINDS[0], 120)), 10, num_workers=1))
    assert 0 < counts[0] < 60


ODD = {
    "x": [torch.rand(2, 4), torch.rand(2, 3).double(), torch.rand(0), None, np.ones((2, 3)), 1],
    "edge_index": [
        torch.ones(2, 3),
        torch.ones(2, 3, dtype=torch.bool),
        torch.eye(2).to_sparse(),
        EdgeIndex([[0], [0]]),
    ],
    "y": ["a", True, torch.tensor(1), [1], 2**70, torch.rand(1, requires_grad=True)],
    "num_nodes": [9, 0, -1, torch.tensor(9), 9.0],
    "batch": [torch.zeros(2, dtype=torch.int64)],
    "sub_batch": [torch.ones(2, dtype=torch.int64)],
    "ptr": [torch.zeros(2)],
    "picture": [torch.rand(1, 3, 2, 2).contiguous(memory_format=torch.channels_last)],
    "parts": [[torch.rand(2)], {"a": torch.rand(2)}],
}


@pytest.mark.parametrize("name", ODD)
@pytest.mark.parametrize("places", [[3], [2, 3]])
def test_odd_fields_in_a_later_batch(name, places):
    def make():
        items = graphs(KINDS[0], 4)
        for at in places:
            items[at][name] = value
        return DataLoader(items, 2)

    for value in ODD[name]:  # noqa: B007
        outcome(make)  # since torch gives some warnings only once
        assert_as_stock(make)


class Pair(Data):
    def __inc__(self, key, value, *arguments, **keywords):
        return 100


class Doubled(Joined):
    def get(self, index):
        return super().get(index).apply(lambda x: x * 2, "x")


@pytest.mark.parametrize(
    "make",
    [
        lambda: [Pair(**x.to_dict()) for x in graphs(KINDS[0])],
        lambda: graphs("edge_index"),
        lambda: Doubled(graphs(KINDS[0])),
        lambda: Joined(graphs(KINDS[0]), transform=lambda x: x.apply(torch.rand_like, "x")),
        lambda: Joined(graphs(KINDS[0], 1)),
    ],
)
def test_subclasses_transforms_and_guessed_sizes(make):
    assert_as_stock(lambda: DataLoader(make(), 4))


def set_joined(loader):
    loader.dataset._data.y = loader.dataset._data.y + 1  # which the kept graphs do not see


@pytest.mark.parametrize(
    ("source", "change"),
    [
        ("list", lambda loader: loader.dataset[1].x.add_(1)),
        ("list", lambda loader: setattr(loader.dataset[1], "y", 7)),
        ("list", lambda loader: setattr(loader.collate_fn, "exclude_keys", ["x"])),
        ("joined", lambda loader: loader.dataset[1].x.add_(1)),
        ("joined", set_joined),
        ("joined", lambda loader: setattr(loader.dataset.data, "y", torch.ones(12))),
        ("joined", lambda loader: setattr(loader.dataset, "transform", lambda x: x.subgraph(x.y))),
    ],
)
def test_changes_are_seen_as_the_library_sees_them(source, change):
    assert_as_stock(lambda: DataLoader(SOURCES[source](graphs(KINDS[0])), 4), change)


@pytest.mark.parametrize("source", ["list", "joined"])
@pytest.mark.parametrize(
    ("name", "value"), [("__inc__", lambda *_: 5), ("num_nodes", property(lambda _: 9))]
)
def test_a_patch_in_mid_epoch(source, name, value):
    def run():
        batches = iter(DataLoader(SOURCES[source](graphs(KINDS[0])), 4))
        next(batches)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Data, name, value)
            return contents(next(batches))

    with stoker.patch():
        ours = run()
    assert_same(ours, run())


@pytest.mark.parametrize("source", ["list", "joined"])
def test_a_substitute_that_differs_is_reported_and_dropped(source, monkeypatch):
    def make():
        return DataLoader(SOURCES[source](graphs(KINDS[0])), 4)

    monkeypatch.setattr(geometric, "_owners", lambda sizes: torch.zeros(sizes.sum()).long())
    with stoker.patch(), pytest.warns(stoker.StokerWarning, match="differs from the library's"):
        ours = list(map(contents, make()))
    assert_same(ours, list(map(contents, make())))
