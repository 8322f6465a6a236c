"""Running a loader in a fork, so that every trial starts from the same state and leaves none."""

import dataclasses
import multiprocessing
import random
import traceback
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from stoker import torch_internals
from stoker.base import BaseLoader, engine_iterator
from stoker.frameworks.patching import Stock, options_for, stock_iterator
from stoker.options import Options
from stoker.pools.process.pool import close_all
from stoker.sizes import counted
from stoker.system import processes


class TrialFailed(Exception):
    pass


class Way(NamedTuple):
    engine: str
    """Either "torch" or "stoker"."""
    workers: int | str
    dynamic: bool = False
    compiles: bool = True

    def __str__(self) -> str:
        count = counted(self.workers, "worker") if isinstance(self.workers, int) else '"auto"'
        return f"{self.engine} at {count}"


def iterate(loader: Stock[Any], way: Way) -> Iterator[Any]:
    """Changes the loader, so it is for a fork."""
    count = 1 if way.workers == "auto" else int(way.workers)
    prefetch = (loader.prefetch_factor or 2) if count else None
    vars(loader).update(num_workers=count, prefetch_factor=prefetch, pin_memory=False)
    vars(loader).update(persistent_workers=False, timeout=loader.timeout if count else 0)
    if way.engine == "torch":
        return stock_iterator(loader)  # type: ignore[no-any-return]
    own = loader._options() if isinstance(loader, BaseLoader) else Options(track_changes=False)
    options = dataclasses.replace(
        own,
        auto=way.workers == "auto",
        schedule="dynamic" if way.dynamic else None,
        compile=own.compile and way.compiles,
        device=None,  # CUDA does not survive the fork
        device_transform=None,
    )
    return engine_iterator(loader, options_for(loader, options))


def apart(function: Callable[[], Any], seconds: float | None = None) -> Any:
    """The function's result, from a fork in which the three global generators have one seed."""
    ours, theirs = multiprocessing.Pipe(duplex=False)

    def run() -> None:
        theirs.send(_outcome(function))
        close_all()
        for child in multiprocessing.active_children():
            child.kill()

    pid = processes.fork(run)
    theirs.close()
    patience = 0.0
    try:
        if not ours.poll(seconds):
            raise TrialFailed(f"no answer in {seconds:.0f} s")
        succeeded, value = ours.recv()
        patience = 2.0
    except EOFError:
        raise TrialFailed("its process died") from None
    finally:
        if patience:
            ours.poll(patience)  # readable at its exit
        ours.close()
        processes.reap(pid, kill=True)
    if not succeeded:
        raise TrialFailed(value)
    return value


def _outcome(function: Callable[[], Any]) -> tuple[bool, Any]:
    torch_internals.allow_children()
    warnings.filterwarnings("ignore", "This DataLoader will create")
    torch.set_num_threads(1)
    random.seed(0)
    np.random.seed(0)
    torch.default_generator.manual_seed(0)
    try:
        return True, function()
    except Exception as error:
        lines = "".join(traceback.format_exception_only(error)).strip().splitlines()
        # A worker's error ends with the original one, and then perhaps with stoker's own line.
        original = [line for line in lines if line.startswith(type(error).__name__)]
        return False, (original or lines)[-1]
