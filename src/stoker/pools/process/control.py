"""The messages between the trainer and a launcher. Used on both sides."""

from typing import NamedTuple

from stoker.pools.process.leading_imports import Library
from stoker.pools.process.preloading import Refusal, Stamps
from stoker.system.memory import File
from stoker.transport.channel import message
from stoker.transport.shared_blob import SharedBlob

# Messages between the trainer and the fork server, on the server's request channel.


class Environment(NamedTuple):
    """The settings that a worker takes from the trainer, as it would under spawn."""

    path: list[str]
    argv: list[str]
    folder: str
    start_method: str | None
    sharing: str
    key: bytes


@message
class Prepare(NamedTuple):
    """Tells the launcher, which tells each standby, to import libraries ahead of the workers."""

    environment: Environment
    libraries: list[Library]
    workers: int
    """The number of standbys wanted, on platforms where workers are not forked."""
    room: int
    """The memory that the standbys may use together, in bytes."""


class Payload(NamedTuple):
    """Everything that a worker needs to rebuild its spec."""

    environment: Environment
    script: dict[str, str]
    """The argument to `multiprocessing.spawn.prepare`. Empty if the script must not be imported."""
    blob: SharedBlob
    files: list[File]
    output: list[File]


@message
class SessionRequest(NamedTuple):
    """Asks the launcher to serve a group of workers on the channel `control`."""

    control: File
    prepare: Prepare
    payload: Payload


@message
class SessionOpened(NamedTuple):
    """The launcher's first message on `control`: it is ready for `Start`, or must be replaced."""

    refusal: Refusal | None


# Messages between the trainer and a launcher, about one group. The trainer ends the workers by
# closing its side of this channel, and the launcher closes the other side once it has reaped them
# all.


@message
class Start(NamedTuple):
    """Asks the launcher to start a worker. Dropped if the channel closes before its turn."""

    serial: int
    channel: File
    status_page: File


@message
class Terminate(NamedTuple):
    """Asks the launcher to end a worker, by force if necessary."""

    serial: int


@message
class Started(NamedTuple):
    """The launcher's report that a worker has started."""

    serial: int
    pid: int


@message
class NotStarted(NamedTuple):
    """The launcher's report that the system refused to start a worker."""

    serial: int
    reason: str


@message
class Exited(NamedTuple):
    """The launcher's report that a worker has exited, and so will write nothing more."""

    serial: int
    exitcode: int


# Messages between a launcher and a spawned interpreter. A standby first gets `Prepare`.


@message
class Ready(NamedTuple):
    """A standby's report that its imports are done."""

    refusal: Refusal | None
    stamps: Stamps


@message
class Assign(NamedTuple):
    """Tells a spawned interpreter to become a worker."""

    start: Start
    payload: Payload
