"""The messages between the trainer and a launcher. Both sides."""

from typing import NamedTuple

from stoker.pools.process.leading_imports import Library
from stoker.pools.process.preloading import Refusal, Stamps
from stoker.system.memory import File
from stoker.transport.channel import message
from stoker.transport.shared_blob import SharedBlob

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
    """To the launcher, and from it to a standby: import these libraries ahead of the workers."""

    environment: Environment
    libraries: list[Library]
    workers: int
    """How many standbys are wanted, where workers are not forked."""
    room: int
    """How many bytes those may take together."""


class Payload(NamedTuple):
    """What each worker makes its spec from."""

    environment: Environment
    script: dict[str, str]
    """How `multiprocessing.spawn.prepare` imports the script. Empty if it must not."""
    blob: SharedBlob
    files: list[File]
    output: list[File]


@message
class SessionRequest(NamedTuple):
    """To the launcher: serve a group on `control`."""

    control: File
    prepare: Prepare
    payload: Payload


@message
class SessionOpened(NamedTuple):
    """From the launcher, first on `control`: it is ready for `Start`, or must be replaced."""

    refusal: Refusal | None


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


# Launcher and a spawned interpreter. A standby first gets `Prepare`.


@message
class Ready(NamedTuple):
    """From a standby: its imports are done."""

    refusal: Refusal | None
    stamps: Stamps


@message
class Assign(NamedTuple):
    """To the interpreter: be this worker."""

    start: Start
    payload: Payload
