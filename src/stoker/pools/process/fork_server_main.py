"""The fork server: a new interpreter that imports libraries, and forks a worker on request.

None of the user's code runs here. Each fork imports that for itself, as a spawned worker does.
"""

import functools
import gc
import os
import sys

from stoker import torch_internals
from stoker.fetch.spec import FetchSpec
from stoker.pools.process import adoption, ending, launcher, startup
from stoker.pools.process.control import Payload, Prepare, SessionOpened, SessionRequest
from stoker.pools.process.fork_safety import ForkSafety
from stoker.pools.process.preloading import Preloader, Refusal
from stoker.system import forks, host
from stoker.system.memory import File
from stoker.system.own_exit import ForkWithOwnExit
from stoker.system.processes import finish_with
from stoker.transport.channel import Channel

_MANY_MODULES = 100


class _Server:
    def __init__(self, process: launcher.Launcher, requests: File, trainer: int) -> None:
        self._launcher, self._trainer = process, trainer
        process.requests, process.admit = Channel(requests), self._admit
        self._safety = ForkSafety()
        self._obstacle = self._safety.obstacle()
        self._preloader = Preloader(lambda: self._safety.obstacle())
        self._modules = self._modules_when_packed = 0

    def _admit(self, message: object) -> None:
        match message:
            case Prepare():
                self._prepare(message)
            case SessionRequest(control, prepare, payload):
                channel = Channel(control)
                if (refusal := self._prepare(prepare)) is None:
                    self._launcher.groups.append(self._group(channel, payload))
                channel.send(SessionOpened(refusal))
            case _:
                raise TypeError(f"The launcher cannot act on {message!r}")

    def _prepare(self, message: Prepare) -> Refusal | None:
        if self._obstacle:
            return Refusal(None, self._obstacle)
        adoption.follow(message.environment)
        if not self._preloader.has(message.libraries):
            self._safety = ForkSafety()  # what is open now belongs to the server's groups
        refusal = self._preloader.load(message.libraries)
        if len(sys.modules) != self._modules:
            self._settle()
        return refusal

    def _settle(self) -> None:
        """Get ready to fork again after an import."""
        self._modules = len(sys.modules)
        self._launcher.claim_signals()
        forks.flush_output()
        torch_internals.keep_finalizers_from_forks()
        if self._modules > self._modules_when_packed + _MANY_MODULES:
            self._modules_when_packed = self._modules
            host.use_huge_pages()
        gc.freeze()

    def _group(self, control: Channel, payload: Payload) -> launcher.Group:
        def adopt_spec() -> FetchSpec:
            gc.freeze()  # from here on, the collector lists only the worker's own objects
            self._preloader.reseed()
            return adoption.adopt_spec(payload)

        return launcher.ForkingGroup(
            control,
            work=functools.partial(startup.run_worker, adopt_spec, self._trainer, os.getpid()),
            files=[*payload.files, *payload.output, payload.blob.file],
            process_class=_Worker,
        )


class _Worker(ForkWithOwnExit):
    exit = staticmethod(ending.end)


def main(requests: int, tracker: int, trainer: int) -> None:
    # With a tracker of their own, the workers would unlink the user's SharedMemory.
    torch_internals.use_tracker(File.inherited(tracker).detach())
    file = File.inherited(requests)
    finish_with(lambda: launcher.serve(trainer, lambda process: _Server(process, file, trainer)))
