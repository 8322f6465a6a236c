"""Running the user's collate function on samples whose image tensors are lazy. Any process."""

import math
from collections.abc import Callable
from typing import Any

import torch

from stoker.compiler.lazy.containers import is_open
from stoker.compiler.lazy.files import Files
from stoker.compiler.lazy.rows import materialise_the_rest
from stoker.compiler.lazy.run import LazyRun
from stoker.compiler.lazy.values import hold, is_pending, keys_of, materialise
from stoker.fetch.stacking import Empty

_MAX_HELD = 16 << 20
"""How many bytes of files and pixels a batch's lazy samples may hold, open files included."""
_MIN_PLACED = 1 << 20
"""A smaller tensor is copied to the trainer sooner than it gets a buffer of its own."""
_MAX_DEPTH = 8


def _held_bytes(value: Any) -> int:
    if is_open(value):
        return sum(_held_bytes(value.items[key]) for key in keys_of(value.items))
    return value.held_bytes if is_pending(value) else 0


def _render_in_place(value: Any, empty: Empty, depth: int = 0) -> None:
    """Render a finished batch's big tensors into memory that reaches the trainer without a copy.

    No code of the user's sees them again in this process, so none can tell where they lie.
    """
    if is_open(value) and depth < _MAX_DEPTH:
        for key in keys_of(value.items):
            _render_in_place(value.items[key], empty, depth + 1)
    elif is_pending(value) and (strides := value.own_strides()) is not None:
        count = math.prod(value.shape)
        is_big = count * value.dtype.itemsize >= _MIN_PLACED
        if is_big and (flat := empty((count,), value.dtype)) is not None:
            value.writer(tensor := flat.as_strided(value.shape, strides))()
            value.value = tensor


class LazyCollate:
    """Calls a collate function in a lazy run of its own, which uses no cache."""

    def __init__(self, collate_fn: Callable[[Any], Any]) -> None:
        self._collate_fn, self.run = collate_fn, LazyRun(Files(None, None, None))
        self._held = 0

    def begin_batch(self) -> None:
        self._held = 0

    def kept(self, sample: Any) -> Any:
        """Return what to keep of a sample. It may be a proxy, which is only for this object."""
        materialise_the_rest(sample, 0)
        self._held += _held_bytes(sample)
        return sample if is_pending(sample) and self._held <= _MAX_HELD else materialise(sample)

    def __call__(self, samples: list[Any], empty: Empty | None = None) -> Any:
        self.run.render_threads = torch.get_num_threads()
        batch = self.run.enter(self._collate_fn, hold(samples))
        if empty is not None:
            _render_in_place(batch, empty)
        return materialise(batch)
