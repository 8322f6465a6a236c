"""Batches of an `IterableDataset`. Any process."""

import contextlib
import weakref
from collections.abc import Callable
from typing import Any

from stoker.fetch import cursors
from stoker.fetch.meter import Meter, clock
from stoker.fetch.progress import COLLATING, POSITION, STOP, WHOLE_BATCH, Progress, Stopped
from stoker.fetch.spec import FetchSpec, Request
from stoker.fetch.stream_digest import StreamOpening
from stoker.introspect import generators, walk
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


class StreamFetcher:
    """`fetch` raises `StopIteration` at the stream's end."""

    def __init__(
        self, spec: FetchSpec, start: Cursor, progress: Progress, meter: Meter, *, just_seeded: bool
    ) -> None:
        """A process that was `just_seeded` gets its random states back by the same seeding."""
        self._spec, self._progress, self._meter = spec, progress, meter
        self.after_first: Callable[[Any], None] | None = None
        """Called once, with the first sample that is read."""
        self.opening: StreamOpening | None = None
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

    def fetch(self, request: Request) -> Any:
        size = len(request.indices) if self._spec.batched else 1
        self.catch_up(size)
        started = clock()
        samples = self._read(size)
        read = clock()
        batch = self._collate(samples)
        self._meter.samples += len(samples)
        self._meter.batches += 1
        self._meter.read += read - started
        self._meter.collate += clock() - read
        return batch

    def catch_up(self, size: int) -> None:
        """Pass over the batches that an earlier run delivered."""
        self._progress[POSITION] = WHOLE_BATCH
        while self._to_pass and not self._ended:
            self._to_pass -= 1
            with contextlib.suppress(Exception):  # that batch raised in its time
                self._collate(self._read(size))

    def _collate(self, samples: list[Any]) -> Any:
        self._progress[POSITION] = COLLATING
        return self._spec.collate_fn(samples if self._spec.batched else samples[0])

    def _read(self, size: int) -> list[Any]:
        if self._ended:
            raise StopIteration
        samples = []
        try:
            for _ in range(size):
                if self._progress[STOP]:
                    raise Stopped
                samples.append(next(self._samples))
                if (callback := self.after_first) is not None:
                    self.after_first = None
                    callback(samples[0])
        except StopIteration:
            self._ended = True
            if self._resumed is not None:
                self._resumed.forget_start()
            if not samples or self._spec.drop_last:
                raise
        finally:
            if self.opening is not None:
                self.opening.see(samples, ended=self._ended)
        return samples

    def cursor(self) -> Cursor | None:
        """The place after the last batch, if it is more than one batch past the one before."""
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

    def close(self) -> None:
        self._samples = iter(())
