"""Importing libraries before a worker needs them. Runs in the fork server, or in a standby.

An import may be done ahead only if it leaves nothing that a worker must have for itself, and only
for as long as the files that it read stay the same.
"""

import contextlib
import gc
import os
import random
import secrets
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import rich.style  # noqa: F401  (its import draws a number, which only names terminal links)
import torch

from stoker.fetch.seeding import seed_worker
from stoker.introspect import generators
from stoker.introspect.fingerprints import generator_digest
from stoker.introspect.libraries import file_of, is_installed, is_users
from stoker.pools.process.leading_imports import Library
from stoker.system import file_systems

_GENERATORS = random.Random, np.random.RandomState, np.random.BitGenerator, np.random.SeedSequence
_GENERATORS += (torch.Generator,)  # type: ignore[assignment]
_OUTSIDE_EVENTS = {"socket.connect": "opens a connection", "tempfile.mkdtemp": "makes a folder"}

Stamps = dict[str, tuple[Library, object]]
"""Maps each file that an import read to that import and the file's status at the time."""


class Refusal(NamedTuple):
    """An import that each worker must run for itself.

    The process that tried it must be replaced.
    """

    library: Library | None
    """The library, or None if importing torch and stoker already makes forking unsafe."""
    reason: str


def find_stale(stamps: Stamps) -> Refusal | None:
    for path, (library, stamp) in stamps.items():
        if _stamp(path) != stamp:
            return Refusal(library, f"reads {path}, which has changed")
    return None


def _stamp(path: str) -> object:
    with contextlib.suppress(OSError):
        status = os.stat(path)
        return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return None


class Preloader:
    def __init__(self, obstacle: Callable[[], str | None] = lambda: None) -> None:
        """Call `obstacle` after each import. It returns any further reason to refuse the import."""
        self.stamps: Stamps = {}
        self._obstacle = obstacle
        self._refusal: Refusal | None = None
        self._done: set[Library] = set()
        self._unseeded: list[random.Random] = []
        self._importing: Library | None = None
        self._is_hooked = False
        gc.freeze()  # so that the collector lists only what an import has made

    def has(self, libraries: Iterable[Library]) -> bool:
        return self._done.issuperset(libraries)

    def load(self, libraries: Iterable[Library]) -> Refusal | None:
        """Import the new libraries.

        Return a `Refusal` if this process is no longer fit for workers.
        """
        for library in libraries:
            if self._refusal is None and library not in self._done:
                self._done.add(library)
                if reason := self._load_one(library):
                    self._refusal = Refusal(library, reason)
        return self._refusal or find_stale(self.stamps)

    def reseed(self) -> None:
        """Give each unseeded generator a new seed in a fork, as a fresh import would have."""
        seed_worker(secrets.randbits(62), 0)
        for generator in self._unseeded:
            generator.seed()

    def _load_one(self, library: Library) -> str | None:
        known, draws = set(sys.modules), _global_states()
        try:
            with self._auditing(library), _noting_system_seeds() as system_seeded:
                __import__(library.module, fromlist=library.names)
        except (Exception, SystemExit) as error:
            return f"fails with {error!r}"
        if self._refusal is not None:
            return self._refusal.reason
        if not (new := sys.modules.keys() - known):
            return None
        if path := file_of(library.module):
            self.stamps.setdefault(path, (library, _stamp(path)))
        if own := sorted(filter(is_users, new)):
            return f"imports your module {own[0]}"
        if threading.active_count() > 1:
            return "leaves a thread running"
        if torch.cuda.is_initialized():
            return "initialises CUDA"
        if _global_states() != draws:
            return "uses a global random generator"
        for generator in _new_generators():
            if generator not in system_seeded:
                return "leaves a random generator that a worker could not seed anew"
            self._unseeded.append(generator)
        gc.freeze()
        return self._obstacle()

    @contextlib.contextmanager
    def _auditing(self, library: Library) -> Iterator[None]:
        # A hook cannot be removed, and slows every audited call, so it is added only when needed.
        is_plain = library.module.partition(".")[0] in sys.stdlib_module_names
        if not (self._is_hooked or is_plain or (library.module in sys.modules and _has(library))):
            self._is_hooked = True
            sys.addaudithook(self._audit)
        self._importing = library
        try:
            yield
        finally:
            self._importing = None

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if (library := self._importing) is None:
            return
        if event in _OUTSIDE_EVENTS:
            self._refusal = Refusal(library, _OUTSIDE_EVENTS[event])
        elif event in ("open", "os.listdir", "os.scandir") and type(arguments[0]) is not int:
            path = os.path.abspath(os.fsdecode(arguments[0] or "."))
            if _is_input(path, arguments[2] if event == "open" else None):
                self.stamps.setdefault(path, (library, _stamp(path)))


def _has(library: Library) -> bool:
    return vars(sys.modules[library.module]).keys() >= set(library.names)


def _is_input(path: str, flags: int | None) -> bool:
    """Return whether an opened file, or a listed folder (no `flags`), is data that may change."""
    if file_systems.is_kernel_file(path):
        return False
    if flags is None:  # the import system lists the folders of the path
        return not is_installed(path) and path not in map(os.path.abspath, sys.path)
    return not flags & (os.O_WRONLY | os.O_CREAT) and not path.endswith((".py", ".pyc"))


def _global_states() -> list[int]:
    return [generator_digest(one) for one in generators.GLOBALS.values()]


@contextlib.contextmanager
def _noting_system_seeds() -> Iterator[set[Any]]:
    """Collect each `random.Random` seeded from system entropy in the block."""
    original, seeded = random.Random.seed, set[Any]()

    def seed(self: random.Random, a: Any = None, version: int = 2) -> None:
        original(self, a, version)
        if a is None:
            seeded.add(self)

    random.Random.seed = seed  # type: ignore[method-assign]
    try:
        yield seeded
    finally:
        random.Random.seed = original  # type: ignore[method-assign]


def _new_generators() -> list[Any]:
    """Return the generators that objects made since the last `gc.freeze()` refer to."""
    gc.collect()
    found, level = dict[int, Any](), gc.get_objects()
    while level := gc.get_referents(*level):
        kinds = {kind for kind in set(map(type, level)) if issubclass(kind, _GENERATORS)}
        found |= {id(one): one for one in level if type(one) in kinds}
        level = [one for one in level if type(one) in (dict, tuple) and not gc.is_tracked(one)]
    shared = [*generators.GLOBALS.values(), np.random.get_bit_generator()]  # type: ignore[attr-defined]
    return [
        one
        for one in found.values()
        if not isinstance(one, random.SystemRandom) and not any(one is x for x in shared)
    ]
