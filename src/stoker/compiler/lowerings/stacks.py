"""Lowerings that render lazy tensors straight into a batch that the user makes. Any process."""

import copy
import functools
from collections.abc import Sequence
from typing import Any

import torch

from stoker import torch_internals
from stoker.compiler.batch.program import has_unpatched_collate
from stoker.compiler.lazy.containers import is_open
from stoker.compiler.lazy.rows import THREADED_ITEMS, LocalAllocator, empty_batch
from stoker.compiler.lazy.run import LazyRun
from stoker.compiler.lazy.values import (
    Prepared,
    Proxy,
    given,
    hold,
    is_pending,
    kind_of,
    materialise,
    spread,
)
from stoker.compiler.lowerings.tensors import LazyTensor
from stoker.fetch.stacking import Empty, Stacker, has_usual_registry


def _alias(tensor: torch.Tensor) -> torch.Tensor:
    """Return the same memory in another storage. One that is rendered into cannot be resized."""
    return torch.from_dlpack(tensor)  # type: ignore[attr-defined]


class LazyStack(Proxy):
    """A contiguous batch whose rows are as they were when it was made."""

    kind, fields = torch.Tensor, frozenset({"shape", "dtype"})

    def __init__(self, run: LazyRun, rows: Sequence[Any], empty: Empty | None = None) -> None:
        self._rows = [copy.copy(x) if is_pending(x) else materialise(x).clone() for x in rows]
        self._threads, self._empty = run.render_threads, empty
        self.is_inference = torch.is_inference_mode_enabled()
        self.shape, self.dtype = torch.Size((len(rows), *rows[0].shape)), rows[0].dtype

    def compute(self) -> torch.Tensor:
        """Render the rows into new memory. This may be done more than once."""
        is_threaded = self._threads > 1 and self.shape[1:].numel() >= THREADED_ITEMS
        with torch.inference_mode(self.is_inference), LocalAllocator() as threads:
            threads.threads = self._threads
            if self._empty is None or (stacked := self._empty(self.shape, self.dtype)) is None:
                stacked = empty_batch(self.shape, self.dtype)
            for tensor, row in zip(self._rows, _alias(stacked).unbind(), strict=True):
                if type(tensor) is torch.Tensor:
                    row.copy_(tensor)
                elif is_threaded:
                    threads.submit([tensor.writer(row)])
                else:
                    tensor.writer(row)()
            threads.wait()
        return stacked


def _is_plain(tensor: Any) -> bool:
    if type(tensor) is not torch.Tensor or tensor.requires_grad:
        return False
    return torch_internals.is_plain(tensor)


def _stacks_plainly(rows: Sequence[Any]) -> bool:
    """Return whether most rows are lazy, and stacking all gives a plain, contiguous tensor."""
    lazy = [x for x in rows if is_pending(x, LazyTensor)]
    if not lazy or 2 * len(lazy) < len(rows) or torch_internals.has_modes():
        return False
    real = [materialise(x) for x in rows if not is_pending(x, LazyTensor)]
    if not all(map(_is_plain, real)) or not all(is_pending(x) for x in lazy):
        return False
    if len({(x.shape, x.dtype) for x in (*lazy, *real)}) > 1:
        return False
    for probe in {x.probe for x in lazy}:
        like = torch.stack([probe.tensor] * min(2, len(rows)))
        if type(like) is not torch.Tensor or not like.is_contiguous():
            return False
    return True


def _real_or_lazy(rows: Sequence[Any]) -> list[Any]:
    return [x if is_pending(x) else materialise(x) for x in rows]


def stack(run: LazyRun, _function: Any, tensors: Any, /, dim: Any = 0) -> Prepared | None:
    if not is_open(tensors) or tensors.kind is dict or type(dim) is not int or dim != 0:
        return None
    if not _stacks_plainly(tensors.items):
        return None
    return given(LazyStack(run, _real_or_lazy(tensors.items)).compute())


def default_collate(run: LazyRun, function: Any, samples: Any, /) -> Prepared | None:
    if not is_open(samples) or samples.kind is dict:
        return None
    if not has_unpatched_collate() or not has_usual_registry():
        return None
    return functools.partial(_collated, run, function, samples)


def _collated(run: LazyRun, function: Any, column: Any) -> Any:
    """Take plain containers apart as torch does, and give it each column that is not lazy."""
    if not is_open(column) or not (items := column.items):
        return function(materialise(column))
    if (kind := kind_of(items[0])) in (tuple, list, dict) and {*map(kind_of, items)} == {kind}:
        parts = [*map(spread, items)]
        if kind is dict and all(part.keys() == parts[0].keys() for part in parts):
            return hold(
                {key: _collated(run, function, hold([x[key] for x in parts])) for key in parts[0]}
            )
        if kind is not dict and len({*map(len, parts)}) == 1:
            return hold([_collated(run, function, hold(x)) for x in zip(*parts, strict=True)])
    elif _stacks_plainly(items):
        stacker = torch_internals.collate_registry[torch.Tensor]
        empty = stacker.empty if isinstance(stacker, Stacker) else None
        return LazyStack(run, _real_or_lazy(items), empty)
    return function(materialise(column))


def _takes(target: Any, source: Any) -> bool:
    """Return whether copying the lazy tensor into the real one would only move its values."""
    if not is_pending(source, LazyTensor) or source.kind is not torch.Tensor:
        return False
    if not _is_plain(target) or target.is_inference() or torch_internals.has_modes():
        return False
    if (target.shape, target.dtype) != (source.shape, source.dtype) or target.is_neg():
        return False
    (_, height, width), (plane, line, item) = target.shape, target.stride()
    return bool(item == 1 and line >= width and plane >= height * line)


def copy_(_run: LazyRun, _function: Any, target: Any, source: Any, /) -> Prepared | None:
    if not _takes(target, source):
        return None
    source.writer(_alias(target))()
    torch.autograd.graph.increment_version(target)
    return given(target)


def assign(run: LazyRun, _function: Any, owner: Any, key: Any, source: Any, /) -> Prepared | None:
    """Lower `owner[key] = source`, where the key gives a view."""
    for part in key if type(key) is tuple else (key,):
        bounds = (part.start, part.stop, part.step) if type(part) is slice else (part,)
        if not all(x is None or x is Ellipsis or type(x) is int for x in bounds):
            return None
    if not _is_plain(owner) or torch_internals.has_modes():
        return None
    try:
        view = owner[key]
    except (IndexError, TypeError, ValueError):  # and the assignment raises it again
        return None
    return copy_(run, None, view, source)
