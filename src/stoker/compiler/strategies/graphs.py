"""The strategy that batches PyTorch Geometric's `InMemoryDataset` with no copies. Any process.

The library cuts a graph out of the joined tensors when it is first read, keeps it in a list, and
hands out shallow copies. Only the substitute for its collater sees the graphs here.
"""

import sys
from typing import Any

from torch.utils.data import get_worker_info

from stoker.compiler.collate import geometric
from stoker.compiler.collate.originals import Originals, inherits
from stoker.compiler.strategies.collates import SubstituteStrategy, through_subsets
from stoker.fetch.interface import Batch, Task
from stoker.fetch.runner import Declined
from stoker.fetch.spec import FetchSpec, look_through
from stoker.fetch.stacking import Allocator

_MODULE = "torch_geometric.data.in_memory_dataset"
_READERS = "__getitem__", "get", "indices", "len"
_ORIGINALS = Originals(
    {
        _MODULE: " ".join(["separate", *(f"InMemoryDataset.{name}" for name in _READERS)]),
        "torch_geometric.data.separate": "_separate narrow",
        geometric.DATA: "Data.__copy__",
    }
)


def _is_plain(dataset: Any) -> bool:
    """Return whether the library's own code reads the dataset, and no transform."""
    base = sys.modules[_MODULE].InMemoryDataset
    if not issubclass(type(dataset), base) or not _ORIGINALS.hold():
        return False
    if not all(inherits(dataset, base, name) for name in _READERS):
        return False
    state = vars(dataset)
    if state.get("transform", dataset) is not None or hasattr(type(dataset), "transform"):
        return False
    is_joined = type(state.get("_data")) is sys.modules[geometric.DATA].Data
    return is_joined and type(state.get("slices")) is dict and bool(dataset.len() > 1)


def applies(spec: FetchSpec) -> bool:
    if not spec.compiles or not spec.batched or spec.reads_whole or _MODULE not in sys.modules:
        return False
    return geometric.knows(spec.collate_fn) and _is_plain(look_through(spec.dataset)[0])


class GraphsStrategy(SubstituteStrategy):
    """Reads the dataset's list of graphs, and fills it as the library does.

    A worker that starts with no list gathers from the joined tensors instead. Nothing there can
    replace those, so the list would make no difference.
    """

    name = "graphs"

    def __init__(self, spec: FetchSpec) -> None:
        super().__init__(spec)
        has_list = vars(look_through(spec.dataset)[0]).get("_data_list") is not None
        self._gathers = get_worker_info() is not None and not has_list

    def accepts(self, indices: Any) -> bool:
        return type(indices) is list and bool(indices)

    def _graphs(self, indices: list[Any]) -> geometric.Graphs:
        dataset, indices = through_subsets(self._spec.dataset, indices)
        if not _is_plain(dataset):
            raise Declined
        try:
            chosen = dataset.indices()
            rows = [chosen[index] for index in indices]
            if set(map(type, rows)) != {int} or not 0 <= min(rows) <= max(rows) < dataset.len():
                raise Declined
            first = dataset.get(rows[0])
            if self._gathers:
                return geometric.gathered(dataset._data, dataset.slices, rows, first)
            kept = dataset._data_list
            return geometric.view_of([dataset.get(x) if kept[x] is None else kept[x] for x in rows])
        except LookupError:  # which the library will raise
            raise Declined from None

    def load(self, task: Task, allocator: Allocator | None) -> Batch:
        collater, graphs = self._spec.collate_fn, self._graphs(task.indices)
        batch = geometric.collate(collater, graphs)
        self._takes((self._gathers, geometric.variant(collater, graphs)))
        return Batch(batch)

    def _compare(self, head: Any) -> None:
        samples = [self._spec.dataset[index] for index in head]
        geometric.compare(self._spec.collate_fn, self._graphs(head), samples)
