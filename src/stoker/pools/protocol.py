"""Every message between the trainer, its launcher and its workers.

The three about buffers are in `transport/buffers.py`, and a worker's reports are `Work` in
`fetch/meter.py`, `Findings` in `fetch/probe.py` and `Usage` in `footprint.py`.
"""

from typing import Any, NamedTuple

from stoker.fetch.failure import Failure
from stoker.fetch.reader import Skips
from stoker.plan.state import Bookmark
from stoker.snapshot.changes import Patch
from stoker.transport.channel import message
from stoker.transport.codec import Indices, Parcel
from stoker.transport.memory import File
from stoker.transport.oneoff import Crate

# Trainer and clean launcher, on the launcher's door.


class Surroundings(NamedTuple):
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

    surroundings: Surroundings
    main: dict[str, str]
    tracker: File


@message
class Prepared(NamedTuple):
    """From the launcher: what the script's top level defined there, or how it failed."""

    main_names: frozenset[str]
    failure: Failure | None


@message
class Request(NamedTuple):
    """To the launcher: import these modules and serve a crew on `control`."""

    control: File
    surroundings: Surroundings
    modules: dict[str, str | None]
    crate: Crate
    files: list[File]
    output: list[File]


@message
class Opened(NamedTuple):
    """From the launcher, first on `control`: it is ready for `Start`."""


@message
class Stale(NamedTuple):
    """From the launcher, instead of `Opened`: a file that it imported has changed."""


# Trainer and launcher, about one crew. The trainer ends the workers by closing its side of this
# channel, and the launcher closes the other side once it has reaped them all.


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
    patches: list[Patch]
    start: Bookmark
    """Where its stream goes on."""
    batch_bytes: int
    """What to expect of a batch, for a worker that has loaded none. 0 if that is not known."""


@message
class Load(NamedTuple):
    """To a worker: own this batch. It answers `Loaded`, `AllSkipped`, `Failed` or `StreamEnded`."""

    batch: int
    indices: Indices
    pieces: int
    allowance: int
    """If the batch would be bigger than this, answer `TooBig` first. 0 sets no limit."""
    avoid: tuple[int, ...]
    singly: bool


@message
class Loaded(NamedTuple):
    """From a worker: the batch is written, and the trainer now owns its buffers."""

    epoch: int
    batch: int
    parcel: Parcel
    size: int
    note: Any
    """The samples that were skipped, or for a stream its bookmark, if one was taken."""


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


# Several workers on one batch. Workers have no channels between them, so the trainer relays.


@message
class Help(NamedTuple):
    """To a helper: load one piece of another worker's batch, and answer with `Helped`."""

    task: Load
    piece: int


@message
class Helped(NamedTuple):
    """From a helper: the samples of pieces in a row, or None if loading or pickling failed."""

    epoch: int
    batch: int
    pieces: list[int]
    crate: Crate | None
    unsendable: bool


@message
class Relay(NamedTuple):
    """To the owner: a helper's samples. Without them, it loads the pieces itself."""

    batch: int
    pieces: list[int]
    crate: Crate | None
