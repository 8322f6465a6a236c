"""Keeps stoker's engine through Accelerate's `prepare()`. Runs in the trainer.

Accelerate builds a plain torch loader from torch's arguments. This module gives that loader the
engine and the options of the loader that it was built from.
"""

from collections.abc import Callable
from typing import Any

from stoker.base import BaseLoader
from stoker.frameworks import patching
from stoker.frameworks.patching import TorchLoader
from stoker.frameworks.wrapping import wrap_on_import
from stoker.warn import StokerWarning, warn_user


def follow_rebuilds() -> None:
    for name in "prepare_data_loader", "skip_first_batches":
        wrap_on_import("accelerate.data_loader", name, _rebuild)


def _rebuild(build: Callable[..., Any], /, dataloader: Any, *arguments: Any, **more: Any) -> Any:
    result = build(dataloader, *arguments, **more)
    source, rebuilt = _inner(dataloader), _inner(result)
    if not isinstance(source, BaseLoader):
        return result
    if type(rebuilt) is not TorchLoader:
        _lost("use_stateful_dataloader", "Turn that off, and resume by skip_first_batches.")
    elif rebuilt is result and not patching.is_in_force():
        _lost("skip_first_batches on an unprepared loader", "Pass it the result of prepare().")
    else:
        rebuilt.__class__ = BaseLoader
        BaseLoader._set_options(rebuilt, source._options())  # type: ignore[arg-type]
    return result


def _inner(loader: Any) -> Any:
    """Return the real loader inside Accelerate's adapter and its wrapper for XLA."""
    if not isinstance(loader, TorchLoader):
        loader = getattr(loader, "dataloader", loader)
    return getattr(loader, "base_dataloader", loader)


def _lost(cause: str, remedy: str) -> None:
    text = f"With {cause}, Accelerate builds a loader without stoker's engine or options. {remedy}"
    warn_user(text, StokerWarning)
