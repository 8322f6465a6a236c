"""The pipeline of an `IterableDataset`. Any process."""

import contextlib
import functools
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

from stoker.fetch import cursors, hugging_face, witness
from stoker.fetch.interface import Batch, Samples, Task
from stoker.fetch.progress import COLLATING, POSITION, STOP, WHOLE_BATCH, Progress, Stopped
from stoker.fetch.spec import FetchSpec
from stoker.fetch.stacking import Allocator
from stoker.fetch.stream_digest import StreamDigest
from stoker.fetch.webdataset_seeds import PipelineSeeds
from stoker.introspect import generators
from stoker.metrics import Meter, clock
from stoker.plan import plain
from stoker.plan.state import Cursor
from stoker.warn import StokerWarning, warn_user

_resumed: dict[int, "_ResumedPass"] = {}
"""Each dataset's latest pass in this process, by id, if it began from a loaded state."""


class ReplayMismatch(RuntimeError):
    """A stream that was read again from its start gave other batches than had been delivered."""


class _ResumedPass:
    """Limits a loaded state to one pass, since some datasets start every later pass from it."""

    def __init__(self, dataset: Any, loaded: str) -> None:
        self._loaded = loaded
        self._first: str | None = None
        self.forget_start = hugging_face.state_remover(dataset)
        _resumed[id(dataset)] = self
        weakref.finalize(dataset, _resumed.pop, id(dataset), None)

    def note(self, state: str | None) -> None:
        self._first = self._first or state

    def check_next_pass(self, first: str | None) -> None:
        if first == self._first and first not in (None, self._loaded):
            warn_user(
                "The IterableDataset began this epoch at the loaded state again, so the samples "
                "before it are left out. Have its __iter__ use a loaded state only once.",
                StokerWarning,
            )


class StreamPipeline:
    def __init__(
        self, spec: FetchSpec, start: Cursor, progress: Progress, meter: Meter, *, just_seeded: bool
    ) -> None:
        """A process that was `just_seeded` gets its random states back by the same seeding."""
        self._spec, self._progress, self._meter = spec, progress, meter
        self.collate_fn = spec.collate_fn
        """The loader's collate function, or one that gives the same batches sooner."""
        self.digest: StreamDigest | None = None
        """The digest that is given every sample."""
        if start.ended:  # only a replay shows that the stream would give the same samples now
            start = start._replace(ended=False) if start.is_replayed else Cursor(ended=True)
        self._start, self._ended, self._to_pass = start, start.ended, start.since
        self._witness: str | None = None
        """A digest of the batches since the stream's own latest state, or else since its start."""
        self._differs = False
        trusted = not (
            cursors.is_stateful(spec.dataset) and hugging_face.may_lose_samples(spec.dataset)
        )
        self._keeper = cursors.StateKeeper(spec.dataset, trusted=trusted)
        self._seeds = PipelineSeeds(None if self._keeper.holders else spec.dataset, start.seeds)
        self._random: dict[str, Any] | None = None
        if start.random is not None and start.state is None:
            generators.restore_all(self._generators, plain.loads(start.random))
        elif not (self._keeper.holders or just_seeded or start.since):
            self._random = generators.states_of(self._generators)
        self._earlier = _resumed.pop(id(spec.dataset), None)
        if self._earlier is not None:
            self._earlier.forget_start()
        self._open()

    @functools.cached_property
    def _generators(self) -> dict[str, Any]:
        return generators.with_globals(generators.find({"dataset": self._spec.dataset}))

    def _open(self) -> None:
        state, random = None if self._start.ended else self._start.state, self._start.random
        self._samples = self._keeper.iterate(state, self._iterate)
        self._resumed = None if state is None else _ResumedPass(self._spec.dataset, state)
        if state is not None and random is not None:
            generators.restore_all(self._generators, plain.loads(random))

    def _iterate(self, dataset: Any) -> Any:
        return iter(dataset)

    def _next(self) -> Any:
        return next(self._samples)

    def _join(self, samples: list[Any]) -> Any:
        return self.collate_fn(samples if self._spec.batched else samples[0])

    def run(self, task: Task, allocator: Allocator | None) -> Batch:
        whole = range(len(task.indices) if self._spec.batched else 1)
        return self.collate(task, [self.read(task, whole, allocator)], allocator)

    def read(self, task: Task, part: range, allocator: Allocator | None) -> Samples:
        self.catch_up(len(task.indices) if self._spec.batched else 1)
        if self._differs:
            raise ReplayMismatch("The IterableDataset gave other batches when it was read again.")
        started, samples = clock(), self._read(len(part))
        self._meter.count(clock() - started, len(samples))
        return Samples(samples, ())

    def collate(self, task: Task, parts: Sequence[Samples], allocator: Allocator | None) -> Batch:
        started, batch = clock(), self._collate([x for part in parts for x in part.values])
        cursor = self._cursor(batch)
        self._meter.count_batch(clock() - started)
        return Batch(batch, cursor=cursor)

    def catch_up(self, size: int) -> None:
        """Skip the batches that an earlier run delivered, and check that they are the same."""
        self._progress[POSITION] = WHOLE_BATCH
        if not self._to_pass:
            return
        while self._to_pass and not self._ended:
            self._to_pass -= 1
            with contextlib.suppress(Exception):  # that batch raised in the earlier run too
                self._witness = witness.extend(self._witness, self._collate(self._read(size)))
        self._to_pass = 0
        if self._start.witness in (None, self._witness) or self._progress[STOP]:
            return
        if self._start.state is None:
            self._differs = True
            return
        self._ended, self._witness = False, None
        self._open()
        warn_user(
            "The IterableDataset gave other batches after its own latest state this time, so it "
            f"goes on from that state, and the samples of {self._start.since} batches come again.",
            StokerWarning,
        )

    def _collate(self, samples: list[Any]) -> Any:
        if self._ended and (not samples or self._spec.drop_last):
            raise StopIteration
        self._progress[POSITION] = COLLATING
        return self._join(samples)

    def _read(self, size: int) -> list[Any]:
        if self._ended:
            return []
        samples = []
        try:
            with self._seeds.installed():
                for _ in range(size):
                    if self._progress[STOP]:
                        raise Stopped
                    samples.append(self._next())
        except StopIteration:
            self._ended = True
            if self._resumed is not None:
                self._resumed.forget_start()
        finally:
            if self.digest is not None:
                self.digest.see(samples, ended=self._ended)
        return samples

    def _cursor(self, batch: Any) -> Cursor:
        if self._ended and self._keeper.holders:
            return Cursor(ended=True)
        state = self._keeper.take()
        earlier, self._earlier = self._earlier, None
        if self._resumed is not None:
            self._resumed.note(state)
        elif earlier is not None:
            earlier.check_next_pass(state)
        random, self._random = self._random, None
        if state is None:
            self._witness = witness.extend(self._witness, batch)
            at_start = None if random is None else plain.dumps(random)
            return Cursor(None, 1, self._ended, at_start, self._witness, self._seeds.text)
        self._witness = None
        if not self._keeper.leaves_gaps:
            return Cursor(state)
        # The batches in the gap are replayed, and have to make the same draws.
        started, drawn = clock(), plain.dumps(generators.states_of(self._generators))
        self._keeper.charge(clock() - started)
        return Cursor(state, random=drawn)

    def anticipate(self, tasks: Iterable[Task]) -> None:
        pass

    def close(self) -> None:
        self._samples = iter(())
