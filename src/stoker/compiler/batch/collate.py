"""From what a run returned to a batch, or to the samples for the user's collate. Any process."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import tensor

from stoker import torch_internals
from stoker.compiler.batch.arguments import ATOMS, name_of, require_plain
from stoker.compiler.batch.branches import require_whole
from stoker.compiler.batch.columns import Column
from stoker.compiler.batch.run import Run
from stoker.compiler.batch.specs import ARRAY_TYPES, FROM_TORCH, TO_TORCH, ArraySpec, build, view_of
from stoker.compiler.errors import Unsupported
from stoker.fetch.stacking import Empty

Collate = Callable[[Any], Any]

_dtypes: dict[Any, torch.dtype | None] = {}


def collated(
    run: Run, value: Any, collate: Collate, empty: Empty | None, outer: type = list
) -> Any:
    """What `default_collate` gives. `outer` is the type of sequence that it is handed."""
    kind = type(value)
    if kind is Column:
        require_whole(value.size, run.size)
        return _stacked(run, value, collate, empty, outer)
    if kind is dict and set(map(type, value)) <= ATOMS:
        return {key: collated(run, item, collate, empty) for key, item in value.items()}
    if (kind is tuple or kind is list) and id(value) in run.made:
        return [collated(run, item, collate, empty, tuple) for item in value]
    if id(value) in run.made and hasattr(kind, "_fields"):
        return kind(*[collated(run, item, collate, empty, tuple) for item in value])
    require_plain([value])
    return collate(outer([value] * run.size))


def _stacked(run: Run, column: Column, collate: Collate, empty: Empty | None, outer: type) -> Any:
    if column.spec is None and not column.kinds() & ARRAY_TYPES.keys():
        column.pack()
    if (spec := column.spec) is None or (dtype := _dtype_for(spec, column, collate)) is None:
        require_plain(column.samples())
        return collate(outer(column.samples()))
    if not spec.shape:
        return tensor(np.ascontiguousarray(column.array()))  # for a few numbers, in one call
    shape = column.size, *spec.shape
    out = empty(shape, dtype) if empty is not None else None
    if out is None:
        out = torch.empty(shape, dtype=dtype)
    column.write(view_of(out))
    run.deferred.pop(column.writer, None)  # type: ignore[arg-type]
    return out


def _dtype_for(spec: ArraySpec, column: Column, collate: Collate) -> torch.dtype | None:
    """The batch's, if the collate only copies such samples into a contiguous tensor."""
    key = (
        spec,
        collate,
        type(torch_internals.collate_registry.get(torch.Tensor)),
        torch.get_default_dtype(),
    )
    # How a subclass of `Tensor` is stacked can change while a program runs.
    if key not in _dtypes or torch.Tensor in spec.kind.__mro__[1:]:
        dtype = None
        if spec.dtype in TO_TORCH and spec.kind not in (list, tuple):
            batch = collate(build(spec, column.array()[[0, 0]]))
            is_copy = type(batch) is torch.Tensor and FROM_TORCH.get(batch.dtype) == spec.dtype
            if is_copy and batch.stride() == torch.empty(2, *spec.shape, device="meta").stride():
                dtype = batch.dtype
        _dtypes[key] = dtype
    return _dtypes[key]


def samples(run: Run, value: Any) -> list[Any]:
    """Each as the code as written gives it, also in what memory it shares."""
    return _each(run, value, set())


def _each(run: Run, value: Any, seen: set[Any]) -> list[Any]:
    kind = type(value)
    if kind is Column:
        require_whole(value.size, run.size)
        return _own_samples(run, value, seen)
    if id(value) not in run.made:
        if kind not in ATOMS:
            raise _not_its_own(f"all samples hold one {name_of(kind)}")
        return [value] * run.size
    if id(value) in seen:
        raise _not_its_own("a sample holds one container twice")
    seen.add(id(value))
    fields = value if isinstance(value, (tuple, list, dict)) else vars(value)
    parts = [_each(run, x, seen) for x in (fields.values() if type(fields) is dict else fields)]
    rows = zip(*parts, strict=True) if parts else [()] * run.size
    if kind is dict:
        return [dict(zip(value, row, strict=True)) for row in rows]
    if kind is list:
        return list(map(list, rows))
    if isinstance(value, tuple):
        return [tuple.__new__(kind, row) for row in rows]
    records = [object.__new__(kind) for _ in range(run.size)]
    for record, row in zip(records, rows, strict=True):
        vars(record).update(zip(fields, row, strict=True))
    return records


def _own_samples(run: Run, column: Column, seen: set[Any]) -> list[Any]:
    spec = column.spec
    if spec.is_scalar if spec else column.kinds() <= ATOMS:
        return column.samples()
    aliases = run.aliases_of(column).keys()
    is_apart = seen.isdisjoint(aliases)
    seen.add(id(column))
    if column.is_original and is_apart:
        return column.samples()
    if column.memory is None or not is_apart or run.has_memory_map:
        raise _not_its_own("a sample may be a view of the dataset, or of another of its parts")
    if spec is not None and not spec.is_dense:
        raise _not_its_own("a sample is a view with gaps")
    if spec is not None and spec.kind is torch.Tensor:
        # Unlike tensors over arrays, these can be resized.
        rows = torch.from_numpy(column.array().copy()).unbind()
        empty = functools.partial(
            torch.empty_strided, spec.shape, spec.strides, dtype=rows[0].dtype
        )
        return [empty().copy_(row) for row in rows]
    return column.samples()


def _not_its_own(reason: str) -> Unsupported:
    return Unsupported(
        f"{reason}, which collate_fn could tell", "use the default collate, or copy it"
    )
