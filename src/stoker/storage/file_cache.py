"""Where a loader keeps what it has made of files: in memory, and in a folder. Any process."""

import os
from collections.abc import Sequence
from time import monotonic
from typing import Any

from stoker.storage.folder import Folder
from stoker.storage.home import Home
from stoker.system import times

_REST_SECONDS = 2.0
_SPARE = 4096
"""Kept back from big records, for the small ones that lead to them."""


class FileCache:
    """It fills and then keeps what it has, since under shuffling an eviction only lowers the hits.

    There is always a store, for the counts. It takes records only if `in_memory`.
    """

    def __init__(self, home: Home, in_memory: bool, folder: Folder | None, files: int) -> None:
        self.home: Home | None = home
        self.in_memory, self.folder, self.expected_files = in_memory, folder, files
        self.capacity = max(home.store.size * in_memory, folder.size if folder else 0)
        self._memory_rests = self._folder_rests = 0.0
        """Until when it is not asked again, after it has refused a record."""

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_memory_rests": 0.0, "_folder_rests": 0.0}

    def get(self, key: int, start: int = 0, stop: int | None = None) -> memoryview | None:
        """A private copy of that part of the record."""
        if (home := self.home) is None:
            return None
        if (
            self.in_memory
            and (record := home.store.get(key, start, stop, is_aligned=False)) is not None
        ):
            return record
        record = None if self.folder is None else self.folder.get(key)
        return None if record is None else record[start:stop]

    def _memory_wants(self, size: int) -> bool:
        if (home := self.home) is None or not self.in_memory or home.store.paused:
            return False
        spare = _SPARE if size > _SPARE // 8 else 0
        return home.store.has_room(size + spare) and monotonic() >= self._memory_rests

    def _folder_wants(self) -> bool:
        return self.folder is not None and monotonic() >= self._folder_rests

    def wants(self, size: int) -> bool:
        """Whether it is worth making a record of that size."""
        return self._memory_wants(size) or self._folder_wants()

    def put(self, key: int, parts: Sequence[Any]) -> bool:
        in_memory = in_folder = False
        if (home := self.home) is not None and self._memory_wants(sum(map(len, parts))):
            in_memory = home.store.put(key, parts, home.store.generation)
            self._memory_rests = 0.0 if in_memory else monotonic() + _REST_SECONDS
        if self.folder is not None and self._folder_wants():
            in_folder = self.folder.put(key, parts)
            self._folder_rests = 0.0 if in_folder else monotonic() + _REST_SECONDS
        return in_memory or in_folder

    def count(self, is_hit: bool) -> None:
        if (home := self.home) is not None:
            home.store.count(is_hit, not is_hit)

    def times_follow_writes(self, status: os.stat_result) -> bool:
        return times.follow_writes(status.st_dev)

    def close(self) -> None:
        self.home = None
