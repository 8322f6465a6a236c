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

# A worker may send these at any time, and `Traits` if `worker_init_fn` may have changed them.
for report in Work, Usage, ProbeReport, Traits:
    message(report)


@message
class Setup(NamedTuple):
    """The first message to a worker, which gives its number and seed."""

    worker: int
    workers: int
    base_seed: int
    dynamic: bool
    probes: bool
    """Whether this worker watches the dataset's first reads."""


@message
class Epoch(NamedTuple):
    """Tells a worker that the tasks that follow belong to this epoch.

    The dynamic schedule drops earlier tasks. The static one still loads them, as torch does, since
    they advance the worker's random streams.
    """

    number: int
    base_seed: int
    start: Cursor
    """The position at which the worker's stream continues."""
    batch_bytes: int
    """The expected size of a batch, for a worker that has loaded none, or 0 if it is unknown."""


@message
class Load(NamedTuple):
    """Gives a worker a batch. The answer is `Loaded`, `AllSkipped`, `Failed` or `StreamEnded`."""

    batch: int
    indices: Indices
    bounds: tuple[int, ...]
    """The start of each of the task's ranges, and the end of the last."""
    allowance: int
    """The size above which the worker answers `TooBig` first, or 0 for no limit."""
    avoid: tuple[int, ...]
    singly: bool


@functools.lru_cache(256)
def ranges_between(bounds: tuple[int, ...]) -> tuple[range, ...]:
    return tuple(itertools.starmap(range, itertools.pairwise(bounds)))


@message
class Loaded(NamedTuple):
    """Tells the trainer that the batch is written, and that it now owns the buffers."""

    epoch: int
    batch: int
    content: SerializedBatch
    size: int
    skips: Skips
    cursor: Cursor | None


@message
class AllSkipped(NamedTuple):
    """Tells the trainer that no sample was left to collate."""

    epoch: int
    batch: int
    skips: Skips


@message
class Failed(NamedTuple):
    """Gives the trainer an error to raise at the batch's turn."""

    epoch: int
    batch: int
    failure: Failure


@message
class StreamEnded(NamedTuple):
    """Tells the trainer that a worker's stream is over, so it answers no more of this epoch."""

    epoch: int


@message
class TooBig(NamedTuple):
    """Tells the trainer that a batch would take about `size` bytes, and waits for `Proceed`."""

    epoch: int
    batch: int
    size: int


@message
class Proceed(NamedTuple):
    """Tells a worker that there is room for the batch now."""

    batch: int


# Work stealing. Workers have no channels between them, so the trainer relays.


@message
class LoadPiece(NamedTuple):
    """Asks a thief to load one piece of another worker's batch, and to answer `PiecesLoaded`."""

    load: Load
    piece: int


@message
class PiecesLoaded(NamedTuple):
    """A thief's samples of consecutive pieces. The blob is None if loading or pickling failed."""

    epoch: int
    batch: int
    pieces: list[int]
    blob: SharedBlob | None
    unsendable: bool


@message
class Relay(NamedTuple):
    """Passes a thief's samples to the owner. If there are none, the owner loads the pieces."""

    batch: int
    pieces: list[int]
    blob: SharedBlob | None
