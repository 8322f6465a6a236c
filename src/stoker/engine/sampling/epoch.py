"""A pass over the data: its order, its seed and the state that resumes it. In the trainer."""

import contextlib
import dataclasses
from typing import Any

from torch.utils.data import BatchSampler, DataLoader

from stoker import ranks, torch_internals
from stoker.engine.sampling.index_queue import IndexQueue, witness
from stoker.engine.sampling.lookahead import read_in_blocks
from stoker.engine.sampling.redivision import division_of
from stoker.engine.sampling.sampler import LoaderSampler
from stoker.introspect.generators import states_of
from stoker.metrics import plain_index
from stoker.plan import plain
from stoker.plan.state import Cursor, Division, EpochStart, State


def length(value: Any) -> int | None:
    with contextlib.suppress(Exception):
        return len(value)
    return None


def fit_of(loader: DataLoader[Any], streams: int) -> dict[str, Any]:
    """Return what a state must match to resume in mid-epoch. The keys appear in a warning."""
    rank, world = ranks.rank_and_world()
    size = getattr(loader.batch_sampler, "batch_size", None)
    fit = {"kind": "map-style", "world size": world, "batch size": size and plain_index(size)}
    if torch_internals.is_stream(loader):
        return fit | {"kind": "iterable", "rank": rank, "number of streams": streams}
    batches = length(torch_internals.index_sampler(loader))
    return fit | {"dataset length": length(loader.dataset), "number of batches": batches}


class EpochRun:
    """The progress of one epoch, from which a state can be taken at any batch."""

    def __init__(
        self, sampling: LoaderSampler, epoch_start: EpochStart, order: IndexQueue, streams: int
    ) -> None:
        self.sampling, self.epoch_start, self.queue = sampling, epoch_start, order
        self.worker_seed = epoch_start.base_seed
        """The base seed of new workers."""
        self.streams = [Cursor()] * streams
        """The position of each worker's stream after its last delivered batch."""
        self.next_stream = 0
        self.unchecked: set[int] = set()
        """The workers whose replay has yet to be confirmed by a batch."""
        self.last_step: tuple[int, Cursor] | None = None
        """The stream that gave the last batch, and where it stood before that."""
        self.donor: Any = None
        """The good indices of the last delivered batch."""
        self.finished = False
        self.resumed = False
        self.first_position = 0
        """The position in the epoch of the first batch that this run delivers."""
        self.earlier: list[Division] = []
        """The divisions among other ranks whose remainder this run delivers."""
        self._stream_batches = 0
        self.random: dict[str, Any] | None = None
        self._fit: dict[str, Any] | None = None

    @classmethod
    def fresh(
        cls, sampling: LoaderSampler, epoch_start: EpochStart, streams: int, seed: int | None = None
    ) -> "EpochRun":
        """Open a new epoch. A given `seed` replaces the drawn one, which is drawn all the same."""
        random = states_of(sampling.generators)
        order, drawn = sampling.open(epoch_start, Cursor())
        if drawn is not None:
            epoch_start.base_seed = drawn if seed is None else seed
        if epoch_start.in_blocks:
            read_in_blocks(order, epoch_start.base_seed)
        run = cls(sampling, epoch_start, order, streams)
        run.random = random
        return run

    def stream_advanced(self, worker: int, cursor: Cursor | None) -> None:
        self.last_step = worker, self.streams[worker]
        self._stream_batches += 1
        if cursor is not None:
            self.unchecked.discard(worker)
        self.streams[worker] = advanced(self.streams[worker], cursor)
        self.next_stream = (worker + 1) % len(self.streams)

    def stream_ended(self, worker: int) -> None:
        cursor = self.streams[worker]
        self.streams[worker] = (cursor if cursor.is_replayed else Cursor())._replace(ended=True)
        self.unchecked.discard(worker)

    def state_before_last_batch(self, loader: DataLoader[Any]) -> State:
        """Return the state for a loop that has read one batch ahead, and has yet to use it."""
        state, number = self.state(loader), self.queue.last_number
        if self.last_step is not None:
            state.next_stream, state.streams[self.last_step[0]] = self.last_step
            state.stream_batches -= 1
        elif number is not None and not self.streams:
            later = {*range(number, state.delivered), *state.also_delivered} - {number}
            state.delivered, state.also_delivered = min(number, state.delivered), sorted(later)
            state.sampler, state.witness = self.queue.cursor(state.delivered), None
        else:
            return state
        return dataclasses.replace(state, complete=False)

    def state(self, loader: DataLoader[Any]) -> State:
        order = self.queue
        if self.random is not None:
            self.epoch_start.random, self.random = plain.dumps(self.random), None
        if self._fit is None:
            self._fit = fit_of(loader, len(self.streams))
        if self.streams:
            complete = self.finished or all(stream.ended for stream in self.streams)
        else:
            known_end = order.ended or (
                order.read + order.shortfall == self._fit["number of batches"]
                and self._trusts_length
            )
            complete = known_end and order.delivered == order.read
        batched = torch_internals.is_batched(loader)
        counted = order.delivered > 0 and not self.streams and order.last_indices is not None
        return State(
            epoch_start=dataclasses.replace(self.epoch_start),
            fit=self._fit,
            rank=ranks.rank_and_world()[0],
            delivered=0 if self.streams else order.delivered,
            also_delivered=[] if self.streams else order.delivered_beyond(),
            complete=complete,
            sampler=Cursor() if self.streams else order.cursor(order.delivered),
            witness=witness(order.last_indices, batched) if counted else None,
            streams=list(self.streams),
            next_stream=self.next_stream,
            donor=self._stored_donor(),
            history=self.sampling.tree.history(),
            division=division_of(loader),
            earlier=list(self.earlier),
            stream_batches=self.first_position + self._stream_batches if self.streams else 0,
        )

    @property
    def _trusts_length(self) -> bool:
        """Whether the sampler's length is exact. A custom batch sampler may only estimate it."""
        sampler = self.sampling.sampler
        return type(sampler) is BatchSampler or not self.sampling.is_batched

    def _stored_donor(self) -> str | None:
        try:
            return None if self.donor is None else plain.dumps(self.donor)
        except TypeError:
            return None


def advanced(before: Cursor, taken: Cursor | None) -> Cursor:
    """Return a stream's position after one more batch."""
    if taken is None:
        return before._replace(since=before.since + 1)
    if not taken.since:
        return taken
    random = taken.random or before.random
    return taken._replace(state=before.state, since=before.since + 1, random=random)
