"""Taking over the trainer's environment and spec, in a process that was not forked from it."""

import contextlib
import importlib
import multiprocessing.spawn
import os
import sys
from collections.abc import Iterable

import torch

from stoker import torch_internals
from stoker.fetch.spec import FetchSpec, WorkerPayload
from stoker.pools.process.control import Environment, Payload, Prepare, Prepared
from stoker.transport import packing
from stoker.worker.failure import Failure


def follow(environment: Environment) -> None:
    if sys.path != environment.path:
        importlib.invalidate_caches()
    os.chdir(environment.folder)
    sys.path[:], sys.argv = environment.path, environment.argv
    multiprocessing.current_process().authkey = environment.key
    torch.multiprocessing.set_sharing_strategy(environment.sharing)


def import_script(message: Prepare) -> Prepared:
    follow(message.environment)
    try:
        with torch_internals.importing_main():
            multiprocessing.spawn.prepare(message.main)
    except (Exception, SystemExit) as error:
        cause = error if isinstance(error, Exception) else RuntimeError(f"It called {error!r}")
        return Prepared(frozenset(), Failure.of(cause, "while importing the script for workers"))
    return Prepared(frozenset(vars(sys.modules["__main__"]) if message.main else ()), None)


def import_missing(modules: Iterable[str]) -> bool:
    """Whether there were any."""
    if missing := [name for name in sorted(modules) if name not in sys.modules]:
        importlib.invalidate_caches()
    for name in missing:
        with contextlib.suppress(Exception):  # each worker meets it again, and reports it
            importlib.import_module(name)
    return bool(missing)


def adopt_spec(payload: Payload) -> FetchSpec:
    for number, file in enumerate(payload.output, 1):
        file.become_output(number)
    follow(payload.environment)
    multiprocessing.set_start_method(payload.environment.start_method, force=True)
    return WorkerPayload.adopt(packing.unpack(payload.blob, payload.files))
