"""A spawned interpreter that is one worker after another. Runs in it; see `interpreters.py`."""

import contextlib
import faulthandler
import os
import signal
import weakref

from stoker import torch_internals
from stoker.fetch.progress import Stopped
from stoker.fetch.spec import Job
from stoker.pools.process import adoption, startup
from stoker.pools.process.baseline import Baseline
from stoker.pools.process.control import Assign, Done, Import, Ready
from stoker.pools.process.status_page import STACK_SIGNAL
from stoker.system import signals
from stoker.system.memory import File
from stoker.transport.channel import Channel


class _Interpreter:
    def __init__(self, line: File, trainer: int, launcher: int) -> None:
        self._line, self._trainer, self._launcher = Channel(line), trainer, launcher
        self._modules: set[str] = set()
        self._baseline: Baseline | None = None

    def run(self) -> None:
        while not self._line.ended:
            self._line.wait(None)
            messages = self._line.receive()
            while messages:
                if type(messages[0]) is Import:
                    self._import(messages.pop(0))
                    self._line.send(Ready())
                    continue
                seeded = messages[0].seeded
                dataset = self._work(messages.pop(0))
                if not self._restore(seeded) or any(
                    reference() is not None for reference in dataset
                ):
                    return
                self._line.send(Done())

    def _import(self, message: Import) -> None:
        adoption.follow(message.surroundings)
        if self._baseline is None or not self._modules.issuperset(message.modules):
            adoption.import_missing(message.modules)
            self._modules.update(message.modules)
            signal.signal(signal.SIGINT, signals.overlook)
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            torch_internals.mask_signals(signal.SIG_SETMASK, ())
            self._baseline = None
            with contextlib.suppress(Exception):  # without one, it serves a single worker
                self._baseline = Baseline(self._modules)

    def _restore(self, seeded: frozenset[str]) -> bool:
        with contextlib.suppress(Exception):
            return self._baseline is not None and self._baseline.restore(seeded)
        return False

    def _work(self, message: Assign) -> list[weakref.ref[object]]:
        """Be a worker. The result tells whether anything still holds its dataset."""
        dataset = []

        def adopt_job() -> Job:
            job = adoption.adopt_job(message.payload)
            with contextlib.suppress(TypeError):
                dataset.append(weakref.ref(job.dataset))
            return job

        startup.run_worker(adopt_job, self._trainer, self._launcher, message.start)
        faulthandler.disable()
        faulthandler.unregister(STACK_SIGNAL)
        return dataset


def main(line: File, trainer: int, launcher: int) -> None:
    os.set_inheritable(line.descriptor, False)
    with contextlib.suppress(Stopped):
        startup.die_with(launcher)
        _Interpreter(line, trainer, launcher).run()
