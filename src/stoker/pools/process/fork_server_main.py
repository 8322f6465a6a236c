"""The fork server: a fresh interpreter that imports what workers need, and then starts them.

It forks them where that is the same as a spawn, and spawns them otherwise. Runs in the launcher.
"""

import contextlib
import functools
import gc
import multiprocessing.spawn
import os
import sys
from collections.abc import Mapping

import numpy.random  # noqa: F401  (NumPy defers this import, and every worker needs it)

from stoker import torch_internals
from stoker.fetch.spec import FetchSpec
from stoker.pools.process import adoption, fork_safety, imported, launcher, startup
from stoker.pools.process.control import Compare, Opened, Payload, Prepare, Prepared, Request, Stale
from stoker.pools.process.interpreters import Interpreters, SpawningGroup
from stoker.pools.process.warm_up import warm_up
from stoker.system import forks, host, offsets
from stoker.system.memory import File
from stoker.system.processes import finish_with
from stoker.transport.channel import Channel
from stoker.worker.failure import Failure

_MANY_MODULES = 100


class _Imports:
    """The files behind this process's modules, to tell when a fresh import would differ."""

    def __init__(self) -> None:
        self._named: set[str] = set()
        self._stamps: dict[str, object] = {}
        self.generators: list[imported.GeneratorState] = []
        self.doubt: str | None = None

    def knows(self, wanted: Mapping[str, str | None]) -> bool:
        return self._named.issuperset(wanted)

    def record(self, wanted: Mapping[str, str | None]) -> None:
        # Installed packages have thousands of files, so only those named by a spec are watched.
        self._named.update(wanted)
        for path in filter(None, map(imported.file_of, imported.user_modules() | self._named)):
            self._stamps.setdefault(path, _stamp(path))
        try:
            self.generators = list(imported.find_generators(self._named))
        except Exception as error:
            self.doubt = f"the search of the modules for generators failed with {error!r}"

    def are_stale(self, wanted: Mapping[str, str | None]) -> bool:
        moved = any(
            path and os.path.realpath(here) != os.path.realpath(path)
            for name, path in wanted.items()
            if (here := imported.file_of(name)) and here != path
        )
        return moved or any(_stamp(path) != stamp for path, stamp in self._stamps.items())


def _stamp(path: str) -> object:
    with contextlib.suppress(OSError):
        status = os.stat(path)
        return status.st_mtime_ns, status.st_size
    return None


def _adopt_in_fork(files: list[offsets.OpenFile], payload: Payload) -> FetchSpec:
    offsets.reopen(files)
    return adoption.adopt_spec(payload)


class _Server:
    def __init__(self, process: launcher.Launcher, requests: File, trainer: int) -> None:
        self._launcher, self._trainer = process, trainer
        self._requests = process.requests = Channel(requests)
        self._imports = _Imports()
        self._modules = 0
        self._files: list[offsets.OpenFile] = []
        self._obstacle: str | None = None
        self._interpreters = process.service = Interpreters(trainer)
        process.admit = self._admit

    def _admit(self, message: object) -> None:
        match message:
            case Prepare():
                self._requests.send(self._prepare(message))
            case Request():
                self._open(message)
            case _:
                raise TypeError(f"The launcher cannot act on {message!r}")

    def _prepare(self, message: Prepare) -> Prepared:
        # With a tracker of their own, the workers would unlink the user's SharedMemory.
        torch_internals.use_tracker(message.tracker.detach())
        warm_up()
        adoption.follow(message.environment)
        try:
            with torch_internals.importing_main():
                multiprocessing.spawn.prepare(message.main)
        except (Exception, SystemExit) as error:
            cause = error if isinstance(error, Exception) else RuntimeError(f"It called {error!r}")
            return Prepared(
                frozenset(), Failure.of(cause, "while importing the script for workers")
            )
        self._settle({})
        return Prepared(frozenset(vars(sys.modules["__main__"]) if message.main else ()), None)

    def _open(self, request: Request) -> None:
        control = Channel(request.control)
        os.chdir(request.payload.environment.folder)
        if self._imports.are_stale(request.modules):
            control.send(Stale())
            return
        adoption.follow(request.payload.environment)
        if adoption.import_missing(request.modules):
            self._settle(request.modules)
        elif not self._imports.knows(request.modules):
            self._imports.record(request.modules)
        found = self._imports.generators
        if unknown := [one for one in found if one not in request.verdicts]:
            control.send(Compare(unknown))
            return
        obstacle = self._obstacle or self._imports.doubt
        if not obstacle and (loose := [one for one in found if not request.verdicts[one]]):
            obstacle = f"the generator {loose[0].name} is not known to be seeded"
        group = self._spawning(control, request) if obstacle else self._forking(control, request)
        self._launcher.groups.append(group)
        control.send(Opened(obstacle))

    def _forking(self, control: Channel, request: Request) -> launcher.Group:
        payload = request.payload
        adopt = functools.partial(_adopt_in_fork, self._files, payload)
        work = functools.partial(startup.run_worker, adopt, self._trainer, os.getpid())
        files = [*payload.files, *payload.output, payload.blob.file]
        return launcher.ForkingGroup(control, work=work, files=files)

    def _spawning(self, control: Channel, request: Request) -> launcher.Group:
        seeded = frozenset(one.digest for one in self._imports.generators)
        return SpawningGroup(
            control, interpreters=self._interpreters, request=request, seeded=seeded
        )

    def _settle(self, wanted: Mapping[str, str | None]) -> None:
        """After the user's code has run here."""
        self._imports.record(wanted)
        self._files = offsets.record()
        self._launcher.claim_signals()
        forks.flush_output()
        self._obstacle = self._obstacle or fork_safety.obstacle()
        if not self._obstacle and len(sys.modules) > self._modules + _MANY_MODULES:
            self._modules = len(sys.modules)
            host.use_huge_pages()
        gc.freeze()


def main(requests: int, trainer: int) -> None:
    file = File.inherited(requests)
    finish_with(lambda: launcher.serve(trainer, lambda process: _Server(process, file, trainer)))
