"""Indices in, batch out, for a map-style dataset. Any process."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from typing import Any

from stoker.compiler.gather import Gatherer, can_gather, stacks_by_default
from stoker.fetch.growing import resizable
from stoker.fetch.meter import Meter, clock
from stoker.fetch.progress import COLLATING, POSITION, Progress
from stoker.fetch.reader import Piece, Reader, Skips
from stoker.fetch.rows import Rows, Stacked, Unstacked, big_fields
from stoker.fetch.seeding import PieceSeeder
from stoker.fetch.spec import FetchSpec, Request
from stoker.fetch.stacking import Stacker
from stoker.introspect import generators
from stoker.plan import keys


class Emptied(Exception):
    """Every sample of the batch was skipped."""


def _check_whole(request: Request, indices: Any, count: int) -> None:
    if isinstance(indices, Sized) and count != len(indices):
        raise RuntimeError(
            f"Batch {request.number} has {len(indices)} indices, but {count} samples were read or "
            "skipped for it. This is a fault in stoker: please report it, and use num_workers=0 "
            "meanwhile."
        )


class MapFetcher:
    def __init__(
        self,
        spec: FetchSpec,
        base_seed: int,
        progress: Progress,
        meter: Meter,
        stacker: Stacker | None = None,
    ) -> None:
        self._spec, self._progress, self._meter = spec, progress, meter
        self.reader = Reader(spec, progress, meter)
        allocate = self._allocate = stacker.allocate if stacker else None
        self._stacker = stacker if stacks_by_default(spec) and not spec.skips else None
        self.gatherer = Gatherer(spec.dataset, allocate) if can_gather(spec) else None
        seeds = spec.dynamic and not self.gatherer
        self.owned = generators.find(spec.roots()) if seeds else {}
        self._seeder = PieceSeeder(spec, base_seed, self.owned) if seeds else None
        self.skips: Skips = []
        """Those of the batch that was collated last."""
        self._watches = bool(allocate and spec.batched and not (self._stacker or spec.reads_whole))
        self._offered: dict[int, Any] = {}
        self._passed_on: list[Any] = []

    def rows(self, request: Request) -> Rows | None:
        if self._passed_on and self._allocate is not None:
            return Unstacked(self._passed_on, self._allocate)
        if self._stacker is None or not isinstance(request.indices, Sized):
            return None
        return Stacked(len(request.indices), self._stacker.allocate)

    def leaves_with(self, addresses: Iterable[int]) -> None:
        """Learn, from the memory of the last batch, which fields the collate passes on."""
        offered, self._offered = self._offered, {}
        self._passed_on = [offered[at] for at in offered.keys() & addresses] if offered else []

    def fetch(self, request: Request) -> Any:
        if self.gatherer is not None:
            started = clock()
            if (batch := self.gatherer.gather(request.indices)) is not None:
                self._meter.count(clock() - started, len(request.indices))
                self._meter.batches += 1
                self.skips = []
                return batch
        rows = self.rows(request)
        return self.collate(request, [self.read(request, 0, rows, lambda _piece: True)], rows)

    def read(
        self,
        request: Request,
        piece: int,
        rows: Rows | None,
        goes_on: Callable[[int], bool] = lambda _piece: False,
    ) -> Piece:
        """That piece, and as one with it each following piece that `goes_on` agrees to."""
        if self._spec.splits and self._seeder is not None and len(request.indices):
            start, _ = keys.cut(len(request.indices))[piece]
            return self.reader.read(request, self._seeded(request, piece, goes_on), start, rows)
        indices = self._spec.listed(request.indices)
        if self._seeder is not None:
            self._seeder.seed(request.number, piece, indices[0] if len(indices) else None)
        return self.reader.read(request, indices, 0, rows)

    def _seeded(
        self, request: Request, first: int, goes_on: Callable[[int], bool]
    ) -> Iterator[Any]:
        """The indices from that piece on. Drawing a piece's first one seeds the generators."""
        assert self._seeder is not None
        indices, seed = request.indices, self._seeder.seed
        for piece, (start, end) in enumerate(keys.cut(len(indices))[first:], first):
            if piece > first and not goes_on(piece):
                return
            seed(request.number, piece, indices[start])
            yield from indices[start:end]

    def collate(self, request: Request, pieces: Sequence[Piece], rows: Rows | None) -> Any:
        spec, started = self._spec, clock()
        self._progress[POSITION] = COLLATING
        samples, self.skips = pieces[0]
        if len(pieces) > 1:
            samples = [sample for piece in pieces for sample in piece.samples]
            self.skips = [skip for piece in pieces for skip in piece.skips]
        if not spec.reads_whole:  # what `__getitems__` returns is its own business
            _check_whole(request, spec.listed(request.indices), len(samples) + len(self.skips))
        if self.skips and spec.reads_whole:
            samples = self.reader.read_again(self._mend(samples, len(samples) + len(self.skips)))
        elif self.skips:
            samples = self._mend(samples, len(samples) + len(self.skips))
        if self._seeder is not None:
            first = next(iter(request.indices), None) if spec.batched else request.indices
            self._seeder.seed(request.number, keys.COLLATE, first)
        if self._stacker is not None:
            self._stacker.rows = rows
        elif self._watches and samples:
            self._offered = big_fields(samples[0])
        try:
            if type(rows) is Unstacked:
                with resizable(rows.addresses):
                    batch = spec.collate_fn(samples)
            else:
                batch = spec.collate_fn(samples if spec.batched else samples[0])
        finally:
            if self._stacker is not None:
                self._stacker.rows = None
        self._meter.batches += 1
        self._meter.collate += clock() - started
        return batch

    def _mend(self, samples: list[Any], size: int) -> Any:
        if not samples:
            raise Emptied
        if self._spec.drop_last:
            samples = list(itertools.islice(itertools.cycle(samples), size))
        return samples

    def close(self) -> None:
        self.reader.close()
