"""Where a loader keeps what it has computed from files: in memory, and in a folder. Any process."""

import os
import time
from collections.abc import Sequence
from time import monotonic
from typing import Any

from stoker import ranks
from stoker.storage.folder import Folder
from stoker.storage.home import Home, relieve_memory
from stoker.storage.ledger import Ledger
from stoker.system import file_systems

_REST_SECONDS = 2.0
_MOUNT_SECONDS, _NO_MOUNT = 0.01, (-1, None, 0.0)
_SPARE = 4096
"""The bytes that big records leave free for the links that lead to them."""


class FileCache:
    """A cache that fills and then keeps its records, since under shuffling evictions lose hits.

    There is always a store, for the counts. It takes records only if `in_memory`.
    """

    def __init__(
        self, home: Home, ledger: Home, in_memory: bool, folder: Folder | None, files: int
    ) -> None:
        self.home: Home | None = home
        self._ledger: Ledger | None = Ledger(ledger)
        self.in_memory, self.folder, self.expected_files = in_memory, folder, files
        self.capacity = max(home.store.size * in_memory, folder.size if folder else 0)
        self.opened_ns, self.rank = time.time_ns(), ranks.rank_and_world()[0]
        self._memory_rests = self._folder_rests = 0.0
        """The times before which each is not asked again, after refusing a record."""
        self._mount: tuple[int, str | None, float] = _NO_MOUNT

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_memory_rests": 0.0, "_folder_rests": 0.0, "_mount": _NO_MOUNT}

    def get(self, key: int, start: int = 0, stop: int | None = None) -> memoryview | None:
        """Return a private copy of that part of the record."""
        if (home := self.home) is None:
            return None
        if (
            self.in_memory
            and (record := home.store.get(key, start, stop, is_aligned=False)) is not None
        ):
            return record
        record = None if self.folder is None else self.folder.get(key)
        return None if record is None else record[start:stop]

    def head(self, key: int, size: int) -> memoryview | None:
        """Return at least the first bytes of a record. `read_into` gives any that are left out."""
        if (home := self.home) is None:
            return None
        record = home.store.get(key, 0, size, is_aligned=False) if self.in_memory else None
        return self.folder.get(key) if record is None and self.folder is not None else record

    def read_into(self, key: int, start: int, target: memoryview) -> bool:
        return self.home is not None and self.home.store.read_into(key, start, target)

    def _memory_wants(self, size: int) -> bool:
        if (home := self.home) is None or not self.in_memory or home.store.paused:
            return False
        spare = _SPARE if size > _SPARE // 8 else 0
        return home.store.has_room(size + spare) and monotonic() >= self._memory_rests

    def _folder_wants(self) -> bool:
        return self.folder is not None and monotonic() >= self._folder_rests

    def wants(self, size: int) -> bool:
        """Return whether a record of that size would be accepted."""
        return self._memory_wants(size) or self._folder_wants()

    def put(self, key: int, parts: Sequence[Any], sites: Sequence[str] = ()) -> bool:
        """Keep a record, until one of the sites that it comes from is closed."""
        if sites and not (self._ledger and self._ledger.note(key, list(sites))):
            return False
        in_memory = in_folder = False
        if (home := self.home) is not None and self._memory_wants(sum(map(len, parts))):
            in_memory = home.store.put(key, parts, home.store.clears)
            self._memory_rests = 0.0 if in_memory else monotonic() + _REST_SECONDS
        if self.folder is not None and self._folder_wants():
            in_folder = self.folder.put(key, parts)
            self._folder_rests = 0.0 if in_folder else monotonic() + _REST_SECONDS
        return in_memory or in_folder

    def admits(self, site: str, slot: str, value: str, *, is_strict: bool) -> bool:
        """Return whether a site may make a record for that value of a slot.

        Another value in the slot counts against the site. If `is_strict`, it closes the site.
        """
        if (ledger := self._ledger) is None or ledger.is_closed(site):
            return False
        if not ledger.differs(slot, value):
            return True
        if (is_strict or ledger.count_waste(site)) and ledger.close_site(site):
            self._drop({*ledger.records_of(site)})
        return False

    def differs(self, slot: str, value: str) -> bool:
        return self._ledger is not None and self._ledger.differs(slot, value)

    def is_closed(self, site: str) -> bool:
        return self._ledger is None or self._ledger.is_closed(site)

    def close_site(self, site: str) -> None:
        """Close a site for all processes, and keep its records."""
        if self._ledger is not None:
            self._ledger.close_site(site)

    def fill(self, slot: str, value: str) -> bool:
        return self._ledger is not None and self._ledger.fill(slot, value)

    def _drop(self, keys: set[int]) -> None:
        if keys and (home := self.home) is not None:
            home.store.drop(keys)
        if self.folder is not None:
            self.folder.drop(keys)
        self._memory_rests = self._folder_rests = 0.0

    def count(self, is_hit: bool, site: str | None = None) -> None:
        if (home := self.home) is not None:
            home.store.count(is_hit, not is_hit)
        if is_hit and site is not None:
            self.count_hits(site, 1)
        relieve_memory()

    def count_many(self, hits: int, misses: int) -> None:
        if (home := self.home) is not None:
            home.store.count(hits, misses)
        relieve_memory()

    def count_hits(self, site: str, count: int) -> None:
        if self._ledger is not None:
            self._ledger.count_hits(site, count)

    def trusted_mount(self, descriptor: int, status: os.stat_result) -> str | None:
        """Name a file's mount. Files that follow closely on that device get the same name."""
        device, name, until = self._mount
        if device != status.st_dev or monotonic() > until:
            name = file_systems.trusted_mount(descriptor, status)
            self._mount = status.st_dev, name, monotonic() + _MOUNT_SECONDS
        return name

    def expose_writes(self, descriptor: int) -> bool:
        return file_systems.expose_writes(descriptor)

    def hold(self, file: int | str) -> file_systems.HeldFile | None:
        return file_systems.hold(file)

    def close(self) -> None:
        self.home = self._ledger = None
