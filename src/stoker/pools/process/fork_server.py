"""The trainer's side of the fork server: one long-lived process for all its loaders.

Runs in the trainer. The other side is `fork_server_main.py`, or `spawner.py` on platforms where
forking is unsafe.
"""

import atexit
import contextlib
import functools
import itertools
import logging
import multiprocessing
import multiprocessing.spawn
import os
import subprocess
import sys
import threading
from collections.abc import Iterable
from multiprocessing import resource_tracker

import torch

from stoker import ranks, torch_internals
from stoker.fetch.spec import FetchSpec, WorkerPayload
from stoker.introspect import exclusion
from stoker.pools.process import leading_imports, script
from stoker.pools.process.control import (
    Environment,
    Payload,
    Prepare,
    SessionOpened,
    SessionRequest,
)
from stoker.pools.process.leading_imports import Library
from stoker.pools.process.preloading import Refusal
from stoker.pools.process.session import Session
from stoker.pools.process.spawner import Spawner
from stoker.system import forks, limits, signals
from stoker.system.connections import Poller, connected_pair
from stoker.system.memory import File
from stoker.system.processes import can_fork_afresh, explaining_refusal
from stoker.transport import packing
from stoker.transport.channel import Channel

_PROGRAM = (
    "import sys; sys.path[:] = sys.argv[4:]; "
    "from stoker.pools.process.fork_server_main import main; main(*map(int, sys.argv[1:4]))"
)
_ATTEMPTS = 3
_WARMED = 4
_STANDBY_SHARE = 0.25  # a share of this rank's part of the free memory
logger = logging.getLogger("stoker")


class _Gone(Exception):
    """The launcher has died."""


def _inherited() -> tuple[object, ...]:
    """Return the settings that a launcher inherits once, when it starts."""
    variables = dict(os.environ)
    variables.pop("PYTEST_CURRENT_TEST", None)  # changes with every test, and affects nothing
    return variables, limits.inherited()


def _environment() -> Environment:
    return Environment(
        path=[entry for entry in sys.path if isinstance(entry, str)],
        argv=sys.argv,
        folder=os.getcwd(),
        start_method=multiprocessing.get_start_method(allow_none=True),
        sharing=torch.multiprocessing.get_sharing_strategy(),
        key=bytes(multiprocessing.current_process().authkey),
    )


def _start_server(requests: File) -> "subprocess.Popen[bytes]":
    python = [multiprocessing.spawn.get_executable(), *torch_internals.interpreter_flags()]
    descriptors = [requests.descriptor, resource_tracker.getfd() or 0]
    arguments = [*map(str, descriptors), str(os.getpid()), *_environment().path]
    # Block signals, or a Ctrl-C during the server's imports would print a second traceback.
    with signals.held(), contextlib.closing(requests):
        return subprocess.Popen(
            [*python, "-c", _PROGRAM, *arguments], stdin=subprocess.DEVNULL, pass_fds=descriptors
        )


class _Launcher:
    def __init__(self, *, forks: bool) -> None:
        self.inherited, self.has_served = _inherited(), False
        ours, theirs = connected_pair()
        self.requests = Channel(ours)
        self.process = _start_server(theirs) if forks else Spawner(theirs)

    def open(self, prepare: Prepare, payload: Payload) -> Channel | Refusal:
        """Return the control channel of a new group of workers, or why there cannot be one."""
        ours, theirs = connected_pair()
        control = Channel(ours)
        try:
            self.requests.post(SessionRequest(theirs, prepare, payload))
            refusal = self._answer(control).refusal
        except BaseException:
            control.close()
            raise
        finally:
            theirs.close()  # not earlier: macOS empties a socket whose only copy is in transit
        self.has_served |= refusal is None
        return refusal or control

    def _answer(self, channel: Channel) -> SessionOpened:
        poller = Poller()
        poller.watch(channel)
        while not (channel.ended or self.requests.ended):
            poller.watch(self.requests, writing=not self.requests.flush())
            poller.wait(None)
            for message in channel.receive():
                return message  # type: ignore[no-any-return]
            self.requests.receive()  # the only event on this channel is its end
        raise _Gone


class _Keeper:
    """Holds this process's launcher, and the replaced ones that still serve earlier loaders."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._current: _Launcher | None = None
        self._all: list[_Launcher] = []
        self._refused: set[Library | None] = set()

    def launcher(self) -> _Launcher:
        self._all = [one for one in self._all if one.process.poll() is None]
        current = self._current
        if current and (current.process.poll() is not None or current.inherited != _inherited()):
            self.retire()
        if self._current is None:
            with explaining_refusal(), signals.uninterrupted():
                self._current = _Launcher(forks=can_fork_afresh() and None not in self._refused)
                self._all.append(self._current)
                forks.register(self)
        return self._current

    def preparation(self, named: Iterable[str], workers: int) -> Prepare:
        """Return what to import ahead for a dataset whose pickle names these modules."""
        leading = leading_imports.find(script.current().statements, named)
        libraries = list(itertools.takewhile(lambda one: one not in self._refused, leading))
        has_standbys = isinstance(self.launcher().process, Spawner)
        room = _STANDBY_SHARE * limits.free_memory() / ranks.local_ranks() if has_standbys else 0
        return Prepare(_environment(), libraries, workers, int(room))

    def open(self, named: Iterable[str], workers: int, payload: Payload) -> Channel:
        """Return the control channel of a new group of workers."""
        while True:
            answer = self.launcher().open(self.preparation(named, workers), payload)
            if isinstance(answer, Channel):
                return answer
            self.retire()
            self._refused.add(answer.library)
            name = answer.library.module if answer.library else "torch"
            logger.info("Each worker imports %s for itself: its import %s.", name, answer.reason)

    def retire(self) -> None:
        current, self._current = self._current, None
        if current is not None:
            current.requests.close()
            if not current.has_served:  # otherwise it would finish its imports first
                current.process.kill()
                current.process.wait()

    def end_all(self) -> None:
        self.retire()
        for one in self._all:
            one.process.kill()
            one.process.wait()
        self._all = []

    def disown(self) -> None:
        for one in self._all:
            one.process.returncode = 0  # not this process's child
        self.lock, self._current, self._all = threading.RLock(), None, []


_keeper = _Keeper()
# Registered before the pools' exit handler, so that it runs after the workers have finished.
atexit.register(_keeper.end_all)


def warm() -> None:
    """Start the fork server in the background, so that the first epoch does not wait for it.

    It serves loaders that use spawn or forkserver. On Windows and macOS, this starts up to four
    standby interpreters instead. Nothing else changes.
    """
    if not torch_internals.is_importing_main():
        with _keeper.lock:
            prepare = _keeper.preparation((), min(_WARMED, limits.allowed_cores()))
            _keeper.launcher().requests.send(prepare)


def open_session(spec: FetchSpec, owner: object, workers: int) -> Session:
    if torch_internals.is_importing_main():
        raise RuntimeError(
            "The script iterates over a loader with workers outside its `if __name__ == "
            '"__main__":` block, so importing it for the workers would start workers again. '
            "Move that code under the guard."
        )
    forks.flush_output()
    main = script.current()
    with _keeper.lock:
        try:
            _keeper.launcher()  # starts while the dataset is being pickled
        except BaseException:
            _keeper.retire()
            raise
        excluded = exclusion.targets(spec.dataset, spec.exclude)
        roots = spec.roots() | {"worker_init_fn": spec.worker_init_fn}
        package = packing.pack(WorkerPayload.of(spec), roots, excluded, main.names)
        output = [File.output(1), File.output(2)]
        payload = Payload(_environment(), main.how, package.blob, package.files, output)
        session = Session(_open(package.modules, workers, payload), owner)
    session.kept = package.kept
    session.serialize = functools.partial(packing.serialize_code, main_names=main.names)
    return session


def _open(named: list[str], workers: int, payload: Payload) -> Channel:
    for _ in range(_ATTEMPTS):
        try:
            return _keeper.open(named, workers, payload)
        except _Gone:
            _keeper.retire()
        except BaseException:
            _keeper.retire()  # the launcher's answer may be half read
            raise
    raise RuntimeError(
        "The process that starts workers keeps exiting, most likely while importing a library that "
        "the script or the dataset uses. Its own error, if any, is above. Import the script in a "
        "fresh Python to see the cause."
    )
