"""The fork server: a fresh interpreter that imports what workers need, and then starts them.

It forks them where that is the same as a spawn, and spawns them otherwise. Runs in the launcher.
"""

import functools
import gc
import os
import sys
from collections.abc import Mapping

import numpy.random  # noqa: F401  (NumPy defers this import, and every worker needs it)

from stoker import torch_internals
from stoker.fetch.spec import FetchSpec
from stoker.pools.process import adoption, fork_safety, imported, launcher, startup
from stoker.pools.process.control import Compare, Opened, Payload, Prepare, Prepared, Request, Stale
from stoker.pools.process.interpreters import Interpreters, SpawningGroup
from stoker.pools.process.stamps import Stamps
from stoker.pools.process.warm_up import warm_up
from stoker.system import forks, host, offsets
from stoker.system.memory import File
from stoker.system.processes import finish_with
from stoker.transport.channel import Channel

_MANY_MODULES = 100


class _Imports(Stamps):
    """Also the generators that the modules hold."""

    def __init__(self) -> None:
        super().__init__()
        self.generators: list[imported.GeneratorState] = []
        self.doubt: str | None = None

    def record(self, wanted: Mapping[str, str | None]) -> None:
        super().record(wanted)
        try:
            self.generators = list(imported.find_generators(self.named))
        except Exception as error:
            self.doubt = f"the search of the modules for generators failed with {error!r}"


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
        assert message.tracker is not None
        torch_internals.use_tracker(message.tracker.detach())
        warm_up()
        if (prepared := adoption.import_script(message)).failure is None:
            self._settle({})
        return prepared

    def _open(self, request: Request) -> None:
        control = Channel(request.control)
        os.chdir(request.payload.environment.folder)
        if self._imports.are_stale(request.modules):
            control.send(Stale())
            return
        adoption.follow(request.payload.environment)
        if adoption.import_missing(request.modules):
            self._settle(request.modules)
        elif not self._imports.named.issuperset(request.modules):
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
        self._interpreters.witness(os.getpid(), self._imports.generators)
        return SpawningGroup(control, interpreters=self._interpreters, request=request)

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
