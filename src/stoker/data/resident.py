"""A whole dataset as tensors on a device. Runs in the trainer."""

import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import IterableDataset, default_collate

from stoker.compiler.strategies.gather import Columns
from stoker.data.randomness import Watch
from stoker.devices import check_device, free_bytes
from stoker.fetch.spec import look_through
from stoker.loader import DataLoader
from stoker.sizes import format_size
from stoker.torch_internals import is_dense
from stoker.warn import StokerWarning

_READ_BYTES = 16 << 20
_MAX_ROWS = 256


class Resident(Columns):
    """A dataset on a device. Samples keep their structure, with numbers and arrays as tensors."""

    def __init__(self, structure: Any, tensors: list[torch.Tensor]) -> None:
        super().__init__(*tensors)
        self._form = structure  # stored pickles have this attribute name

    def __getitem__(self, index: Any) -> Any:
        return self.assemble([tensor[index] for tensor in self.tensors])

    def assemble(self, tensors: list[torch.Tensor]) -> Any:
        return _rebuild(self._form, iter(tensors))


def _fields(batch: Any, name: str = "sample") -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(batch, torch.Tensor):
        if not is_dense(batch):
            raise TypeError(
                f"{name} is a sparse, nested or quantized tensor, and resident() holds only dense "
                "ones. Return to_dense() or int_repr() from the dataset instead."
            )
        yield name, batch
    elif isinstance(batch, (Mapping, list, tuple)):
        for key, part in batch.items() if isinstance(batch, Mapping) else enumerate(batch):
            if isinstance(part, (str, bytes)):
                raise TypeError(
                    f"{name} is text, which cannot live on a device. Return its number from the "
                    "dataset instead, or leave it out."
                )
            yield from _fields(part, f"{name}[{key!r}]")
    else:
        raise TypeError(f"{name} is a {type(batch).__name__}, and resident() holds only tensors.")


def _rebuild(structure: Any, leaves: Iterator[Any]) -> Any:
    if isinstance(structure, Mapping):
        return {key: _rebuild(part, leaves) for key, part in structure.items()}
    if isinstance(structure, (list, tuple)):
        parts = [_rebuild(part, leaves) for part in structure]
        return type(structure)(*parts) if hasattr(structure, "_fields") else parts
    return next(leaves)


def _first_sample(dataset: Any) -> Any:
    with Watch().draws(look_through(dataset)[0]) as drawn:
        sample = dataset[0]
    if drawn:
        warnings.warn(
            f"Reading this dataset draws from {', '.join(sorted(drawn))}, and resident() freezes "
            "one draw for each sample. Give it the dataset without its random transform, and "
            "augment with the loader's device_transform=.",
            StokerWarning,
            stacklevel=3,
        )
    return default_collate([sample])


def resident(dataset: Any, device: Any, *, num_workers: int = 0) -> Resident:
    """Read `dataset` once onto `device`. stoker's loader then makes each batch by one gather.

    Every sample must have the same shapes. `num_workers` applies to that one pass.
    """
    target = check_device(device)
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__") or not len(dataset):
        raise ValueError("resident() needs a map-style dataset with a length of 1 or more.")
    size, first = len(dataset), _first_sample(dataset)
    fields = list(_fields(first))
    row_bytes = sum(tensor.nbytes for _, tensor in fields)
    if (free := free_bytes(target)) is not None and size * row_bytes > free:
        raise MemoryError(
            f"The dataset takes {format_size(size * row_bytes)}, and {target} has "
            f"{format_size(free)} free. Store a smaller dtype such as uint8 and convert it in "
            "device_transform=, or stream it with DataLoader(..., device=)."
        )
    columns = [torch.empty((size, *x.shape[1:]), dtype=x.dtype, device=target) for _, x in fields]
    rows = max(1, min(_MAX_ROWS, _READ_BYTES // max(1, row_bytes)))
    with DataLoader(dataset, rows, num_workers=num_workers, generator=torch.Generator()) as loader:
        for start, batch in zip(range(0, size, rows), loader, strict=True):
            for column, (name, tensor) in zip(columns, _fields(batch), strict=True):
                if (tensor.shape[1:], tensor.dtype) != (column.shape[1:], column.dtype):
                    raise ValueError(
                        f"{name} is {tensor.dtype} {tuple(tensor.shape[1:])} at index {start}, and "
                        f"{column.dtype} {tuple(column.shape[1:])} at index 0. resident() needs "
                        "every sample to have the same shapes and dtypes: pad, resize or cast them."
                    )
                column[start : start + rows] = tensor
    return Resident(_rebuild(first, iter([None] * len(fields))), columns)
