"""What a vectorised strategy's runs share during one epoch that has a cache. Any process."""

from collections.abc import Callable
from typing import Any

from stoker.compiler.graph.sources import RecordCache
from stoker.fetch.decision import KeptValue


class EpochCache:
    def __init__(self, cache: RecordCache) -> None:
        self.records = cache
        self.notes: dict[Any, Any] = {}
        """What the entries have found out about the dataset's objects."""
        self.kept: dict[tuple[str, int], KeptValue] = {}
        """What the samples keep in the cache, by line."""
        self._last_callers: dict[int, int] = {}
        self._undos: list[Callable[[], None]] = []

    def begin_run(self) -> None:
        self._last_callers, self._undos = {}, []

    def is_last_call(self, callee: Any, position: int, undo: Callable[[], None]) -> bool:
        """Return whether eager loading would make this call after the run's others so far.

        `position` is that of its last sample, and `undo` puts back what it sets in the callee.
        """
        self._undos.append(undo)
        last = self._last_callers[id(callee)] = max(position, self._last_callers.get(id(callee), 0))
        return position == last

    def undo(self) -> None:
        while self._undos:
            self._undos.pop()()
