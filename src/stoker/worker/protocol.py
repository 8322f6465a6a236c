"""The messages between the trainer and its workers.

Only the three about buffers are elsewhere, in `transport/buffers.py`: the engine never sees them.
"""

import functools
import itertools
from typing import NamedTuple

from stoker.fetch.interface import Skips, Traits
from stoker.fetch.probe import ProbeReport
from stoker.metrics import Usage, Work
from stoker.plan.state import Cursor
from stoker.transport.channel import message
from stoker.transport.codec import Indices, SerializedBatch
from stoker.transport.shared_blob import SharedBlob
from stoker.worker.failure import Failure

# From a worker, at any time. It sends `Traits` if `worker_init_fn` may have changed them.
for report in Work, Usage, ProbeReport, Traits:
    message(report)


@message
class Setup(NamedTuple):
    """To a worker, first of all: who it is."""

    worker: int
    workers: int
    base_seed: int
    dynamic: bool
    probes: bool
    """Whether it is the one that watches the dataset's first reads."""


@message
class Epoch(NamedTuple):
    """To a worker: the tasks that follow belong to this epoch.

    The dynamic schedule drops earlier tasks. The static one still loads them, as torch does, since
    they advance the worker's random streams.
    """

    number: int
    base_seed: int
    start: Cursor
    """Where its stream goes on."""
    batch_bytes: int
    """What to expect of a batch, for a worker that has loaded none. 0 if that is not known."""


@message
class Load(NamedTuple):
    """To a worker: own this batch. It answers `Loaded`, `AllSkipped`, `Failed` or `StreamEnded`."""

    batch: int
    indices: Indices
    bounds: tuple[int, ...]
    """Where each of the task's ranges starts, and where the last ends."""
    allowance: int
    """If the batch would be bigger than this, answer `TooBig` first. 0 sets no limit."""
    avoid: tuple[int, ...]
    singly: bool


@functools.lru_cache(256)
def ranges_between(bounds: tuple[int, ...]) -> tuple[range, ...]:
    return tuple(itertools.starmap(range, itertools.pairwise(bounds)))


@message
class Loaded(NamedTuple):
    """From a worker: the batch is written, and the trainer now owns its buffers."""

    epoch: int
    batch: int
    content: SerializedBatch
    size: int
    skips: Skips
    cursor: Cursor | None


@message
class AllSkipped(NamedTuple):
    """From a worker: no sample was left to collate."""

    epoch: int
    batch: int
    skips: Skips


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


@message
class TooBig(NamedTuple):
    """From a worker: the batch would take about this many bytes, so it waits for `Proceed`."""

    epoch: int
    batch: int
    size: int


@message
class Proceed(NamedTuple):
    """To a worker: there is room for that batch now."""

    batch: int


# Work stealing. Workers have no channels between them, so the trainer relays.


@message
class LoadPiece(NamedTuple):
    """To a thief: load one piece of another worker's batch, and answer with `PiecesLoaded`."""

    load: Load
    piece: int


@message
class PiecesLoaded(NamedTuple):
    """From a thief: the samples of pieces in a row, or None if loading or pickling failed."""

    epoch: int
    batch: int
    pieces: list[int]
    blob: SharedBlob | None
    unsendable: bool


@message
class Relay(NamedTuple):
    """To the owner: a thief's samples. Without them, it loads the pieces itself."""

    batch: int
    pieces: list[int]
    blob: SharedBlob | None
