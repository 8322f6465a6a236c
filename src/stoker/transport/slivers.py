"""Finds the bytes to send for slivers: small views of a large storage. Any process.

A row of a dataset's tensor is the usual example. Pickling it as torch does would send the whole
dataset.
"""

import types
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

_MAX_WORK = 10_000  # limits NumPy's exact overlap test, which can take exponential time


def span(tensor: torch.Tensor) -> tuple[int, int]:
    """Return the address of the tensor's first element, and the address just past its last."""
    start = tensor.data_ptr()
    if tensor.is_contiguous() or not tensor.numel():
        return start, start + tensor.nbytes
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return start, start + (last + 1) * tensor.itemsize


def overlapping(views: Mapping[int, torch.Tensor]) -> Iterator[list[int]]:
    """Yield the keys in groups, so that views with a byte in common are in the same group."""
    run: list[int] = []
    reach = 0
    for (start, end), key in sorted((span(view), key) for key, view in views.items()):
        if run and start >= reach:
            yield from _split(run, views)
            run = []
        run.append(key)
        reach = max(reach, end)
    if run:
        yield from _split(run, views)


def compacted(group: list[torch.Tensor]) -> list[torch.Tensor]:
    """Return views with the same values and aliasing, without gaps between rows if possible."""
    first = group[0]
    if all(view.is_contiguous() for view in group):
        return group
    if len(group) == 1:
        return [first.detach().clone()]
    steps = first.stride()
    if 0 in steps or any((view.dtype, view.stride()) != (first.dtype, steps) for view in group):
        return group
    # Crops of one image become crops of a copy of their bounding box.
    order = np.argsort(steps)[::-1]
    corners = np.zeros((len(group), len(steps)), np.int64)
    rests = np.array([view.storage_offset() for view in group])
    for dim in order:
        corners[:, dim], rests = np.divmod(rests, steps[dim])
    low = corners.min(0)
    shape = (corners + [view.shape for view in group]).max(0) - low
    start, reach = int(low @ steps + rests[0]), 0
    for dim in order[::-1]:
        if reach >= steps[dim]:
            return group  # the box would hold some element twice
        reach += (shape[dim] - 1) * steps[dim]
    if np.ptp(rests) or (start + reach + 1) * first.itemsize > first.untyped_storage().nbytes():
        return group
    box = first.detach().as_strided(shape.tolist(), steps, start).clone()
    offsets = ((corners - low) @ box.stride()).tolist()
    return [box.as_strided(x.shape, box.stride(), at) for x, at in zip(group, offsets, strict=True)]


def _split(run: list[int], views: Mapping[int, torch.Tensor]) -> Iterator[list[int]]:
    """Split views whose address ranges overlap into groups that really share elements.

    Columns and crops are interleaved in memory, but may have no element in common.
    """
    if len(run) == 1 or all(views[key].is_contiguous() for key in run):
        yield run
        return
    left = {key: _as_array(views[key]) for key in run}
    while left:
        group = [left.popitem()]
        for _, handle in group:  # the list grows during this loop
            met = [key for key, other in left.items() if _overlap(handle, other)]
            group += [(key, left.pop(key)) for key in met]
        yield [key for key, _ in group]


def _as_array(tensor: torch.Tensor) -> np.ndarray[Any, Any]:
    """Return an array over the same addresses, for overlap tests. Its values are meaningless."""
    interface = {
        "data": (tensor.data_ptr(), True),
        "shape": tuple(tensor.shape),
        "strides": tuple(step * tensor.itemsize for step in tensor.stride()),
        "typestr": f"|V{tensor.itemsize}",
    }
    return np.asarray(types.SimpleNamespace(__array_interface__=interface))


def _overlap(one: np.ndarray[Any, Any], other: np.ndarray[Any, Any]) -> bool:
    return np.may_share_memory(one, other, _MAX_WORK)  # type: ignore[arg-type]
