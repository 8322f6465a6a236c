"""A spawned interpreter that is one worker after another. Runs in it; see `interpreters.py`."""

import contextlib
import weakref
from typing import Any

from stoker.fetch.spec import FetchSpec
from stoker.pools.process import adoption, startup
from stoker.pools.process.baseline import Baseline
from stoker.pools.process.control import Assign, Done, Import, Prepare, Ready, Restoring
from stoker.system import processes, signals
from stoker.system.memory import File
from stoker.system.termination import Terminated
from stoker.transport.channel import Channel


class _Interpreter:
    def __init__(self, file: File, trainer: int, launcher: int) -> None:
        self._channel, self._trainer, self._launcher = Channel(file), trainer, launcher
        self._modules: set[str] = set()
        self._baseline: Baseline | None = None

    def run(self) -> None:
        while not self._channel.ended:
            self._channel.wait(None)
            messages = self._channel.receive()
            while messages:
                if not self._obey(messages):
                    return

    def _obey(self, messages: list[Any]) -> bool:
        """Act on the first, without keeping it. False if this process is of no more use."""
        if type(messages[0]) is Prepare:
            self._channel.send(prepared := adoption.import_script(messages.pop(0)))
            return prepared.failure is None
        if type(messages[0]) is Import:
            self._import(messages.pop(0))
            self._channel.send(Ready(self._baseline.generators() if self._baseline else []))
            return True
        dataset = self._work(messages.pop(0))
        self._channel.send(Restoring())
        if not self._restore() or any(reference() is not None for reference in dataset):
            return False
        self._channel.send(Done())
        return True

    def _import(self, message: Import) -> None:
        adoption.follow(message.environment)
        if self._baseline is not None:
            self._baseline.reset_generators(message.seeded)
        if self._baseline is None or not self._modules.issuperset(message.modules):
            adoption.import_missing(message.modules)
            self._modules.update(message.modules)
            signals.set_for_idle_worker()
            self._baseline = None
            with contextlib.suppress(Exception):  # without one, it serves a single worker
                self._baseline = Baseline(self._modules)

    def _restore(self) -> bool:
        with contextlib.suppress(Exception):
            return self._baseline is not None and self._baseline.restore()
        return False

    def _work(self, message: Assign) -> list[weakref.ref[object]]:
        """Be a worker. The result tells whether anything still holds its dataset."""
        dataset = []

        def adopt_spec() -> FetchSpec:
            spec = adoption.adopt_spec(message.payload)
            with contextlib.suppress(TypeError):
                dataset.append(weakref.ref(spec.dataset))
            return spec

        startup.run_worker(adopt_spec, self._trainer, self._launcher, message.start)
        signals.stop_recording_stacks()
        return dataset


def main(file: File, trainer: int, launcher: int) -> None:
    with contextlib.suppress(Terminated):
        processes.die_with(launcher)
        signals.set_for_idle_worker()
        _Interpreter(file, trainer, launcher).run()
