"""device= on the batch classes of other libraries."""

import pytest
import torch
from support import first
from tensordict import LazyStackedTensorDict, TensorDict, tensorclass
from torch_geometric.data import Batch, Data
from transformers import BatchEncoding

import stoker
from stoker import torch_internals


@tensorclass
class Step:
    x: torch.Tensor
    name: str


def table(device=None):
    inner = {"x": torch.ones(2, 3), "deep": {"y": torch.ones(2)}, "name": "kept"}
    return TensorDict(inner, [2], device=device)


def moved(sample, workers=0):
    (batch,) = stoker.DataLoader([sample], collate_fn=first, num_workers=workers, device="meta")
    return batch


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    "make",
    [
        table,
        lambda: table("cpu").lock_(),
        lambda: table().consolidate(),
        lambda: LazyStackedTensorDict(table(), table()),
        lambda: Step(torch.ones(2), "kept", batch_size=[2]),
    ],
)
def test_a_tensordict_arrives_as_its_own_method_would_move_it(make, workers):
    sample = make()
    batch = moved({"inside": sample}, workers)["inside"]
    assert (type(batch), batch.batch_size) == (type(sample), sample.batch_size)
    assert (batch.device.type, batch.get("x").is_meta) == ("meta", True)
    assert set(batch.keys(True)) == set(sample.keys(True))
    assert sample.get("x").is_cpu


def test_a_graph_batch_arrives_linked_to_its_own_stores():
    graph = Data(torch.ones(3, 2), torch.tensor([[0, 1], [1, 2]]))
    sample = Batch.from_data_list([graph, graph])
    batch = moved(sample)
    assert (batch.x.is_meta, batch.edge_index.is_meta, sample.x.is_cpu) == (True, True, True)
    assert batch.stores[0]._parent() is batch


def test_a_batch_encoding_arrives():
    batch = moved(BatchEncoding({"input_ids": torch.ones(2, 3)}))
    assert (type(batch), batch.input_ids.is_meta) == (BatchEncoding, True)


def test_tensordicts_collate_entries_leave_plain_data_compiled():
    assert torch_internals.has_unpatched_collate()
    samples = [(table(), torch.ones(2))] * 4
    ours, theirs = (
        next(iter(kind(samples, 4))) for kind in (stoker.DataLoader, torch.utils.data.DataLoader)
    )
    assert [*map(type, ours)] == [*map(type, theirs)]
    assert (ours[0] == theirs[0]).all()
