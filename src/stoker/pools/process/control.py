"""The messages between the trainer and a launcher. Both sides."""

from typing import NamedTuple

from stoker.pools.process.imported import GeneratorState
from stoker.system.memory import File
from stoker.transport.channel import message
from stoker.transport.shared_blob import SharedBlob
from stoker.worker.failure import Failure

# Trainer and fork server, on the server's request channel.


class Environment(NamedTuple):
    """What a worker takes over from the trainer, as it would under spawn."""

    path: list[str]
    argv: list[str]
    folder: str
    start_method: str | None
    sharing: str
    key: bytes


@message
class Prepare(NamedTuple):
    """To the launcher, once: import the script, if `main` says how."""

    environment: Environment
    main: dict[str, str]
    tracker: File | None
    """None for an interpreter that multiprocessing has given the trainer's."""


@message
class Expect(NamedTuple):
    """To a launcher that only spawns: this many workers will be asked for, so begin."""

    workers: int


@message
class Prepared(NamedTuple):
    """From the launcher: what the script's top level defined there, or how it failed."""

    main_names: frozenset[str]
    failure: Failure | None


class Payload(NamedTuple):
    """What each worker makes its spec from."""

    environment: Environment
    blob: SharedBlob
    files: list[File]
    output: list[File]


@message
class Request(NamedTuple):
    """To the launcher: import these modules and serve a group on `control`."""

    control: File
    modules: dict[str, str | None]
    payload: Payload
    setup: str
    """Names what the workers do to their process before they load. Empty if nothing."""
    verdicts: dict[GeneratorState, bool]
    """The answers to every `Compare` so far: whether each generator is seeded."""


@message
class Opened(NamedTuple):
    """From the launcher, first on `control`: it is ready for `Start`."""

    obstacle: str | None
    """Why it will spawn the workers, if it cannot fork them."""


@message
class Compare(NamedTuple):
    """From the launcher, instead of `Opened`: ask again, with a verdict on these generators."""

    states: list[GeneratorState]


@message
class Stale(NamedTuple):
    """From the launcher, instead of `Opened`: a file that it imported has changed."""


# Trainer and launcher, about one group. The trainer ends the workers by closing its side of this
# channel, and the launcher closes the other side once it has reaped them all.


@message
class Start(NamedTuple):
    """To the launcher: start a worker. Dropped if the channel closes before its turn."""

    serial: int
    channel: File
    status_page: File


@message
class Terminate(NamedTuple):
    """To the launcher: end this worker, by force if it does not go."""

    serial: int


@message
class Started(NamedTuple):
    """From the launcher."""

    serial: int
    pid: int


@message
class NotStarted(NamedTuple):
    """From the launcher: the system refused the fork."""

    serial: int
    reason: str


@message
class Exited(NamedTuple):
    """From the launcher: the worker has ended, so it has written all that it ever will."""

    serial: int
    exitcode: int


# Launcher and a spawned interpreter, which may first get `Prepare`.


@message
class Import(NamedTuple):
    """To the interpreter, before each `Assign`."""

    environment: Environment
    modules: list[str]
    seeded: frozenset[str]
    """The digests that other imports gave their generators. One that matches here is seeded."""


@message
class Ready(NamedTuple):
    """From the interpreter: the answer to one `Import`."""

    generators: list[GeneratorState]


@message
class Assign(NamedTuple):
    """To the interpreter: be this worker."""

    start: Start
    payload: Payload


@message
class Restoring(NamedTuple):
    """From the interpreter: the worker has ended, so there is no need to end the process."""


@message
class Done(NamedTuple):
    """From the interpreter: the worker has ended, and left nothing behind."""
