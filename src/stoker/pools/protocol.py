"""Every message between the trainer, its launcher and its workers.

The three about buffers are in `transport/buffers.py`.
"""

from typing import NamedTuple

from stoker.fetch.failure import Failure
from stoker.transport.codec import Parcel
from stoker.transport.memory import File

# Trainer and launcher. The trainer ends the workers by closing its side of this channel, and the
# launcher closes the other side once it has reaped them all.


class Start(NamedTuple):
    """To the launcher: fork a worker. Dropped if the channel closes before its turn."""

    serial: int
    channel: File
    board: File


class Terminate(NamedTuple):
    """To the launcher: end this worker, by force if it does not go."""

    serial: int


class Started(NamedTuple):
    """From the launcher."""

    serial: int
    pid: int


class NotStarted(NamedTuple):
    """From the launcher: the system refused the fork."""

    serial: int
    reason: str


class Exited(NamedTuple):
    """From the launcher: the worker is reaped, so it has written all that it ever will."""

    serial: int
    exitcode: int


# Trainer and worker.


class Setup(NamedTuple):
    """To a worker, first of all: who it is."""

    worker: int
    count: int
    base_seed: int


class Epoch(NamedTuple):
    """To a worker: the tasks that follow belong to this epoch.

    Earlier tasks are still loaded, as under torch, since they advance the worker's random streams.
    """

    number: int


class Load(NamedTuple):
    """To a worker: load this batch, and answer with `Loaded`, `Failed` or `StreamEnded`."""

    batch: int
    indices: Parcel


class Loaded(NamedTuple):
    """From a worker: the batch is written, and the trainer now owns its buffers."""

    epoch: int
    batch: int
    parcel: Parcel


class Failed(NamedTuple):
    """From a worker: raise this at the batch's turn."""

    epoch: int
    batch: int
    failure: Failure


class StreamEnded(NamedTuple):
    """From a worker: its stream is over, and it will answer no other task of this epoch."""

    epoch: int
