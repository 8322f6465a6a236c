"""A launcher that is a thread of the trainer, and only spawns. Runs in the trainer.

This replaces the fork server on platforms where forking is unsafe. A separate process would only
make the first epoch wait for a second import of torch.
"""

import threading

from stoker.pools.process.control import Prepare, SessionOpened, SessionRequest
from stoker.pools.process.launcher import Launcher
from stoker.pools.process.standbys import SpawningGroup, Standbys
from stoker.system.memory import File
from stoker.transport.channel import Channel


class Spawner:
    """Runs the launcher on a thread, with the interface of the fork server's `Popen`."""

    returncode: int | None = None

    def __init__(self, requests: File) -> None:
        self._launcher = Launcher(None)
        self._requests = self._launcher.requests = Channel(requests)
        self._standbys = self._launcher.service = Standbys()
        self._launcher.admit = self._admit
        self._thread = threading.Thread(target=self._run, name="stoker-launcher", daemon=True)
        self._thread.start()

    def _run(self) -> None:
        try:
            self._launcher.run()
        finally:
            self._standbys.close()
            for group in self._launcher.groups:
                for child in group.children.values():
                    child.process.kill()
                group.control.close()
            self._requests.close()
            self.returncode = 0

    def _admit(self, message: object) -> None:
        match message:
            case Prepare():
                self._standbys.prepare(message)
                self._standbys.fill()
            case SessionRequest(control, prepare, payload):
                channel = Channel(control)
                if (refusal := self._standbys.prepare(prepare)) is None:
                    group = SpawningGroup(channel, standbys=self._standbys, payload=payload)
                    self._launcher.groups.append(group)
                channel.send(SessionOpened(refusal))
            case _:
                raise TypeError(f"The launcher cannot act on {message!r}")

    def poll(self) -> int | None:
        return self.returncode

    def wait(self) -> None:
        self._thread.join()

    def kill(self) -> None:
        self._launcher.give_up()
