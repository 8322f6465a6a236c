"""A launcher that is a thread of the trainer, and only spawns. Runs in the trainer.

It stands in for the fork server where nothing may be forked. There a process of its own would only
make the first epoch wait for a second import of torch.
"""

import os
import subprocess
import threading

from stoker.pools.process.control import Expect, Opened, Prepare, Prepared, Request, Stale
from stoker.pools.process.interpreters import Interpreters, SpawningGroup
from stoker.pools.process.launcher import Launcher
from stoker.pools.process.stamps import Stamps
from stoker.system.memory import File
from stoker.transport.channel import Channel


class Spawner:
    """To its keeper, it is what `subprocess.Popen` is for the fork server."""

    returncode: int | None = None

    def __init__(self, requests: File) -> None:
        self._launcher, self._stamps = Launcher(None), Stamps()
        self._requests = self._launcher.requests = Channel(requests)
        self._interpreters = self._launcher.service = Interpreters(os.getpid())
        self._launcher.admit = self._admit
        self._is_prepared = False
        self._stamps.record({})
        self._thread = threading.Thread(target=self._run, name="stoker-launcher", daemon=True)
        self._thread.start()

    def _run(self) -> None:
        try:
            self._launcher.run()
        finally:
            self._interpreters.kill_all()
            for group in self._launcher.groups:
                group.control.close()
            self._requests.close()
            self.returncode = 0

    def _admit(self, message: object) -> None:
        match message:
            case Prepare():
                self._interpreters.prepare_each(message, self._tell_first)
            case Expect(workers):
                self._interpreters.spawn_up_to(workers)
            case Request():
                self._open(message)
            case _:
                raise TypeError(f"The launcher cannot act on {message!r}")

    def _tell_first(self, prepared: Prepared | None) -> None:
        if self._is_prepared:
            return
        self._is_prepared = True
        if prepared is None:
            self._requests.stop_sending()
        else:
            self._requests.send(prepared)

    def _open(self, request: Request) -> None:
        control = Channel(request.control)
        if self._stamps.are_stale(request.modules):
            control.send(Stale())
            return
        self._stamps.record(request.modules)
        group = SpawningGroup(control, interpreters=self._interpreters, request=request)
        self._launcher.groups.append(group)
        control.send(Opened(None))

    def poll(self) -> int | None:
        return self.returncode

    def wait(self, timeout: float | None = None) -> None:
        self._thread.join(timeout)
        if timeout is not None and self._thread.is_alive():
            raise subprocess.TimeoutExpired(self._thread.name, timeout)

    def kill(self) -> None:
        self._launcher.give_up()
