"""Every private name of torch and multiprocessing that stoker uses. Runs in every process."""

import multiprocessing.process
from collections.abc import Callable, Iterable
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch._utils import KeyErrorMessage
from torch.utils.data import DataLoader, IterDataPipe, MapDataPipe, dataloader
from torch.utils.data._utils import collate, pin_memory, worker

BaseIterator = dataloader._BaseDataLoaderIter
collate_registry: dict[Any, Callable[..., Any]] = collate.default_collate_fn_map
collate_tensors: Callable[..., torch.Tensor] = collate.collate_tensor_fn
pin: Callable[[Any], Any] = pin_memory.pin_memory
profiling: Callable[[], bool] = torch._C._autograd._profiler_enabled
unquoted_key: Callable[[str], str] = KeyErrorMessage
process_reducers: dict[type, Callable[[Any], Any]] = ForkingPickler._extra_reducers  # type: ignore[attr-defined]


def index_sampler(loader: DataLoader[Any]) -> Iterable[Any]:
    return loader._index_sampler  # type: ignore[no-any-return]


def is_batched(loader: DataLoader[Any]) -> bool:
    return bool(loader._auto_collation)


def is_stream(loader: DataLoader[Any]) -> bool:
    return loader._dataset_kind == dataloader._DatasetKind.Iterable


def is_datapipe(dataset: object) -> bool:
    return isinstance(dataset, (IterDataPipe, MapDataPipe))


def reported_length(loader: DataLoader[Any]) -> int | None:
    """What an iterable dataset gave as its length, if `len(loader)` has asked."""
    return loader._IterableDataset_len_called


def numpy_seed(base_seed: int, worker_id: int) -> list[int]:
    return worker._generate_state(base_seed, worker_id)  # type: ignore[no-any-return]


def set_worker_info(worker_id: int, count: int, seed: int, dataset: Any) -> None:
    worker._worker_info = worker.WorkerInfo(
        id=worker_id, num_workers=count, seed=seed, dataset=dataset
    )


def untyped(storage: torch.TypedStorage) -> torch.UntypedStorage:
    return storage._untyped_storage


def typed(storage: torch.UntypedStorage, dtype: torch.dtype) -> torch.TypedStorage:
    return torch.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


def allow_children() -> None:
    """Let a bare fork start processes, even if it came from a daemon that has some of its own."""
    multiprocessing.current_process()._config.pop("daemon", None)  # type: ignore[attr-defined]
    multiprocessing.process._children = set()  # type: ignore[attr-defined]
