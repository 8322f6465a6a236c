"""What has to travel for small views of a big storage, such as rows of a dataset. Any process."""

import types
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

_MOST_WORK = 10_000  # for NumPy's exact test, which can take exponential time


def span(tensor: torch.Tensor) -> tuple[int, int]:
    """The address of its first element, and the one past its last."""
    start = tensor.data_ptr()
    if tensor.is_contiguous() or not tensor.numel():
        return start, start + tensor.nbytes
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return start, start + (last + 1) * tensor.itemsize


def overlapping(views: Mapping[int, torch.Tensor]) -> Iterator[list[int]]:
    """The keys in groups, so that views which have a byte in common are in the same one."""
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
    """Views with the same values and aliases, and where possible without gaps between rows."""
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
    """Columns and crops lie among each other, and may still have no element in common."""
    if len(run) == 1 or all(views[key].is_contiguous() for key in run):
        yield run
        return
    left = {key: _as_array(views[key]) for key in run}
    while left:
        group = [left.popitem()]
        for _, handle in group:  # it grows meanwhile
            met = [key for key, other in left.items() if _overlap(handle, other)]
            group += [(key, left.pop(key)) for key in met]
        yield [key for key, _ in group]


def _as_array(tensor: torch.Tensor) -> np.ndarray[Any, Any]:
    """Only its addresses mean anything."""
    interface = {
        "data": (tensor.data_ptr(), True),
        "shape": tuple(tensor.shape),
        "strides": tuple(step * tensor.itemsize for step in tensor.stride()),
        "typestr": f"|V{tensor.itemsize}",
    }
    return np.asarray(types.SimpleNamespace(__array_interface__=interface))


def _overlap(one: np.ndarray[Any, Any], other: np.ndarray[Any, Any]) -> bool:
    return np.may_share_memory(one, other, _MOST_WORK)  # type: ignore[arg-type]
