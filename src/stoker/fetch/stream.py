"""The pipeline of an `IterableDataset`. Any process."""

import contextlib
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

from stoker.fetch import cursors
from stoker.fetch.interface import Batch, Samples, Task
from stoker.fetch.progress import COLLATING, POSITION, STOP, WHOLE_BATCH, Progress, Stopped
from stoker.fetch.spec import FetchSpec
from stoker.fetch.stacking import Allocator
from stoker.fetch.stream_digest import StreamDigest
from stoker.introspect import generators, walk
from stoker.metrics import Meter, clock
from stoker.plan import plain
from stoker.plan.state import Cursor
from stoker.warn import StokerWarning, warn_user

_resumed: dict[int, "_ResumedPass"] = {}
"""By the id of a dataset, its latest pass in this process if that began from a loaded state."""


class _ResumedPass:
    """A loaded state is for one pass, but some datasets start every later pass from it too."""

    _START = "_starting_state_dict"  # where Hugging Face's streams keep it

    def __init__(self, dataset: Any, loaded: str) -> None:
        self._loaded = loaded
        self._first: str | None = None
        self._starts = [
            (attributes, attributes[self._START])
            for _, part in walk.walk({"dataset": dataset})
            if self._START in (attributes := walk.instance_dict(part) or {})
        ]
        _resumed[id(dataset)] = self
        weakref.finalize(dataset, _resumed.pop, id(dataset), None)

    def forget_start(self) -> None:
        for attributes, start in self._starts:
            if attributes[self._START] is start:
                attributes[self._START] = None
        self._starts = []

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
        self.digest: StreamDigest | None = None
        """Shown every sample that is read."""
        self._ended, self._to_pass = start.ended, start.since
        state = None if start.ended else start.state
        self._random: dict[str, Any] | None = None
        if not cursors.is_stateful(spec.dataset) and (start.random or not just_seeded):
            found = generators.with_globals(generators.find({"dataset": spec.dataset}))
            if start.random is not None:
                generators.restore_all(found, plain.loads(start.random))
            elif not start.since:
                self._random = generators.states_of(found)
        self._keeper = cursors.StateKeeper(spec.dataset)
        self._earlier = _resumed.pop(id(spec.dataset), None)
        if self._earlier is not None:
            self._earlier.forget_start()
        self._samples = self._keeper.iterate(state)
        self._resumed = None if state is None else _ResumedPass(spec.dataset, state)

    def run(self, task: Task, allocator: Allocator | None) -> Batch:
        whole = range(len(task.indices) if self._spec.batched else 1)
        return self.collate(task, [self.read(task, whole, allocator)], allocator)

    def read(self, task: Task, part: range, allocator: Allocator | None) -> Samples:
        self.catch_up(len(task.indices) if self._spec.batched else 1)
        started, samples = clock(), self._read(len(part))
        self._meter.count(clock() - started, len(samples))
        return Samples(samples, ())

    def collate(self, task: Task, parts: Sequence[Samples], allocator: Allocator | None) -> Batch:
        started, batch = clock(), self._collate([x for part in parts for x in part.values])
        self._meter.count_batch(clock() - started)
        return Batch(batch, cursor=self._cursor())

    def catch_up(self, size: int) -> None:
        """Pass over the batches that an earlier run delivered."""
        self._progress[POSITION] = WHOLE_BATCH
        while self._to_pass and not self._ended:
            self._to_pass -= 1
            with contextlib.suppress(Exception):  # that batch raised in its time
                self._collate(self._read(size))

    def _collate(self, samples: list[Any]) -> Any:
        if self._ended and (not samples or self._spec.drop_last):
            raise StopIteration
        self._progress[POSITION] = COLLATING
        return self._spec.collate_fn(samples if self._spec.batched else samples[0])

    def _read(self, size: int) -> list[Any]:
        if self._ended:
            return []
        samples = []
        try:
            for _ in range(size):
                if self._progress[STOP]:
                    raise Stopped
                samples.append(next(self._samples))
        except StopIteration:
            self._ended = True
            if self._resumed is not None:
                self._resumed.forget_start()
        finally:
            if self.digest is not None:
                self.digest.see(samples, ended=self._ended)
        return samples

    def _cursor(self) -> Cursor | None:
        if self._ended:
            return Cursor(ended=True)
        state = self._keeper.take()
        earlier, self._earlier = self._earlier, None
        if self._resumed is not None:
            self._resumed.note(state)
        elif earlier is not None:
            earlier.check_next_pass(state)
        random, self._random = self._random, None
        if state is None and random is not None:
            return Cursor(since=1, random=plain.dumps(random))
        return None if state is None else Cursor(state)

    def anticipate(self, tasks: Iterable[Task]) -> None:
        pass

    def close(self) -> None:
        self._samples = iter(())
