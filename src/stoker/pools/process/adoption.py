"""Taking over the trainer's surroundings and job, in a process that was not forked from it."""

import contextlib
import importlib
import multiprocessing
import os
import sys
from collections.abc import Iterable

import torch

from stoker.fetch.spec import Job
from stoker.pools.process import worker_payload
from stoker.pools.process.control import Payload, Surroundings
from stoker.transport import packing


def follow(surroundings: Surroundings) -> None:
    if sys.path != surroundings.path:
        importlib.invalidate_caches()
    os.chdir(surroundings.folder)
    sys.path[:], sys.argv = surroundings.path, surroundings.argv
    multiprocessing.current_process().authkey = surroundings.key
    torch.multiprocessing.set_sharing_strategy(surroundings.sharing)


def import_missing(modules: Iterable[str]) -> bool:
    """Whether there were any."""
    if missing := [name for name in sorted(modules) if name not in sys.modules]:
        importlib.invalidate_caches()
    for name in missing:
        with contextlib.suppress(Exception):  # each worker meets it again, and reports it
            importlib.import_module(name)
    return bool(missing)


def adopt_job(payload: Payload) -> Job:
    for descriptor, file in enumerate(payload.output, 1):
        os.dup2(file.descriptor, descriptor)
    follow(payload.surroundings)
    multiprocessing.set_start_method(payload.surroundings.start_method, force=True)
    return worker_payload.unpack(packing.unpack(payload.crate, payload.files))
