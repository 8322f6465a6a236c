"""Setting the random generators that a dataset draws from. Any process."""

import random
import threading
from typing import Any

import numpy as np
import torch

from stoker import torch_internals
from stoker.devices import built_accelerator
from stoker.fetch.spec import FetchSpec
from stoker.introspect import generators
from stoker.plan import keys

# The cheapest calls that reset each one whole. `torch.manual_seed` also visits every device.
_seed_python = super(random.Random, random.random.__self__).seed  # type: ignore[attr-defined]
_python: Any = random.random.__self__  # type: ignore[attr-defined]
_seed_numpy = np.random.seed
_seed_torch = torch.default_generator.manual_seed


def seed_worker(base_seed: int, worker: int) -> None:
    """Seed the three global generators as torch's loader does."""
    random.seed(base_seed + worker)
    # In a fresh fork, visiting the devices costs milliseconds, even where torch was built for none.
    seed_torch = _seed_torch if built_accelerator() is None else torch.manual_seed
    seed_torch(base_seed + worker)
    np.random.seed(torch_internals.numpy_seed(base_seed, worker))


def seed_globals(name: bytes) -> None:
    for_python, for_numpy, for_torch = keys.global_keys(name)
    _seed_python(for_python)
    _python.gauss_next = None
    _seed_numpy(for_numpy)
    _seed_torch(for_torch)


def may_borrow_generators() -> bool:
    """Whether this thread may seed the global generators, and put them back afterwards.

    They belong to the whole process. Any thread but the main one runs beside the training loop,
    whose draws would come from those seeds meanwhile, and then be rewound.
    """
    return threading.current_thread() is threading.main_thread()


class PieceSeeder:
    """Makes a piece's draws depend on its place in the epoch, and on nothing that ran before."""

    def __init__(self, spec: FetchSpec, base_seed: int) -> None:
        self._base_seed, owned = base_seed, spec.owned()
        leaders = [spec.leaders.get(path, path) for path in owned]
        self._owned = [
            (path.encode(), spec.salts.get(path, 0), generator)
            for path, generator in zip(leaders, owned.values(), strict=True)
        ]

    def name(self, batch: int, piece: int, first_index: Any) -> bytes:
        return keys.piece_name(self._base_seed, batch, piece, first_index)

    def seed(self, batch: int, piece: int, first_index: Any) -> None:
        seed_globals(name := self.name(batch, piece, first_index))
        for path, salt, generator in self._owned:
            generators.reseed(generator, keys.owned_key(name, path) ^ salt)

    def key_for(self, name: bytes, generator: Any) -> int | None:
        """Return the key that `seed` gives that generator, if it gives one."""
        for one, key in zip(generators.GLOBALS.values(), keys.global_keys(name), strict=True):
            if one is generator:
                return key
        owned = (keys.owned_key(name, x) ^ salt for x, salt, one in self._owned if one is generator)
        return next(owned, None)
