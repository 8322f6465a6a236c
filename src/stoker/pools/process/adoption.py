"""Taking over the trainer's environment and spec, in a process that was not forked from it."""

import contextlib
import importlib
import multiprocessing
import os
import sys
from collections.abc import Iterable

import torch

from stoker.fetch.spec import FetchSpec, WorkerPayload
from stoker.pools.process.control import Environment, Payload
from stoker.transport import packing


def follow(environment: Environment) -> None:
    if sys.path != environment.path:
        importlib.invalidate_caches()
    os.chdir(environment.folder)
    sys.path[:], sys.argv = environment.path, environment.argv
    multiprocessing.current_process().authkey = environment.key
    torch.multiprocessing.set_sharing_strategy(environment.sharing)


def import_missing(modules: Iterable[str]) -> bool:
    """Whether there were any."""
    if missing := [name for name in sorted(modules) if name not in sys.modules]:
        importlib.invalidate_caches()
    for name in missing:
        with contextlib.suppress(Exception):  # each worker meets it again, and reports it
            importlib.import_module(name)
    return bool(missing)


def adopt_spec(payload: Payload) -> FetchSpec:
    for descriptor, file in enumerate(payload.output, 1):
        file.replace(descriptor)
    follow(payload.environment)
    multiprocessing.set_start_method(payload.environment.start_method, force=True)
    return WorkerPayload.adopt(packing.unpack(payload.blob, payload.files))
