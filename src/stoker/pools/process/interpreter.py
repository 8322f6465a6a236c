"""The main function of a spawned interpreter, which may wait as a standby before it is a worker."""

import atexit
import contextlib

from stoker.fetch.spec import FetchSpec
from stoker.pools.process import adoption, ending, startup
from stoker.pools.process.control import Assign, Prepare, Ready
from stoker.pools.process.preloading import Preloader
from stoker.system import processes, signals
from stoker.system.memory import File
from stoker.system.termination import Terminated
from stoker.transport.channel import Channel


def main(file: File, trainer: int) -> None:
    line = Channel(file)
    atexit.register(ending.release_dataset)
    with contextlib.suppress(Terminated):
        processes.die_with(trainer)
        signals.set_for_idle_worker()
        preloader = Preloader()
        while not line.ended:
            line.wait(None)
            for message in line.receive():
                if type(message) is Prepare:
                    adoption.follow(message.environment)
                    line.send(Ready(preloader.load(message.libraries), preloader.stamps))
                else:
                    _work(message, line, trainer)


def _work(message: Assign, line: Channel, trainer: int) -> None:
    def adopt_spec() -> FetchSpec:
        with contextlib.closing(line):  # closing tells the launcher that the imports are done
            return adoption.adopt_spec(message.payload)

    startup.run_worker(adopt_spec, trainer, trainer, message.start)
    line.close()
