"""A substitute for PyTorch Geometric's batching, with one call for each field. Any process.

It knows graphs of class `Data` whose fields are dense tensors, numbers, strings and arrays.
"""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from stoker.compiler.batch.columns import same
from stoker.compiler.collate.cells import tensor_of
from stoker.compiler.collate.lists import Array
from stoker.compiler.collate.originals import Originals, is_release
from stoker.fetch.map_style import Finish
from stoker.fetch.runner import Declined, Differs
from stoker.torch_internals import has_modes, is_plain

DATA, STORAGE = "torch_geometric.data.data", "torch_geometric.data.storage"
_LOADER, _BATCH = "torch_geometric.loader.dataloader", "torch_geometric.data.batch"
_NUMBERS, _LISTED = {int, float, bool}, {str, np.ndarray}
_ORIGINALS = Originals(
    {
        _LOADER: "Collater.__call__ Batch",
        _BATCH: "Batch.from_data_list collate",
        "torch_geometric.data.collate": "_collate _batch_and_ptr get_incs repeat_interleave cumsum",
        DATA: "Data.__inc__ Data.__cat_dim__ Data.num_nodes Data.stores Data.stores_as",
        STORAGE: """
            GlobalStorage.num_nodes GlobalStorage.can_infer_num_nodes GlobalStorage.keys
            GlobalStorage.__getitem__
        """,
        "torch": "cat tensor",
    }
)


class Field(NamedTuple):
    """An attribute of a batch's graphs, joined."""

    value: Any
    """A tensor in new memory, or a list with an item for each graph."""
    sizes: Array | None = None
    """Each graph's extent along the joined dimension, or None if each has one item."""


class Graphs(NamedTuple):
    """A batch of graphs with the same attributes."""

    size: int
    store: Any
    """A store that has those attributes, in their order."""
    read: Callable[[str], Field]


def knows(collater: Any) -> bool:
    """Return whether that is exactly the collate function of the library's loader."""
    is_theirs = type(collater) is getattr(sys.modules.get(_LOADER), "Collater", None)
    return is_theirs and is_release("torch_geometric", "2") and _ORIGINALS.hold()


def _is_index(name: str) -> bool:
    """Return whether a field holds the numbers of nodes, along its last dimension."""
    return "index" in name or name == "face"


def view_of(samples: Sequence[Any]) -> Graphs:
    """Return a view of the samples, or decline unless they are graphs with the same attributes."""
    if set(map(type, samples)) != {sys.modules[DATA].Data}:
        raise Declined
    stores = [vars(sample).get("_store") for sample in samples]
    if set(map(type, stores)) != {sys.modules[STORAGE].GlobalStorage}:
        raise Declined
    mappings = [store._mapping for store in stores]
    if len(set(map(tuple, mappings))) > 1:
        raise Declined
    return Graphs(len(samples), stores[0], lambda name: _joined(name, [x[name] for x in mappings]))


def _joined(name: str, values: list[Any]) -> Field:
    kinds = set(map(type, values))
    if kinds <= _LISTED or (name == "num_nodes" and kinds == {int}):
        return Field(values)
    try:
        if kinds <= _NUMBERS:
            return Field(torch.tensor(values))
        if kinds != {torch.Tensor} or len({(x.dtype, x.ndim) for x in values}) > 1:
            raise Declined
        if not values[0].ndim:
            return Field(torch.stack(values))
        axis = -1 if _is_index(name) else 0
        return Field(torch.cat(values, axis), np.array([x.shape[axis] for x in values]))
    except (RuntimeError, ValueError):  # which the library will raise in its own way
        raise Declined from None


def gathered(joined: Any, slices: dict[str, Any], rows: list[int], first: Any) -> Graphs:
    """Return a view of those rows of a dataset's joined graphs. `first` is one of the rows."""
    store, positions = joined._store, torch.tensor(rows)

    def read(name: str) -> Field:
        whole = store._num_nodes if name == "num_nodes" else store[name]
        if type(whole) is list and type(whole[0]) in (int, *_LISTED):
            return _joined(name, [whole[row] for row in rows])
        if type(whole) is not torch.Tensor or not is_plain(whole):
            raise Declined
        starts, stops = slices[name][positions].numpy(), slices[name][positions + 1].numpy()
        sizes = stops - starts
        places = (starts - _bounds(sizes)[:-1]).repeat(sizes) + np.arange(sizes.sum())
        axis = -1 if _is_index(name) else 0
        return Field(whole.index_select(axis, torch.from_numpy(places)), sizes)

    return view_of([first])._replace(size=len(rows), read=read)


def _bounds(sizes: Array) -> Array:
    """Return where each part of those sizes starts, and where the last one ends."""
    bounds = np.zeros(len(sizes) + 1, np.int64)
    sizes.cumsum(out=bounds[1:])
    return bounds


def _owners(sizes: Array) -> torch.Tensor:
    """Return the number of its graph for each item."""
    return tensor_of(np.arange(len(sizes)).repeat(sizes))


def _node_counts(names: list[str], fields: dict[str, Field]) -> Array:
    """Return each graph's number of nodes, or decline where the library would have to guess."""
    if "num_nodes" in names:
        counts = fields["num_nodes"].value if "num_nodes" in fields else None
        if type(counts) is not list or type(counts[0]) is not int or min(counts) < 0:
            raise Declined
        return np.array(counts)
    usual = sys.modules[STORAGE].N_KEYS
    telling = [x for x in names if x in usual] or [x for x in names if "node" in x]
    if not telling or telling[0] not in fields or (sizes := fields[telling[0]].sizes) is None:
        raise Declined
    return sizes


def _check(name: str, value: Any) -> None:
    """Decline a field for which the library has rules of its own."""
    if type(name) is not str or name == "ptr" or "batch" in name:
        raise Declined
    if type(value) is torch.Tensor:
        # With four dimensions, the library's strides depend on whether it runs in a worker.
        if not is_plain(value) or value.requires_grad or value.ndim > 3:
            raise Declined
        if _is_index(name) and value.dtype not in (torch.int64, torch.int32):
            raise Declined


@functools.cache
def _batch_class() -> Any:
    return type(sys.modules[_BATCH].Batch(_base_cls=sys.modules[DATA].Data))


def prepare(collater: Any, graphs: Graphs) -> Finish:
    batch = collate(collater, graphs)
    return lambda: batch


def collate(collater: Any, graphs: Graphs) -> Any:
    """Return what the library's collater makes of those graphs."""
    if not _ORIGINALS.hold() or has_modes():
        raise Declined
    followed, excluded = _names(collater.follow_batch), _names(collater.exclude_keys)
    names = list(graphs.store._mapping)
    fields = {name: graphs.read(name) for name in names if name not in excluded}
    nodes = _node_counts(names, fields)
    first_nodes, ones = _bounds(nodes), np.ones(graphs.size, np.int64)
    batch = type.__call__(_batch_class())  # its metaclass would only look the class up again
    store, slices = batch._store, {}
    increments: dict[str, torch.Tensor | None] = {}
    for name, (value, sizes) in fields.items():
        if name == "num_nodes":
            store._num_nodes, store.num_nodes = value, sum(value)
            continue
        _check(name, value)
        sizes = ones if sizes is None else sizes
        if type(value) is list:
            increments[name] = None
        elif _is_index(name):
            value += torch.from_numpy(first_nodes[:-1].repeat(sizes))
            increments[name] = tensor_of(first_nodes[:-1])
        else:
            increments[name] = torch.zeros(graphs.size, dtype=torch.int64)
        store[name], slices[name] = value, tensor_of(_bounds(sizes))
        if name in followed:
            store[f"{name}_batch"], store[f"{name}_ptr"] = _owners(sizes), slices[name].clone()
    if graphs.store.can_infer_num_nodes:
        store.batch, store.ptr = _owners(nodes), tensor_of(first_nodes)
    batch._num_graphs, batch._slice_dict, batch._inc_dict = graphs.size, slices, increments
    return batch


def _names(setting: Any) -> Any:
    if setting is not None and type(setting) not in (list, tuple, set):
        raise Declined
    return setting or ()


def variant(collater: Any, graphs: Graphs) -> Any:
    """Return the names on which the substitute's steps depend."""
    return [*graphs.store._mapping], [*_names(collater.follow_batch)]


def _contents(batch: Any) -> Any:
    store = {name: x for name, x in vars(batch._store).items() if name != "_parent"}
    return type(batch), list(vars(batch)), store


def compare(collater: Any, graphs: Graphs, samples: Any) -> None:
    """Raise `Differs` unless the substitute makes of graphs what the library does of samples."""
    got = collate(collater, graphs)
    if not same(_contents(got), _contents(collater(samples))):
        raise Differs("its first batch differs from the library's")
