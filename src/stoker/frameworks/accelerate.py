"""Keeping the engine through Accelerate's `prepare()`. Runs in the trainer.

Accelerate builds a stock loader from torch's arguments. stoker's `num_workers` carries the options
there, and this gives the new loader the engine again.
"""

import functools
import sys
from types import FrameType
from typing import Any

import torch.utils.data

from stoker import torch_internals
from stoker.engined import EnginedLoader
from stoker.frameworks import patching
from stoker.options import WorkerCount
from stoker.warn import StokerWarning, warn_user

MODULE = "accelerate.data_loader"


def follow_rebuilds() -> None:
    """Called when Accelerate reads a stoker loader. Other loaders are built as before."""
    adapter: Any = getattr(sys.modules[MODULE], "DataLoaderAdapter", None)
    if adapter is None:
        if not patching.is_in_force():
            _lost("this version of Accelerate", "Call stoker.patch() first.")
    elif not hasattr(build := adapter.__init__, "_stoker"):

        @functools.wraps(build)
        def build_with_engine(self: Any, *arguments: Any, **options: Any) -> None:
            build(self, *arguments, **options)
            if not isinstance(self.base_dataloader.num_workers, WorkerCount):
                return
            if type(self.base_dataloader) is torch.utils.data.DataLoader:
                self.base_dataloader.__class__ = EnginedLoader
            else:
                _lost("use_stateful_dataloader", "Turn that off, and resume by skip_first_batches.")

        vars(build_with_engine)["_stoker"] = True
        adapter.__init__ = build_with_engine


def check_skipping(loader: torch.utils.data.DataLoader[Any], caller: FrameType) -> None:
    """For a map-style loader that is not prepared, Accelerate builds a bare stock loader."""
    while caller.f_code.co_name == "<dictcomp>" and caller.f_back is not None:
        caller = caller.f_back
    keeps_engine = torch_internals.is_stream(loader) or patching.is_in_force()
    if caller.f_code.co_name == "skip_first_batches" and not keeps_engine:
        _lost("skip_first_batches on an unprepared loader", "Pass it the result of prepare().")


def _lost(cause: str, remedy: str) -> None:
    text = f"With {cause}, Accelerate builds a loader without stoker's engine or options. {remedy}"
    warn_user(text, StokerWarning)
