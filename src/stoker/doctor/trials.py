"""Running a loader in a process of its own, so that all trials start from the same state."""

import dataclasses
import functools
import multiprocessing.connection
import random
import traceback
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from stoker import torch_internals
from stoker.base import BaseLoader, engine_iterator
from stoker.frameworks.patching import TorchLoader, options_for, torch_iterator
from stoker.options import Options
from stoker.pools.process import script
from stoker.pools.process.pool import close_all
from stoker.sizes import counted
from stoker.system import host, processes
from stoker.transport import packing

SPAWN_SECONDS = 0 if host.FORKS_SAFELY else 120
"""The extra time that a trial may take on platforms where its workers must be spawned."""


class TrialFailed(Exception):
    pass


class TrialSetting(NamedTuple):
    engine: str
    """Either "torch" or "stoker"."""
    workers: int | str
    dynamic: bool = False
    compiles: bool = True

    def __str__(self) -> str:
        count = counted(self.workers, "worker") if isinstance(self.workers, int) else '"auto"'
        return f"{self.engine} at {count}"


def iterate(loader: TorchLoader[Any], setting: TrialSetting) -> Iterator[Any]:
    """Iterate with the given settings. This modifies the loader, so call it in a subprocess."""
    count = 1 if setting.workers == "auto" else int(setting.workers)
    prefetch = (loader.prefetch_factor or 2) if count else None
    vars(loader).update(num_workers=count, prefetch_factor=prefetch, pin_memory=False)
    vars(loader).update(persistent_workers=False, timeout=loader.timeout if count else 0)
    if setting.engine == "torch":
        return torch_iterator(loader)  # type: ignore[no-any-return]
    own = loader._options() if isinstance(loader, BaseLoader) else Options(track_changes=False)
    options = dataclasses.replace(
        own,
        auto=setting.workers == "auto",
        schedule="dynamic" if setting.dynamic else None,
        compile=own.compile and setting.compiles,
        device=None,  # CUDA does not survive the fork
        device_transform=None,
    )
    return engine_iterator(loader, options_for(loader, options))


def in_subprocess(function: Callable[[], Any], seconds: float | None = None) -> Any:
    """Return the function's result from a subprocess with the three global generators seeded."""
    ours, theirs = multiprocessing.Pipe(duplex=False)
    end = _fork(function, theirs) if host.FORKS_SAFELY else _spawn(function, theirs)
    theirs.close()
    patience = 0.0
    try:
        ours.recv()  # the first message says that the process has started
        if not ours.poll(seconds and seconds + SPAWN_SECONDS):
            raise TrialFailed(f"no answer in {seconds:.0f} s")
        succeeded, value = ours.recv()
        patience = 2.0
    except (EOFError, BrokenPipeError):
        raise TrialFailed("its process died") from None
    finally:
        if patience:
            # the pipe is readable once the process exits
            multiprocessing.connection.wait([ours], patience)
        ours.close()
        end()
    if not succeeded:
        raise TrialFailed(value)
    return value


def _fork(function: Callable[[], Any], answers: Any) -> Callable[[], object]:
    pid = processes.fork(functools.partial(_answer, function, answers))
    return functools.partial(processes.reap, pid, kill=True)


def _spawn(function: Callable[[], Any], answers: Any) -> Callable[[], object]:
    main = script.current()
    try:
        package = packing.pack(function, {}, [], main.names)
    except packing.Unsendable as error:
        raise TrialFailed(f"it cannot be sent to another process: {error.__cause__}") from None
    load = functools.partial(_call_packed, package.blob, package.files)
    process = multiprocessing.get_context("spawn").Process(target=_answer, args=(load, answers))
    torch_internals.spawn_apart(process, imports_main=bool(main.how))
    host.take_along(process.sentinel)

    def end() -> None:
        process.kill()
        process.join()
        package.kept.clear()

    return end


def _call_packed(*parts: Any) -> Any:
    return packing.unpack(*parts)()


def _answer(function: Callable[[], Any], answers: Any) -> None:
    answers.send(None)
    answers.send(_outcome(function))
    close_all()
    for child in multiprocessing.active_children():
        child.kill()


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
        # A worker's error text ends with the original error, and perhaps a line from stoker.
        original = [line for line in lines if line.startswith(type(error).__name__)]
        return False, (original or lines)[-1]
