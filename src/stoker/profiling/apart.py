"""Calling a function in a process of its own, so that the caller's objects stay as they are."""

import functools
import multiprocessing.connection
import random
import traceback
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from stoker import torch_internals
from stoker.pools.process import script
from stoker.pools.process.pool import close_all
from stoker.system import host, processes
from stoker.transport import packing

SPAWN_SECONDS = 0 if host.FORKS_SAFELY else 120
"""The extra time that a trial may take on platforms where its workers must be spawned."""


class TrialFailed(Exception):
    pass


class TrialHung(TrialFailed):
    pass


def seed_globals() -> None:
    random.seed(0)
    np.random.seed(0)
    torch.default_generator.manual_seed(0)


def in_subprocess(
    function: Callable[[], Any], seconds: float | None = None, forks: bool = True
) -> Any:
    """Return the function's result from a subprocess with the three global generators seeded."""
    ours, theirs = multiprocessing.Pipe(duplex=False)
    end = (_fork if forks and host.FORKS_SAFELY else _spawn)(function, theirs)
    theirs.close()
    patience = 0.0
    try:
        ours.recv()  # the first message says that the process has started
        if not ours.poll(seconds and seconds + SPAWN_SECONDS):
            raise TrialHung(f"no answer in {seconds:.0f} s")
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
    load = functools.partial(
        _call_packed, multiprocessing.get_start_method(), package.blob, package.files
    )
    process = multiprocessing.get_context("spawn").Process(target=_answer, args=(load, answers))
    torch_internals.spawn_apart(process, imports_main=bool(main.how))
    host.take_along(process.sentinel)

    def end() -> None:
        process.kill()
        process.join()
        package.kept.clear()

    return end


def _call_packed(start_method: str, *parts: Any) -> Any:
    multiprocessing.set_start_method(start_method, force=True)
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
    seed_globals()
    try:
        return True, function()
    except Exception as error:
        lines = "".join(traceback.format_exception_only(error)).strip().splitlines()
        # A worker's error text ends with the original error, and perhaps a line from stoker.
        original = [line for line in lines if line.startswith(type(error).__name__)]
        return False, (original or lines)[-1]
