"""The worker loop. Runs in the worker.

Under the static schedule it loads its tasks in the order given. Under the dynamic one it works on
the earliest batch that it can, its own or another worker's.
"""

import bisect
import contextlib
import operator
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from stoker.fetch.interface import Batch, Emptied, Pipeline, Samples, Task, name_samples
from stoker.fetch.progress import BATCH, NOTHING, POSITION, SENDING, STOP, Progress, Stopped
from stoker.fetch.spec import FetchSpec
from stoker.fetch.stacking import Allocator, Stacker
from stoker.introspect.weight import weigh
from stoker.metrics import Meter, clock
from stoker.system import host
from stoker.transport.buffers import BufferPool, Returned
from stoker.transport.channel import Channel
from stoker.transport.codec import serialize, size_of, unpack_indices
from stoker.worker import stealing
from stoker.worker.claims import Claims
from stoker.worker.failure import Failure, advice_for
from stoker.worker.footprint import Footprint
from stoker.worker.loading import Loading
from stoker.worker.protocol import (
    AllSkipped,
    Epoch,
    Failed,
    Load,
    Loaded,
    LoadPiece,
    PiecesLoaded,
    Proceed,
    Relay,
    Setup,
    StreamEnded,
    TooBig,
    ranges_between,
)

IDLE_SECONDS = 5.0
"""The time without work after which a worker releases its free buffers."""

_LISTEN_SECONDS = 0.002  # between polls of the channel, while pieces or batches are quick
_EARLY_REPORTS = 4  # sent between pieces, so that the tuner need not wait for whole batches
_NO_SAMPLES = Samples((), ())  # for a piece that came as one with its neighbour
_UNSENDABLE = (
    "The batch could not be pickled for the trainer. Return tensors, arrays and plain data from "
    "the dataset and collate_fn, or set num_workers=0."
)


def _task_of(load: Load) -> Task:
    indices = unpack_indices(load.indices)
    return Task(load.batch, indices, ranges_between(load.bounds), load.avoid, load.singly)


@dataclass(slots=True, eq=False)
class Owned:
    """A batch that this worker will collate. A piece is one of its task's ranges, by number."""

    load: Load
    todo: list[int]
    task: Task | None = None
    allocator: Allocator | None = None
    pieces: dict[int, Samples] = field(default_factory=dict)
    errors: dict[int, tuple[Exception, int]] = field(default_factory=dict)
    handed_back: set[int] = field(default_factory=set)
    paused: bool = False
    weighed: bool = False

    @property
    def is_decided(self) -> bool:
        """Whether every piece is here, or every piece before the first that failed."""
        if not self.errors:
            return len(self.pieces) >= len(self.load.bounds) - 1
        return all(piece in self.pieces for piece in range(min(self.errors)))


class Worker:
    """Receives tasks from the trainer, loads them, and sends back the batches."""

    def __init__(self, setup: Setup, channel: Channel, progress: Progress) -> None:
        self._dynamic, self._channel, self._progress = setup.dynamic, channel, progress
        self._loading = Loading(setup, channel.send)
        self._buffers = BufferPool(channel.send)
        self._stacker = Stacker(self._buffers.empty, promotes=setup.dynamic)
        self._footprint = Footprint(setup.worker)
        self._meter = Meter(host.seconds_queued, whole_process=True)
        self._inbox: deque[Any] = deque()
        self._owned: list[Owned] = []
        self._stolen: list[LoadPiece] = []
        self._epoch = self._newest_epoch = self._last_size = 0
        self._ended = False

    def run(self, adopt_spec: Callable[[], FetchSpec], messages: list[Any]) -> None:
        self._take(messages)
        self._loading.prepare(adopt_spec, self._stacker)
        self._progress[POSITION], listen_at = NOTHING, 0.0
        while True:
            while self._inbox and self._note(self._inbox[0]):
                self._inbox.popleft()
            if not (worked := self._work()) or clock() > listen_at:
                self._listen(wait=not worked)
                listen_at = clock() + _LISTEN_SECONDS

    def _listen(self, *, wait: bool) -> None:
        channel = self._channel
        patience = 0 if not wait else IDLE_SECONDS if self._buffers.has_idle else None
        if channel.wait(patience):
            self._take(channel.receive())
        elif patience:
            self._buffers.trim()
        if channel.ended or self._progress[STOP]:
            raise Stopped

    def _take(self, messages: list[Any]) -> None:
        for message in messages:
            if type(message) is Returned:
                self._buffers.take_back(*message)
                continue
            if type(message) is Epoch:
                self._newest_epoch = message.number
            self._inbox.append(message)

    def _note(self, message: Any) -> bool:
        """Act on a message. Return False if it has to wait for the tasks before it."""
        match message:
            case Load():
                owned = Owned(message, list(range(len(message.bounds) - 1)))
                if self._dynamic:
                    bisect.insort(self._owned, owned, key=operator.attrgetter("load.batch"))
                elif not self._ended:
                    self._owned.append(owned)
            case LoadPiece():
                self._stolen.append(message)
            case Epoch() if self._owned and not self._dynamic:
                return False
            case Epoch():
                self._owned.clear()
                self._stolen.clear()
                self._epoch, self._ended = message.number, False
                self._last_size = self._last_size or message.batch_bytes
                self._loading.begin(message, self._progress, self._meter)
            case Relay() | Proceed():  # it may come after the batch was finished
                for owned in (x for x in self._owned if x.load.batch == message.batch):
                    if isinstance(message, Relay):
                        self._accept(owned, message)
                    else:
                        owned.paused = False
            case _:
                raise TypeError(f"A worker cannot act on {message!r}")
        return True

    def _work(self) -> bool:
        """Work on the earliest batch that can advance, and return whether there was one."""
        stolen = min(self._stolen, key=lambda one: one.load.batch) if self._stolen else None
        for owned in self._owned:
            if stolen is not None and stolen.load.batch < owned.load.batch:
                break
            if owned.paused and not self._dynamic:
                # A batch that is due and had to be sent again may wait behind this one.
                blocks = any(other.load.batch < owned.load.batch for other in self._owned)
                owned.paused = self._epoch == self._newest_epoch and not blocks
            if not owned.paused and (owned.todo or owned.is_decided):
                self._advance(owned)
                return True
            if owned.paused and (owned.pieces or not self._dynamic):
                break  # another batch's samples must not come between its own
        if stolen is not None:
            self._load_stolen(stolen.load)
        return stolen is not None

    def _advance(self, owned: Owned) -> None:
        load, pipeline = owned.load, self._loading.pipeline
        self._progress[BATCH], self._progress[POSITION] = load.batch, NOTHING
        self._meter.resume()
        if pipeline is not None:
            until = clock() + _LISTEN_SECONDS
            while not self._pauses(owned) and owned.todo:
                self._read_piece(owned, pipeline)
                if clock() > until:
                    break
            if owned.paused or not owned.is_decided:
                self._progress[BATCH] = NOTHING
                if self._dynamic and self._meter.reports < _EARLY_REPORTS and self._meter.due:
                    self._channel.send(self._meter.report())
                return
        answer = self._finish(owned, pipeline)
        self._owned.remove(owned)
        if self._ended:
            self._owned.clear()
        self._send(answer)

    def _pauses(self, owned: Owned) -> bool:
        """Whether the batch would break the memory bound, going by what is known so far."""
        load = owned.load
        if load.allowance and not owned.weighed and (self._last_size or owned.pieces):
            owned.weighed = True
            if not self._last_size:
                read = [sample for piece in owned.pieces.values() for sample in piece.values]
                self._last_size = weigh(read) * load.bounds[-1] // max(1, len(read))
            if self._last_size > load.allowance and self._epoch == self._newest_epoch:
                owned.paused = True
                self._channel.send(TooBig(self._epoch, load.batch, self._last_size))
        return owned.paused

    def _open(self, owned: Owned) -> Task:
        if owned.task is None:
            owned.task = _task_of(owned.load)
            # Rows take the whole batch's memory at once, which a pause would come too late for.
            if owned.weighed or not owned.load.allowance or not owned.load.bounds:
                owned.allocator = Allocator(self._stacker)
        return owned.task

    def _read_piece(self, owned: Owned, pipeline: Pipeline) -> None:
        piece = owned.todo.pop(0)
        is_contested = self._dynamic and self._loading.may_steal and piece not in owned.handed_back
        if piece in owned.pieces or (owned.errors and piece > min(owned.errors)):
            return
        if is_contested and not Claims(self._progress, self._epoch, owned.load.batch).begin(piece):
            return
        try:
            task = self._open(owned)
            owned.pieces[piece] = pipeline.read(task, task.ranges[piece], owned.allocator)
        except Exception as error:
            owned.errors[piece] = error, self._progress[POSITION]
        if self._loading.is_probing:
            self._loading.probe(collated=False)

    def _collated(self, owned: Owned, pipeline: Pipeline) -> Batch:
        task = self._open(owned)
        allocator, owned.allocator = owned.allocator, None
        if owned.errors:
            error, self._progress[POSITION] = owned.errors[min(owned.errors)]
            raise error
        if not task.ranges:
            pipeline.anticipate(self._coming(owned))
            return pipeline.run(task, allocator)
        parts = [owned.pieces.pop(piece) for piece in range(len(task.ranges))]
        return pipeline.collate(task, parts, allocator)

    def _coming(self, owned: Owned) -> Iterator[Task]:
        with contextlib.suppress(Exception):  # it is met again at that batch's turn
            for other in self._owned[self._owned.index(owned) :]:
                if other.paused or (other is not owned and other.load.batch <= owned.load.batch):
                    return
                yield other.task or _task_of(other.load)

    def _finish(self, owned: Owned, pipeline: Pipeline | None) -> tuple[Any, ...] | None:
        loading, number, advice = self._loading, owned.load.batch, ""
        if pipeline is None:
            assert loading.failure is not None
            return Failed(self._epoch, number, loading.failure)
        try:
            value, skips, cursor = self._collated(owned, pipeline)
            if self._epoch != self._newest_epoch:
                return None
            self._progress[POSITION], advice, started = SENDING, _UNSENDABLE, clock()
            serialized, advice = serialize(value), ""
            del value
            self._last_size = size_of(serialized)
            content = self._buffers.lend(serialized)
            self._meter.send += clock() - started
            return Loaded(self._epoch, number, content, self._last_size, skips, cursor)
        except Emptied as emptied:
            return AllSkipped(self._epoch, number, emptied.skips)
        except Exception as error:
            if loading.spec.stream and isinstance(error, StopIteration):
                self._ended = True
                return StreamEnded(self._epoch)
            advice, position = advice or advice_for(error), self._progress[POSITION]
            if owned.task is not None and not loading.spec.stream:
                samples = name_samples(owned.task.indices, loading.spec.batched, position)
                advice = f"It happened on {samples}. {advice}".strip()
            return Failed(self._epoch, number, Failure.of(error, loading.where, advice))
        finally:
            owned.errors.clear()  # their tracebacks hold the samples
            if loading.is_probing:
                loading.probe(collated=True)

    def _send(self, answer: tuple[Any, ...] | None) -> None:
        """Send the answer, with any reports that are due."""
        if answer is not None:
            self._channel.post(answer)
        if self._meter.due:
            self._channel.post(self._meter.report())
        self._channel.flush(block=True)
        self._progress[BATCH] = self._progress[POSITION] = NOTHING
        if clock() > self._footprint.due_at and (usage := self._footprint.measure()):
            self._channel.post(usage)

    def _load_stolen(self, load: Load) -> None:
        """Load a run of consecutive stolen pieces, and send their samples to the trainer.

        If anything fails, the owner loads the pieces itself, and reports the error in order.
        """
        loading = self._loading
        asked = {one.piece: one for one in self._stolen if one.load.batch == load.batch}
        pieces = [min(asked)]
        while pieces[-1] + 1 in asked and not loading.is_probing:
            pieces.append(pieces[-1] + 1)
        for piece in pieces:
            self._stolen.remove(asked[piece])
        blob, loaded = None, False
        self._progress[BATCH], self._progress[POSITION] = load.batch, NOTHING
        self._meter.resume()
        with contextlib.suppress(Exception):
            if loading.pipeline is not None and loading.may_steal:
                part = range(load.bounds[pieces[0]], load.bounds[pieces[-1] + 1])
                samples = loading.pipeline.read(_task_of(load), part, None)
                if loading.is_probing:
                    loading.probe(collated=False)
                self._progress[POSITION], loaded, started = SENDING, True, clock()
                blob = stealing.pack(samples)
                self._meter.send += clock() - started
        self._send(PiecesLoaded(self._epoch, load.batch, pieces, blob, loaded and blob is None))

    def _accept(self, owned: Owned, relay: Relay) -> None:
        missing = [at for at in relay.pieces if at not in owned.pieces and at not in owned.errors]
        if relay.blob is not None and missing == relay.pieces and self._loading.may_steal:
            with contextlib.suppress(Exception):
                samples = stealing.unpack(relay.blob)
                if owned.allocator is not None:
                    owned.allocator.place_stolen(samples.values, owned.load.bounds[missing[0]])
                owned.pieces |= dict.fromkeys(missing, _NO_SAMPLES) | {missing[0]: samples}
                return
        owned.handed_back.update(missing)
        owned.todo = sorted({*owned.todo, *missing})
