"""Keeping the engine through Accelerate's `prepare()`. Runs in the trainer.

Accelerate builds a stock loader from torch's arguments. stoker's `num_workers` carries the options
there, and this gives the new loader the engine again.
"""

import functools
import sys
from typing import Any

import torch.utils.data

from stoker.engined import EnginedLoader
from stoker.options import WorkerCount
from stoker.warn import StokerWarning, warn_user

MODULE = "accelerate.data_loader"


def follow_rebuilds() -> None:
    """Called when Accelerate reads a stoker loader. Other loaders are built as before."""
    adapter: Any = getattr(sys.modules[MODULE], "DataLoaderAdapter", None)
    if adapter is None:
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


def _lost(cause: str, remedy: str) -> None:
    text = f"With {cause}, prepare() builds a loader without stoker's engine or options. {remedy}"
    warn_user(text, StokerWarning)
