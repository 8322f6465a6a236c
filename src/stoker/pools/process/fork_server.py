"""The fork server, as the trainer sees it: one long-lived process for all its loaders.

Runs in the trainer. `fork_server_main.py` is the other side, or `spawner.py` where nothing may be
forked.
"""

import atexit
import contextlib
import functools
import multiprocessing
import multiprocessing.spawn
import os
import subprocess
import sys
import threading
from multiprocessing import resource_tracker
from typing import Any

import torch

from stoker import torch_internals
from stoker.fetch.spec import FetchSpec, WorkerPayload
from stoker.introspect import exclusion
from stoker.pools.process import imported, script
from stoker.pools.process.control import (
    Compare,
    Environment,
    Expect,
    Opened,
    Payload,
    Prepare,
    Prepared,
    Request,
)
from stoker.pools.process.session import Session
from stoker.pools.process.spawner import Spawner
from stoker.system import forks, limits, signals
from stoker.system.connections import Poller, connected_pair
from stoker.system.memory import File
from stoker.system.processes import can_fork_afresh, explaining_refusal
from stoker.transport import packing
from stoker.transport.channel import Channel
from stoker.warn import StokerWarning, warn_user

_PROGRAM = (
    "import sys; requests, trainer, *sys.path[:] = sys.argv[1:]; "
    "from stoker.pools.process.fork_server_main import main; main(int(requests), int(trainer))"
)
_ATTEMPTS = 3
_WARMED = 4
_PARTING_SECONDS = 2.0
_explained: set[str] = set()


class _Gone(Exception):
    """The launcher has died, or has to be replaced."""


def _conditions() -> tuple[Any, ...]:
    """What a launcher takes in at its start, and cannot follow afterwards."""
    environment = dict(os.environ)
    environment.pop("PYTEST_CURRENT_TEST", None)  # changes with every test, and steers nothing
    return environment, script.importable_main()


def _environment() -> Environment:
    return Environment(
        path=[entry for entry in sys.path if isinstance(entry, str)],
        argv=sys.argv,
        folder=os.getcwd(),
        start_method=multiprocessing.get_start_method(allow_none=True),
        sharing=torch.multiprocessing.get_sharing_strategy(),
        key=bytes(multiprocessing.current_process().authkey),
    )


def _setup(spec: FetchSpec) -> str:
    """What the workers may do to their process for good: a function, and then what it holds."""
    init: Any = spec.worker_init_fn
    while isinstance(init, functools.partial):
        init = init.func
    name = "dynamic" if spec.dynamic else ""
    if init is None:
        return name
    named = init if hasattr(init, "__qualname__") else type(init)
    code = getattr(init, "__code__", None)
    held = [*imported.values_in(spec.worker_init_fn)]
    return f"{name} {named.__module__} {named.__qualname__} {hash(code)}\n{hash(repr(held))}"


def _start_server(requests: File, path: list[str]) -> "subprocess.Popen[bytes]":
    python = [multiprocessing.spawn.get_executable(), *torch_internals.interpreter_flags()]
    arguments = [str(requests.descriptor), str(os.getpid()), *path]
    # Otherwise a Ctrl-C during its imports would print a second traceback.
    with signals.held(), contextlib.closing(requests):
        return subprocess.Popen(
            [*python, "-c", _PROGRAM, *arguments],
            stdin=subprocess.DEVNULL,
            pass_fds=[requests.descriptor],
        )


class _Launcher:
    def __init__(self) -> None:
        self.conditions = _conditions()
        self._main_names: frozenset[str] | None = None
        self._verdicts: dict[imported.GeneratorState, bool] = {}
        self.has_served = False
        self.obstacle: str | None = None
        ours, theirs = connected_pair()
        self.requests = Channel(ours)
        environment, tracker = _environment(), None
        self.process: subprocess.Popen[bytes] | Spawner
        if can_fork_afresh():
            tracker = File.duplicate(resource_tracker.getfd() or 0)
            self.process = _start_server(theirs, environment.path)
        else:
            self.process = Spawner(theirs)
        self.requests.post(Prepare(environment, self.conditions[1], tracker))
        self.requests.flush()

    def expect(self, workers: int) -> None:
        if isinstance(self.process, Spawner):
            self.requests.send(Expect(workers))

    def main_names(self) -> frozenset[str]:
        """The names that the script's top level defined there. Waits for the launcher's start."""
        if self._main_names is None:
            prepared: Prepared = self._answer(self.requests)
            if prepared.failure is not None:
                raise prepared.failure.exception()
            self._main_names = prepared.main_names
        return self._main_names

    def open(self, spec: FetchSpec, owner: object) -> Session:
        names = self.main_names()
        excluded = exclusion.targets(spec.dataset, spec.exclude)
        roots = spec.roots() | {"worker_init_fn": spec.worker_init_fn}
        package = packing.pack(WorkerPayload.of(spec), roots, excluded, names)
        output = [File.output(1), File.output(2)]
        payload = Payload(_environment(), package.blob, package.files, output)
        while True:
            ours, theirs = connected_pair()
            control = Channel(ours)
            try:
                self.requests.send(
                    Request(theirs, package.modules, payload, _setup(spec), self._verdicts)
                )
                answer = self._answer(control)
            except BaseException:
                control.close()
                raise
            finally:
                theirs.close()  # only now: macOS empties a socket that is only in transit
            if type(answer) is Opened:
                break
            if type(answer) is not Compare:
                raise _Gone
            self._verdicts |= imported.are_seeded(answer.states)
        self.has_served, self.obstacle = True, answer.obstacle
        session = Session(control, owner)
        session.kept = package.kept
        session.serialize = functools.partial(packing.serialize_code, main_names=names)
        return session

    def _answer(self, channel: Channel) -> Any:
        poller = Poller()
        poller.watch(channel)
        while not (channel.ended or self.requests.ended):
            poller.watch(self.requests, writing=not self.requests.flush())
            poller.wait(None)
            for message in channel.receive():
                return message
            if channel is not self.requests:
                self.requests.receive()  # nothing more comes there but its end
        raise _Gone


class _Keeper:
    """Holds this process's launcher, and the replaced ones that still serve earlier loaders."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._current: _Launcher | None = None
        self._all: list[_Launcher] = []

    def launcher(self) -> _Launcher:
        self._all = [one for one in self._all if one.process.poll() is None]
        current = self._current
        if current and (current.process.poll() is not None or current.conditions != _conditions()):
            self.retire()
        if self._current is None:
            with explaining_refusal(), signals.uninterrupted():
                self._current = _Launcher()
                self._all.append(self._current)
                forks.register(self)
        return self._current

    def retire(self) -> None:
        current, self._current = self._current, None
        if current is not None:
            current.requests.close()
            if not current.has_served:  # it would first finish its imports
                current.process.kill()
                current.process.wait()

    def end_all(self) -> None:
        self.retire()
        for one in self._all:
            if one.obstacle:  # it ends and reaps its interpreters first
                with contextlib.suppress(subprocess.TimeoutExpired):
                    one.process.wait(_PARTING_SECONDS)
            one.process.kill()
            one.process.wait()
        self._all = []

    def disown(self) -> None:
        for one in self._all:
            one.process.returncode = 0  # not this process's child
        self.lock, self._current, self._all = threading.RLock(), None, []


_keeper = _Keeper()
# Registered before the pools' handler, so it runs after that has let the workers finish.
atexit.register(_keeper.end_all)


def warm() -> None:
    """Start the fork server in the background, so that the first epoch does not wait for it.

    It serves loaders that use spawn or forkserver. On Windows and macOS, this starts up to four
    interpreters instead. Nothing else changes.
    """
    if not torch_internals.is_importing_main():
        with _keeper.lock:
            _keeper.launcher().expect(min(_WARMED, limits.allowed_cores()))


def open_session(spec: FetchSpec, owner: object, workers: int) -> Session:
    if torch_internals.is_importing_main():
        raise RuntimeError(
            "The script iterates over a loader with workers outside its `if __name__ == "
            '"__main__":` block, so importing it for the workers would start workers again. '
            "Move that code under the guard."
        )
    forks.flush_output()
    session, obstacle = _open(spec, owner, workers)
    try:
        if obstacle and obstacle not in _explained:
            _explained.add(obstacle)
            warn_user(
                f"Workers are spawned instead of forked from a clean process, because {obstacle}. "
                "Their first start takes seconds, and the interpreters are then kept for later "
                "epochs and loaders. To start faster, seed the generators of your modules, and "
                'move work with threads or a GPU under `if __name__ == "__main__":`.',
                StokerWarning,
            )
    except BaseException:
        session.stop()
        session.finish(wait=True)
        raise
    return session


def _open(spec: FetchSpec, owner: object, workers: int) -> tuple[Session, str | None]:
    with _keeper.lock:
        for _ in range(_ATTEMPTS):
            try:
                launcher = _keeper.launcher()
                launcher.expect(workers)
                return launcher.open(spec, owner), launcher.obstacle
            except _Gone:
                _keeper.retire()
            except packing.Unsendable:
                raise
            except BaseException:
                _keeper.retire()  # its answer may be half read
                raise
    raise RuntimeError(
        "The process that starts workers keeps exiting, most likely while importing the script or "
        "the dataset's module. Its own error, if any, is above. Import that module in a fresh "
        "Python to see the cause."
    )
