"""Reading the samples of a map-style dataset, and leaving out those that fail. Any process."""

import itertools
import operator
import traceback
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Any, NamedTuple

from stoker.fetch.concurrency import ASYNC_READS, Coroutines, Threads
from stoker.fetch.meter import Meter, clock
from stoker.fetch.progress import POSITION, STOP, WHOLE_BATCH, Progress, Stopped
from stoker.fetch.rows import Rows
from stoker.fetch.spec import FetchSpec, Request

Skips = list[tuple[int, str]]
"""The position and the error of each sample that was left out."""


class Piece(NamedTuple):
    samples: Any
    skips: Skips


class KilledWorker(Exception):
    pass


class Reader:
    def __init__(self, spec: FetchSpec, progress: Progress, meter: Meter) -> None:
        self._spec, self._progress, self._meter = spec, progress, meter
        self.after_first: Callable[[Any], None] | None = None
        """Called once, with the first sample that is read."""
        self._ahead: dict[int, list[Future[Any]]] = {}
        self._runner: Threads | Coroutines | None = None
        self._at_once = ASYNC_READS if spec.is_async and spec.threads == 1 else spec.threads
        if spec.is_async:
            self._runner = Coroutines(spec.dataset, self._at_once)
        elif spec.threads > 1 and not spec.reads_whole:
            self._runner = Threads(spec.dataset, spec.threads)

    @property
    def is_concurrent(self) -> bool:
        return self._runner is not None

    def anticipate(self, requests: Iterable[Request]) -> None:
        """Begin on batches before their turn, as far as it takes to keep every thread busy."""
        samples = 0
        for request in requests:
            if self._runner is None or request.singly:
                return
            if request.number not in self._ahead:
                indices = self._spec.listed(request.indices)
                self._ahead[request.number] = [self._runner.submit(index) for index in indices]
            if (samples := samples + len(self._ahead[request.number])) >= 2 * self._at_once:
                return

    def read(
        self, request: Request, indices: Iterable[Any], start: int, rows: Rows | None
    ) -> Piece:
        """`indices` are some of the batch's from position `start` on, each drawn at its turn."""
        spec = self._spec
        if spec.reads_whole:
            return self._read_whole(request)
        if self._runner and not request.singly:
            self.anticipate([request])
            return self._collect(self._ahead.pop(request.number))
        fetch = self._read_one_async if spec.is_async else spec.dataset.__getitem__
        if spec.skips:
            return self._read_each(fetch, request, indices, start)
        progress, samples, stamps = self._progress, [], [clock()]
        for progress[POSITION], index in enumerate(indices, start):
            if progress[STOP]:
                raise Stopped
            samples.append(fetch(index))
            if self.after_first is not None:
                self._first_read(samples[0], stamps)
            if rows is not None and not rows.place(samples, progress[POSITION]):
                rows = None
            stamps.append(clock())
        self._meter.count_each(stamps, self._spec.listed(request.indices), start)
        return Piece(samples, [])

    def _first_read(self, sample: Any, stamps: list[float]) -> None:
        callback, self.after_first, before = self.after_first, None, clock()
        if callback is not None:
            callback(sample)
        stamps[:] = [stamp + clock() - before for stamp in stamps]

    def _read_each(
        self, fetch: Callable[[Any], Any], request: Request, indices: Iterable[Any], start: int
    ) -> Piece:
        progress, piece, stamps = self._progress, Piece([], []), [clock()]
        for position, index in enumerate(indices, start):
            progress[POSITION] = position
            if progress[STOP]:
                raise Stopped
            try:
                if position in request.avoid:
                    raise KilledWorker("reading it killed the worker twice")
                piece.samples.append(fetch(index))
            except Exception as error:
                piece.skips.append((position, _summary(error)))
            if self.after_first is not None and piece.samples:
                self._first_read(piece.samples[0], stamps)
            stamps.append(clock())
        self._meter.count_each(stamps, self._spec.listed(request.indices), start)
        return piece

    def _read_whole(self, request: Request) -> Piece:
        """Where it has skips, its samples are the indices that did not fail: see `read_again`."""
        getitems, indices = self._spec.dataset.__getitems__, request.indices

        def try_index(index: Any) -> Any:
            getitems([index])
            return index

        def try_singly() -> Piece:
            listed = list(indices)
            return self._read_each(try_index, request._replace(indices=listed), listed, 0)

        # After a crash this shows which index caused it. If none does, the batch comes as usual.
        if request.singly and (piece := try_singly()).skips and self._spec.skips:
            return piece
        self._progress[POSITION], started = WHOLE_BATCH, clock()
        try:
            samples = getitems(indices)
        except Exception:
            if not self._spec.skips:
                raise
            piece = try_singly()
            return piece if piece.skips else Piece(self.read_again(piece.samples), [])
        self._meter.count(clock() - started, operator.length_hint(indices))
        return Piece(samples, [])

    def read_again(self, indices: list[Any]) -> Any:
        """A batch's good indices in one call, since only the dataset knows how to join them."""
        self._progress[POSITION] = WHOLE_BATCH
        try:
            return self._spec.dataset.__getitems__(indices)
        except Exception as error:
            raise RuntimeError(
                "__getitems__ fails for these indices together, though it reads each by itself, so "
                f"on_error='skip' has no sample to leave out: {_summary(error)}. Catch the error "
                "inside __getitems__, or remove that method so that samples are read one by one."
            ) from error

    def _read_one_async(self, index: Any) -> Any:
        return self._runner and self._runner.submit(index).result()

    def _collect(self, futures: list[Future[Any]]) -> Piece:
        piece, started = Piece([], []), clock()
        self._progress[POSITION] = WHOLE_BATCH
        try:
            for position, future in enumerate(futures):
                if self._progress[STOP]:
                    raise Stopped
                try:
                    piece.samples.append(future.result())
                except Exception as error:
                    if not self._spec.skips:
                        self._progress[POSITION] = position
                        raise
                    piece.skips.append((position, _summary(error)))
        finally:
            for future in futures:
                future.cancel()
        self._meter.count(clock() - started, len(futures))
        return piece

    def close(self) -> None:
        for future in itertools.chain.from_iterable(self._ahead.values()):
            future.cancel()
        if self._runner is not None:
            self._runner.close()


def _summary(error: Exception) -> str:
    return traceback.format_exception_only(error)[0].strip()[:1000]
