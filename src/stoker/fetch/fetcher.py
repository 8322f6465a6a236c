"""Indices in, batch out, for a map-style dataset. Any process."""

import itertools
from collections.abc import Sequence, Sized
from typing import Any

from stoker.fetch.gather import Gatherer, can_gather, stacks_by_default
from stoker.fetch.job import Job, Request
from stoker.fetch.meter import Meter, clock
from stoker.fetch.progress import COLLATING, POSITION, Progress
from stoker.fetch.reader import Piece, Reader, Skips, joined
from stoker.fetch.rows import Rows
from stoker.fetch.seeding import PieceSeeder
from stoker.fetch.stacking import Stacker
from stoker.plan import keys
from stoker.snapshot import generators


class Emptied(Exception):
    """Every sample of the batch was skipped."""


class MapFetcher:
    def __init__(
        self,
        job: Job,
        base_seed: int,
        progress: Progress,
        meter: Meter,
        stacker: Stacker | None = None,
    ) -> None:
        self._job, self._progress, self._meter = job, progress, meter
        self.reader = Reader(job, progress, meter)
        allocate = stacker.allocate if stacker else None
        self._stacker = stacker if stacks_by_default(job) and not job.skips else None
        self.gatherer = Gatherer(job.dataset, allocate) if can_gather(job) else None
        self.owned = generators.find(job.roots()) if job.dynamic and not self.gatherer else {}
        self._seeder = PieceSeeder(base_seed, self.owned) if job.dynamic else None
        self.skips: Skips = []
        """Those of the batch that was collated last."""

    def pieces(self, request: Request) -> int:
        return keys.piece_count(len(request.indices)) if self._job.splits else 1

    def rows(self, request: Request) -> Rows | None:
        if self._stacker is None or not isinstance(request.indices, Sized):
            return None
        return Rows(len(request.indices), self._stacker.allocate)

    def fetch(self, request: Request) -> Any:
        if self.gatherer is not None:
            started = clock()
            if (batch := self.gatherer.gather(request.indices)) is not None:
                meter = self._meter
                meter.read += clock() - started
                meter.samples += len(request.indices)
                meter.batches += 1
                self.skips = []
                return batch
        rows = self.rows(request)
        pieces = [self.read(request, piece, rows) for piece in range(self.pieces(request))]
        return self.collate(request, pieces, rows)

    def read(self, request: Request, piece: int, rows: Rows | None) -> Piece:
        indices, start = request.indices if self._job.batched else [request.indices], 0
        if self._job.splits:
            start, end = keys.cut(len(indices))[piece]
            indices = indices[start:end]
        if self._seeder is not None:
            self._seeder.seed(request.number, piece, indices[0] if len(indices) else None)
        return self.reader.read(request, indices, start, rows)

    def collate(self, request: Request, pieces: Sequence[Piece], rows: Rows | None) -> Any:
        job, started = self._job, clock()
        self._progress[POSITION] = COLLATING
        samples, self.skips = pieces[0]
        if len(pieces) > 1:
            samples = [sample for piece in pieces for sample in piece.samples]
            self.skips = [skip for piece in pieces for skip in piece.skips]
        if self.skips:
            samples = self._mend(samples, len(samples) + len(self.skips))
            if job.reads_whole:
                samples = joined(samples)
        if self._seeder is not None:
            first = next(iter(request.indices), None) if job.batched else request.indices
            self._seeder.seed(request.number, keys.COLLATE, first)
        if self._stacker is not None:
            self._stacker.rows = rows
        try:
            batch = job.collate_fn(samples if job.batched else samples[0])
        finally:
            if self._stacker is not None:
                self._stacker.rows = None
        self._meter.batches += 1
        self._meter.collate += clock() - started
        return batch

    def _mend(self, samples: list[Any], size: int) -> Any:
        if not samples:
            raise Emptied
        if self._job.drop_last:
            samples = list(itertools.islice(itertools.cycle(samples), size))
        return samples

    def close(self) -> None:
        self.reader.close()
