"""PyTorch Geometric, whose loader is a subclass of torch's."""

import pytest
import torch
import torch_geometric
from support import Calls, assert_same, seed_all
from torch_geometric.data import Data
from training import Counter, assert_trains_as_stock, train

import stoker

Theirs = torch_geometric.loader.DataLoader


class GraphLoader(Theirs, stoker.DataLoader):
    pass


def graph(index):
    nodes = 3 + index % 4
    return Data(torch.rand(nodes, 2), torch.randint(nodes, (2, 5)), y=index, name=f"g{index}")


def assert_same_graphs(got, expected):
    assert type(got) is type(expected)
    assert_same(got.to_dict(), expected.to_dict())
    assert_same(got[1].to_dict(), expected[1].to_dict())


@pytest.mark.parametrize("context", ["fork", "forkserver"])
def test_a_class_of_both(context):
    counter = Counter()
    options = {"shuffle": True, "num_workers": 2}
    seen = assert_trains_as_stock(
        lambda: GraphLoader(
            Calls(graph, 16),
            4,
            follow_batch=["x"],
            device_transform=counter,
            multiprocessing_context=context,
            **options,
        ),
        lambda: Theirs(Calls(graph, 16), 4, follow_batch=["x"], **options),
        lambda batch: batch.x,
        assert_same_graphs,
    )
    assert counter.batches == len(seen)


def test_auto_and_device():
    def epoch(**options):
        seed_all(0)
        return train(GraphLoader(Calls(graph, 16), 4, **options), lambda batch: batch.x)[0]

    expected = epoch(schedule="dynamic")
    for got, wanted in zip(epoch(num_workers="auto", device="cpu"), expected, strict=True):
        assert_same_graphs(got, wanted)
