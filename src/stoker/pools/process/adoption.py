"""Taking over the trainer's environment, script and spec. Runs in a spawned worker."""

import importlib
import multiprocessing.spawn
import os
import sys

import torch

from stoker import torch_internals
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


def adopt_spec(payload: Payload) -> FetchSpec:
    """Import the script and unpickle the spec, which imports the dataset's modules."""
    for number, file in enumerate(payload.output, 1):
        file.become_output(number)
        file.close()
    follow(payload.environment)
    multiprocessing.set_start_method(None, force=True)  # the script's top level may set one
    with torch_internals.importing_main():
        try:
            multiprocessing.spawn.prepare(payload.script)
        except SystemExit as error:
            raise RuntimeError(
                f"The script raised {error!r} when a worker imported it. Move that code under "
                '`if __name__ == "__main__":`.'
            ) from error
        multiprocessing.set_start_method(payload.environment.start_method, force=True)
        return WorkerPayload.adopt(packing.unpack(payload.blob, payload.files))
