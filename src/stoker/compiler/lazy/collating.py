"""Running the user's collate function on samples whose image tensors are lazy. Any process."""

from collections.abc import Callable
from typing import Any

import torch

from stoker.compiler.lazy.containers import is_open
from stoker.compiler.lazy.files import Files
from stoker.compiler.lazy.rows import materialise_the_rest
from stoker.compiler.lazy.run import LazyRun
from stoker.compiler.lazy.values import hold, is_pending, keys_of, materialise

_MAX_HELD = 16 << 20
"""How many bytes of files and pixels a batch's lazy samples may hold, open files included."""


def _held_bytes(value: Any) -> int:
    if is_open(value):
        return sum(_held_bytes(value.items[key]) for key in keys_of(value.items))
    return value.held_bytes if is_pending(value) else 0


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

    def __call__(self, samples: list[Any]) -> Any:
        self.run.render_threads = torch.get_num_threads()
        return materialise(self.run.enter(self._collate_fn, hold(samples)))
