"""`patch`: gives stoker's engine to loaders that other code builds. Runs in the trainer."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch.utils.data

from stoker import torch_internals
from stoker.base import BaseLoader, engine_iterator, notify_observers
from stoker.engine.config import why_torchs_engine
from stoker.introspect import exclusion
from stoker.options import Options

TorchLoader = torch.utils.data.DataLoader
torch_iterator: Callable[[Any], Any] = TorchLoader._get_iterator
_active: list["Patch"] = []


class Patch:
    """A patch that applies until `undo()`, or the end of its `with` block. The latest one wins."""

    def __init__(self, options: Options) -> None:
        self.options = options

    def undo(self) -> None:
        """Remove the patch. Existing iterators are not affected."""
        if self in _active:
            _active.remove(self)
        if not _active:
            TorchLoader._get_iterator = torch_iterator  # type: ignore[method-assign,assignment]

    def __enter__(self) -> "Patch":
        return self

    def __exit__(self, *_exception: object) -> None:
        self.undo()


def is_in_force() -> bool:
    return bool(_active)


def options_in_force() -> Options | None:
    return _active[-1].options if _active else None


def options_for(loader: TorchLoader[Any], options: Options) -> Options:
    """Return the patch's options that can apply to this loader, since one patch serves them all."""
    if torch_internals.is_stream(loader):
        options = dataclasses.replace(options, auto=False, threads=1, on_error="raise")
    present = [name for name in options.excluded if exclusion.exists(loader.dataset, name)]
    return dataclasses.replace(options, exclude=tuple(present))


def _get_iterator(loader: TorchLoader[Any]) -> Any:
    """Replace torch's method of this name. Code that only observes belongs in `observers`."""
    if not _active or isinstance(loader, BaseLoader):
        return torch_iterator(loader)
    notify_observers(loader)
    if why_torchs_engine(loader):
        return torch_iterator(loader)
    return engine_iterator(loader, options_for(loader, _active[-1].options))


def patch(**options: Any) -> Patch:
    """Make torch's `DataLoader` and its subclasses use stoker's engine, however they were imported.

    The arguments are stoker's options, and `num_workers="auto"` for map-style loaders.
    `track_changes` is off by default, so that the batches are torch's.
    """
    known = {"num_workers", *Options.names()}
    if unknown := sorted(options.keys() - known):
        raise TypeError(f"patch() takes {', '.join(sorted(known))}; not {', '.join(unknown)}.")
    if (count := options.pop("num_workers", None)) not in (None, "auto") and not getattr(
        count, "auto", False
    ):
        raise ValueError(f'patch() takes only num_workers="auto", not {count!r}.')
    options.setdefault("track_changes", False)
    chosen = Options(**options, auto=count is not None)
    chosen.check(1, stream=False)
    _active.append(Patch(chosen))
    TorchLoader._get_iterator = _get_iterator  # type: ignore[method-assign,assignment]
    return _active[-1]
