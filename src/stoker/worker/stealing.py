"""A worker under the dynamic schedule: it always works on the earliest batch that it can.

Runs in the worker.
"""

import contextlib
import functools
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from stoker.compiler.effects.analysis import is_stateless
from stoker.fetch.map_style import MapFetcher
from stoker.fetch.meter import clock
from stoker.fetch.probe import StateProbe
from stoker.fetch.progress import BATCH, NOTHING, POSITION, SENDING
from stoker.fetch.reader import Piece
from stoker.fetch.rows import Rows
from stoker.fetch.spec import Request
from stoker.introspect.weight import weigh
from stoker.plan import keys
from stoker.transport.codec import Serializer
from stoker.transport.shared_blob import SharedBlob
from stoker.worker.claims import Claims
from stoker.worker.loop import Worker, request_for
from stoker.worker.protocol import Epoch, Help, Helped, Load, Proceed, Relay, TooBig

_LISTEN_SECONDS = 0.002  # between looks at the channel, while pieces or batches are quick
_EARLY_REPORTS = 4  # sent between pieces, so that the tuner need not wait for whole batches
_NO_SAMPLES = Piece((), [])  # for a piece that was read as one with its neighbour


class _RelaySerializer(Serializer):
    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is object or (issubclass(kind, np.ndarray) and kind is not np.ndarray):
            raise TypeError("its identity or its attributes would be lost on the way")
        if issubclass(kind, torch.Tensor) and (vars(value) or value.requires_grad):
            raise TypeError("its attributes or its gradient would be lost on the way")
        return super().reducer_override(value)


@dataclass
class Owned:
    """A batch that this worker will collate."""

    task: Load
    todo: list[int]
    count: int
    claims: Claims
    pieces: dict[int, Piece] = field(default_factory=dict)
    errors: dict[int, tuple[Exception, int]] = field(default_factory=dict)
    paused: bool = False
    weighed: bool = False
    handed_back: set[int] = field(default_factory=set)
    request: Request | None = None
    rows: Rows | None = None

    def claim(self, piece: int) -> bool:
        """Whether it is this worker's to load."""
        return piece not in self.pieces and (piece in self.handed_back or self.claims.begin(piece))

    def estimate(self) -> int:
        """The batch's bytes, going by the pieces that are here."""
        return sum(map(weigh, self.pieces.values())) * self.count // len(self.pieces)

    @property
    def is_decided(self) -> bool:
        """Whether every piece is here, or every piece before the first that failed."""
        if not self.errors:
            return len(self.pieces) == self.count
        return all(piece in self.pieces for piece in range(min(self.errors)))


class SharingWorker(Worker):
    _fetcher: MapFetcher | None

    def run(self) -> None:
        self._owned: dict[int, Owned] = {}
        self._favours: list[Help] = []
        self._probe: StateProbe | None = None
        self._probed = not self._setup.probes
        # The trainer has judged the dataset as it was before `worker_init_fn`.
        self._shares = self._broken is None and (
            self._spec.worker_init_fn is None or is_stateless(self._spec.dataset)
        )
        listen_at = 0.0
        while True:
            while self._inbox:
                self._note(self._inbox.popleft())
            if not (worked := self._work()) or clock() > listen_at:
                self._listen(wait=not worked)
                listen_at = clock() + _LISTEN_SECONDS

    def _note(self, message: Any) -> None:
        owned = self._owned.get(getattr(message, "batch", NOTHING))
        match message:
            case Load():
                claims = Claims(self._progress, self._epoch, message.batch)
                self._owned[message.batch] = Owned(
                    message, list(range(message.pieces)), message.pieces, claims
                )
                if not self._shares:
                    self._owned[message.batch].handed_back.update(range(message.pieces))
            case Help():
                self._favours.append(message)
            case Epoch():
                self._owned.clear()
                self._favours.clear()
                self._begin(message)
                self._start_probe()
            case Relay() | Proceed() if owned is None:
                pass  # it came after the batch was finished
            case Relay(_, pieces, blob) if owned:
                self._accept(owned, pieces, blob)
            case Proceed() if owned:
                owned.paused = False
            case _:
                raise TypeError(f"A worker cannot act on {message!r}")

    def _start_probe(self) -> None:
        fetcher, self._probe = self._fetcher, None
        if not self._probed and self._unready is None and fetcher and not fetcher.gatherer:
            with contextlib.suppress(Exception):
                self._probe = StateProbe(self._spec, fetcher.owned)

    def _accept(self, owned: Owned, pieces: list[int], blob: SharedBlob | None) -> None:
        missing = [at for at in pieces if at not in owned.pieces and at not in owned.errors]
        if blob is not None and missing == pieces:
            with contextlib.suppress(Exception):
                samples, skips = blob.open()
                if owned.rows is not None and owned.request is not None:
                    start, _ = keys.cut(len(owned.request.indices))[pieces[0]]
                    samples = owned.rows.place_relayed(samples, start)
                owned.pieces |= dict.fromkeys(pieces, _NO_SAMPLES)
                owned.pieces[pieces[0]] = Piece(samples, skips)
                return
        owned.handed_back.update(missing)
        owned.todo = sorted({*owned.todo, *missing})

    def _work(self) -> bool:
        """Do the most urgent thing, if there is any."""
        favour = min(self._favours, key=lambda one: one.task.batch) if self._favours else None
        for number in sorted(self._owned):
            owned = self._owned[number]
            if favour is not None and favour.task.batch < number:
                break
            if not owned.paused and (owned.todo or owned.is_decided):
                self._advance(owned)
                return True
            if owned.paused and owned.pieces:
                break  # another batch's samples must not come between its own
        if favour is not None:
            self._help(favour.task)
        return favour is not None

    def _advance(self, owned: Owned) -> None:
        fetcher, number = self._fetcher, owned.task.batch
        if fetcher is None or self._unready or fetcher.gatherer:
            del self._owned[number]
            self._answer(owned.task, lambda request: fetcher and fetcher.fetch(request))
            return
        until = clock() + _LISTEN_SECONDS
        self._progress[BATCH] = number
        self._meter.resume()
        if fetcher.reader.is_concurrent and not self._pauses(owned):
            tasks = [
                x.task for at, x in self._owned.items() if at >= number and x.todo and not x.paused
            ]
            with contextlib.suppress(Exception):  # it is met again at that batch's turn
                fetcher.reader.anticipate(map(request_for, tasks))
        while owned.todo and not owned.errors and not self._pauses(owned):
            self._read_own(owned, fetcher, until)
            if owned.todo and clock() > until:
                break
        if owned.errors:
            first = min(owned.errors)
            owned.todo = [piece for piece in owned.todo if piece < first]
            if owned.todo:
                self._read_own(owned, fetcher, 0.0)
        if owned.is_decided:
            del self._owned[number]
            self._answer(owned.task, functools.partial(self._collate, owned, fetcher))
        else:
            self._progress[BATCH] = NOTHING
            if self._meter.reports < _EARLY_REPORTS and self._meter.due:
                self._channel.send(self._meter.report())

    def _pauses(self, owned: Owned) -> bool:
        """Whether the batch would break the memory bound, going by what is known so far."""
        task = owned.task
        if task.allowance and not owned.weighed and (self._last_size or owned.pieces):
            owned.weighed = True
            size = self._last_size or owned.estimate()
            self._last_size = size  # so that later batches are judged without reading any of them
            if size > task.allowance:
                owned.paused = True
                self._channel.send(TooBig(self._epoch, task.batch, size))
        return owned.paused

    def _read_own(self, owned: Owned, fetcher: MapFetcher, until: float) -> None:
        """The next piece, and until that time those that follow it."""
        first = last = owned.todo.pop(0)
        if not owned.claim(first):
            return
        may_pause = owned.task.allowance and not owned.weighed
        if may_pause or self._probe is not None:
            until = 0.0  # each piece is weighed or watched by itself

        def goes_on(piece: int) -> bool:
            nonlocal last
            if owned.count == 1:
                return True  # the task is the whole batch, however that is cut for its seeds
            todo = owned.todo
            if todo and todo[0] == piece and clock() < until and owned.claim(todo.pop(0)):
                owned.pieces[last], last = _NO_SAMPLES, piece
            return last == piece

        try:
            if owned.request is None:
                owned.request = request_for(owned.task)
                # Rows take the whole batch's memory at once, which a pause would come too late for.
                owned.rows = None if may_pause else fetcher.rows(owned.request)
            owned.pieces[last] = self._read(fetcher, owned.request, first, owned.rows, goes_on)
        except Exception as error:
            owned.errors[last] = error, self._progress[POSITION]

    def _read(self, fetcher: MapFetcher, *what: Any) -> Piece:
        if self._probe is None:
            return fetcher.read(*what)
        result = fetcher.read(*what)
        self._look(collated=False)
        return result

    def _look(self, *, collated: bool) -> None:
        if (probe := self._probe) is not None:
            with contextlib.suppress(Exception):
                if report := probe.after(collated=collated):
                    self._channel.send(report)
            if probe.done:
                self._probe, self._probed = None, True

    def _collate(self, owned: Owned, fetcher: MapFetcher, request: Request) -> Any:
        if owned.errors:
            error, self._progress[POSITION] = owned.errors[min(owned.errors)]
            raise error
        pieces = [owned.pieces.pop(at) for at in range(owned.count)]
        pieces = [piece for piece in pieces if piece is not _NO_SAMPLES]
        rows, owned.rows = owned.rows, None
        batch = fetcher.collate(request, pieces, rows)
        self._look(collated=True)
        return batch

    def _help(self, task: Load) -> None:
        """Load a run of the pieces that were asked for.

        Whatever goes wrong, the owner loads them itself, and reports any error in turn.
        """
        asked = {one.piece: one for one in self._favours if one.task.batch == task.batch}
        pieces = [min(asked)]
        while pieces[-1] + 1 in asked and self._probe is None:
            pieces.append(pieces[-1] + 1)
        for piece in pieces:
            self._favours.remove(asked[piece])
        blob, loaded = None, not self._shares
        self._progress[BATCH], self._progress[POSITION] = task.batch, NOTHING
        self._meter.resume()
        with contextlib.suppress(Exception):
            if (
                self._fetcher
                and self._unready is None
                and self._shares
                and not self._fetcher.gatherer
            ):
                what = request_for(task), pieces[0], None, pieces.__contains__
                read = self._read(self._fetcher, *what)
                self._progress[POSITION], loaded, started = SENDING, True, clock()
                blob = SharedBlob.of(_RelaySerializer().serialize(tuple(read)))
                self._meter.send += clock() - started
        unsendable = loaded and blob is None
        self._channel.post(Helped(self._epoch, task.batch, pieces, blob, unsendable))
        self._wind_up()
