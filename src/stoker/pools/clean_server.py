"""The clean launcher: a fresh interpreter that imports what workers need, and then only forks.

Runs in the launcher, but for `_after_fork` and `_adopt_job`, which run in each worker.
"""

import contextlib
import functools
import gc
import importlib
import multiprocessing
import multiprocessing.spawn
import os
import site
import sys
import sysconfig
import threading
from collections.abc import Callable, Mapping

import numpy.random  # noqa: F401  (NumPy defers this import, and every worker needs it)
import torch

from stoker import forks, torch_internals
from stoker.fetch.failure import Failure
from stoker.fetch.job import Job
from stoker.pools import imported, launcher, luggage, offsets, startup
from stoker.pools.control import Opened, Prepare, Prepared, Request, Stale, Surroundings
from stoker.pools.heap import use_huge_pages
from stoker.pools.rehearsal import rehearse
from stoker.snapshot import packing
from stoker.transport.channel import Channel
from stoker.transport.memory import File
from stoker.transport.oneoff import Crate

_MANY_MODULES = 100


class _Imports:
    """The files behind this process's modules, to tell when a fresh import would differ."""

    def __init__(self) -> None:
        self._installed = (sysconfig.get_path("stdlib"), *site.getsitepackages())
        self._known: set[str] = set()
        self._stamps: dict[str, object] = {}
        self.unseeded: list[imported.Name] = []

    def record(self, wanted: Mapping[str, str | None]) -> None:
        # Installed packages have thousands of files, so only those named by a job are watched.
        for name in (sys.modules.keys() - self._known) | wanted.keys():
            path = _file_of(name)
            if path and (name in wanted or not path.startswith(self._installed)):
                self._stamps.setdefault(path, _stamp(path))
                self.unseeded += imported.unseeded(name, path)
        self._known = set(sys.modules)

    def are_stale(self, wanted: Mapping[str, str | None]) -> bool:
        moved = any(
            path and os.path.realpath(here) != os.path.realpath(path)
            for name, path in wanted.items()
            if (here := _file_of(name)) and here != path
        )
        return moved or any(_stamp(path) != stamp for path, stamp in self._stamps.items())


def _file_of(name: str) -> str | None:
    path = getattr(sys.modules.get(name), "__dict__", {}).get("__file__")
    return path if isinstance(path, str) else None


def _stamp(path: str) -> object:
    with contextlib.suppress(OSError):
        status = os.stat(path)
        return status.st_mtime_ns, status.st_size
    return None


def _follow(surroundings: Surroundings) -> None:
    if sys.path != surroundings.path or os.getcwd() != surroundings.folder:
        importlib.invalidate_caches()
    sys.path[:], sys.argv = surroundings.path, surroundings.argv
    multiprocessing.current_process().authkey = surroundings.key
    torch.multiprocessing.set_sharing_strategy(surroundings.sharing)


def _after_fork(
    files: list[offsets.OpenFile], names: list[imported.Name], adopt: Callable[[], Job]
) -> Job:
    offsets.reopen(files)
    imported.reseed(names)
    return adopt()


def _adopt_job(surroundings: Surroundings, crate: Crate, files: list[File], out: list[File]) -> Job:
    for descriptor, file in enumerate(out, 1):
        os.dup2(file.descriptor, descriptor)
    os.chdir(surroundings.folder)
    _follow(surroundings)
    multiprocessing.set_start_method(surroundings.start_method, force=True)
    return luggage.unpack(packing.unpack(crate, files))


class _Server:
    def __init__(self, process: launcher.Launcher, door: File, trainer: int) -> None:
        self._launcher, self._trainer = process, trainer
        self._door = process.door = Channel(door)
        self._imports = _Imports()
        self._modules = 0
        self._files: list[offsets.OpenFile] = []
        process.admit = self._admit

    def _admit(self, message: object) -> None:
        match message:
            case Prepare():
                self._door.send(self._prepare(message))
            case Request():
                self._open(message)
            case _:
                raise TypeError(f"The launcher cannot act on {message!r}")

    def _prepare(self, message: Prepare) -> Prepared:
        # With a tracker of their own, the workers would unlink the user's SharedMemory.
        torch_internals.use_tracker(message.tracker.detach())
        rehearse()
        os.chdir(message.surroundings.folder)
        _follow(message.surroundings)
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
        os.chdir(request.surroundings.folder)
        if self._imports.are_stale(request.modules):
            control.send(Stale())
            return
        _follow(request.surroundings)
        if missing := request.modules.keys() - sys.modules.keys():
            importlib.invalidate_caches()
            for name in sorted(missing):
                with contextlib.suppress(Exception):  # each worker meets it again, and reports it
                    importlib.import_module(name)
            self._settle(request.modules)
        adopt = functools.partial(
            _adopt_job, request.surroundings, request.crate, request.files, request.output
        )
        unsafe = threading.active_count() > 1 or torch.cuda.is_initialized()
        if not unsafe:
            adopt = functools.partial(_after_fork, self._files, self._imports.unseeded, adopt)
        work = functools.partial(startup.run_worker, adopt, self._trainer, os.getpid())
        files = [*request.files, *request.output, request.crate.file]
        crew = launcher.Crew(control, work, files, method="spawn" if unsafe else "fork")
        self._launcher.crews.append(crew)
        control.send(Opened())

    def _settle(self, wanted: Mapping[str, str | None]) -> None:
        """After the user's code has run here."""
        if len(sys.modules) > self._modules + _MANY_MODULES:
            self._modules = len(sys.modules)
            use_huge_pages()
        self._imports.record(wanted)
        self._files = offsets.record()
        self._launcher.claim_signals()
        forks.flush_output()
        gc.freeze()


def main(door: int, trainer: int) -> None:
    os.set_inheritable(door, False)
    launcher.serve(trainer, lambda process: _Server(process, File(door), trainer))
