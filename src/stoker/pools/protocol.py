"""Every message between the trainer, its launcher and its workers.

The three about buffers are in `transport/buffers.py`.
"""

from typing import NamedTuple

from stoker.fetch.failure import Failure
from stoker.transport.channel import message
from stoker.transport.codec import Indices, Parcel
from stoker.transport.memory import File

# Trainer and launcher. The trainer ends the workers by closing its side of this channel, and the
# launcher closes the other side once it has reaped them all.


@message
class Start(NamedTuple):
    """To the launcher: fork a worker. Dropped if the channel closes before its turn."""

    serial: int
    channel: File
    board: File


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
    """From the launcher: the worker is reaped, so it has written all that it ever will."""

    serial: int
    exitcode: int


# Trainer and worker.


@message
class Setup(NamedTuple):
    """To a worker, first of all: who it is."""

    worker: int
    workers: int
    base_seed: int


@message
class Epoch(NamedTuple):
    """To a worker: the tasks that follow belong to this epoch.

    Earlier tasks are still loaded, as under torch, since they advance the worker's random streams.
    """

    number: int


@message
class Load(NamedTuple):
    """To a worker: load this batch, and answer with `Loaded`, `Failed` or `StreamEnded`."""

    batch: int
    indices: Indices


@message
class Loaded(NamedTuple):
    """From a worker: the batch is written, and the trainer now owns its buffers."""

    epoch: int
    batch: int
    parcel: Parcel


@message
class Failed(NamedTuple):
    """From a worker: raise this at the batch's turn."""

    epoch: int
    batch: int
    failure: Failure


@message
class StreamEnded(NamedTuple):
    """From a worker: its stream is over, and it will answer no other task of this epoch."""

    epoch: int
