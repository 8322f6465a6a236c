"""Running a worker's usual calls once, before any fork. Runs in the fork server.

Python and torch fill caches at a function's first calls, and a fork pays for each with page faults.
The tensors are tiny, so that torch starts no thread, and nothing here may touch a driver.
"""

import pkgutil  # noqa: F401  (runpy imports it to run the script)

import torch
from torch.utils.data import default_collate

from stoker.devices import built_accelerator
from stoker.fetch.seeding import seed_worker
from stoker.fetch.stacking import Stacker
from stoker.introspect import generators
from stoker.transport import codec

_TIMES = 20  # Python specialises a function after a few calls


def warm_up() -> None:
    stacker = Stacker(lambda *_: None, promotes=False)
    # Seeding CUDA only queues a call, but seeding MPS starts it.
    seeds = built_accelerator() in (None, torch.device("cuda"))
    with generators.Preserved(generators.GLOBALS.values()), stacker:
        for turn in range(_TIMES):
            if seeds:
                seed_worker(turn, 0)
            rows = torch.zeros(2, 2, device="cpu")
            batch = default_collate([(rows[index], index) for index in range(2)])
            for sent in (batch, [batch]):
                codec.deserialize(codec.inline(codec.serialize(sent)), {})
