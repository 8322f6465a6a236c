"""Identifying a file by its contents, mostly without reading it. Any process.

A file's records are kept under a digest of its bytes, so they cannot be stale. A *link* leads
from the file's mount, path and status to that digest. It is made only on a trusted file system, and
for a file that has been left alone for longer than a tick of the clock, so that a later change must
change the status. Any other file is read and hashed each time.
"""

import contextlib
import functools
import io
import os
import pathlib
import stat
import time
from collections.abc import Sequence
from typing import IO, Any, NamedTuple, Protocol

import xxhash

SETTLED_NS = 3 * 10**9
_DIGEST = 16
_OPEN_FILE_BYTES = 128 << 10
"""What an open file counts as, so that a batch is rendered before it holds many."""
_LINK_VERSION = 2
"""Links of version 1 named neither mount nor path. A folder may hold some, which no key reaches."""


class Readable(Protocol):
    descriptor: int

    def read(self) -> bytes: ...


class RecordCache(Protocol):
    """The loader's `FileCache`, which the compiler does not import."""

    capacity: int
    expected_files: int
    opened_ns: int
    rank: int

    def get(self, key: int, start: int = 0, stop: int | None = None) -> memoryview | None: ...

    def head(self, key: int, size: int) -> memoryview | None: ...

    def read_into(self, key: int, start: int, target: memoryview) -> bool: ...

    def wants(self, size: int) -> bool: ...

    def differs(self, slot: str, value: str) -> bool: ...

    def is_closed(self, site: str) -> bool: ...

    def close_site(self, site: str) -> None: ...

    def put(self, key: int, parts: Sequence[Any], sites: Sequence[str] = ()) -> bool: ...

    def admits(self, site: str, slot: str, value: str, *, is_strict: bool) -> bool: ...

    def fill(self, slot: str, value: str) -> bool: ...

    def count(self, is_hit: bool, site: str | None = None) -> None: ...

    def count_many(self, hits: int, misses: int) -> None: ...

    def count_hits(self, site: str, count: int) -> None: ...

    def trusted_mount(self, descriptor: int, status: os.stat_result) -> str | None: ...

    def expose_writes(self, descriptor: int) -> bool: ...

    def hold(self, file: int | str) -> Readable | None: ...


class Origin(NamedTuple):
    """Where the dataset got contents that it may have made itself: a buffer, or a new file."""

    site: str
    sample: str

    @property
    def slot(self) -> str:
        return f"{self.site} of {self.sample}"


def status_of(file: IO[bytes]) -> os.stat_result | None:
    """Return the status of a regular file that was opened by its name, and None for any other."""
    raw = file.raw if type(file) is io.BufferedReader else file
    if type(raw) is not io.FileIO or type(raw.name) is int:
        return None
    status = os.fstat(raw.fileno())
    return status if stat.S_ISREG(status.st_mode) else None


def changed_ns(status: os.stat_result) -> int:
    return max(status.st_mtime_ns, status.st_ctime_ns)


def _stamp(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def link_key(
    name: Any, descriptor: int, status: os.stat_result, reader: str, cache: RecordCache
) -> int | None:
    """Return the key of a file's link, or None if its status does not pin its contents down."""
    # A change time in whole seconds was set by a tool that builds disk images, or is too coarse.
    if not status.st_ctime_ns % 10**9 or time.time_ns() - changed_ns(status) < SETTLED_NS:
        return None
    if (mount := cache.trusted_mount(descriptor, status)) is None:
        return None
    path = name if type(name) is str and name[:1] == "/" else os.path.abspath(name)
    identity = _LINK_VERSION, reader, mount, path, _stamp(status)
    return xxhash.xxh3_128_intdigest(f"link {identity!a}".encode())


class Source:
    """A file's contents as they were when the dataset read it."""

    def __init__(self, data: bytes | None, cache: RecordCache | None = None) -> None:
        self.data, self.cache = data, cache
        self.note = b""
        """What the reader has found out about the file, which is stored with the link."""
        self.link: int | None = None
        self.origin: Origin | None = None
        self.views = 0
        """How many images that come from it have been looked up in the cache."""
        self.varying_steps = 0
        """How many of their steps were not stored, because they vary."""
        self._path: Any = None
        self._file: Readable | None = None
        self._stamp: tuple[int, ...] = ()
        self._is_linked = self.is_counted = False

    @functools.cached_property
    def digest(self) -> bytes:
        return xxhash.xxh3_128_digest(self.contents())

    @classmethod
    def recall(
        cls, name: Any, descriptor: int, status: os.stat_result, reader: str, cache: RecordCache
    ) -> "Source | None":
        """Return the source of a file that has a link, without reading the file."""
        link = link_key(name, descriptor, status, reader, cache)
        if link is None or (record := cache.get(link)) is None:
            return None
        source = cls(None, cache)
        source.digest, source.note = bytes(record[:_DIGEST]), bytes(record[_DIGEST:])
        source.link, source._is_linked = link, True
        source._path, source._stamp = name, _stamp(status)
        return source

    @classmethod
    def read(
        cls, file: IO[bytes], status: os.stat_result | None, reader: str, cache: RecordCache | None
    ) -> "Source":
        link = None
        if cache is not None and status is not None:
            link = link_key(file.name, file.fileno(), status, reader, cache)
            link = link if link is not None and cache.expose_writes(file.fileno()) else None
        file.seek(0)
        source = cls(data := file.read(), cache)
        if link is not None and status is not None and len(data) == status.st_size:
            source._stamp = _stamp(status)
            source.link = link if source.is_current(file) else None
        return source

    @classmethod
    def recall_by_name(cls, name: str, reader: str, cache: RecordCache) -> "Source | None":
        """Return the source of a regular file that has a link, and hold the file open."""
        if (held := cache.hold(name)) is None:
            return None
        status = os.fstat(held.descriptor)
        if (source := cls.recall(name, held.descriptor, status, reader, cache)) is not None:
            source._file = held
        return source

    def hold_open(self, file: IO[bytes]) -> bool:
        """Keep the unread contents within reach after the dataset has closed the file."""
        if self.data is None and self._file is None and self.cache is not None:
            self._file = self.cache.hold(file.fileno())
        return self.data is not None or self._file is not None

    @property
    def held_bytes(self) -> int:
        return _OPEN_FILE_BYTES if self.data is None else len(self.data)

    def is_current(self, file: IO[bytes]) -> bool:
        """Return whether the file's status is as it was when this source was made from it."""
        if type(file) is io.BytesIO:
            return file.getvalue() == self.data
        return _stamp(os.fstat(file.fileno())) == self._stamp

    def is_at(self, path: Any) -> bool:
        """Return whether the file of that name has these contents now."""
        with contextlib.suppress(OSError):
            if self.link is not None and _stamp(os.stat(path)) == self._stamp:
                return True
            return xxhash.xxh3_128_digest(pathlib.Path(path).read_bytes()) == self.digest
        return False

    def key(self, recipe: str) -> int:
        return xxhash.xxh3_128_intdigest(self.digest + recipe.encode())

    @functools.cached_property
    def may_be_kept(self) -> bool:
        """Whether the contents are those that the same sample had before, if it had any."""
        if self.cache is None or (origin := self.origin) is None:
            return self.cache is not None
        return self.cache.admits(origin.site, origin.slot, self.digest.hex(), is_strict=False)

    def wants(self, size: int) -> bool:
        """Return whether a record of that size should be made. Ask only after a miss."""
        return self.cache is not None and self.may_be_kept and self.cache.wants(size)

    def claim_slot(self) -> list[str]:
        """Note these contents as their sample's, and return the sites that a record depends on."""
        if self.cache is None or (origin := self.origin) is None:
            return []
        self.cache.fill(origin.slot, self.digest.hex())
        return [origin.site]

    def keep(self, key: int, parts: Sequence[Any], *sites: str) -> bool:
        assert self.cache is not None
        return self.cache.put(key, parts, (*self.claim_slot(), *sites))

    def count(self, *, is_hit: bool) -> None:
        """Count a hit or a miss, once however many views the file has."""
        if self.cache is not None and not self.is_counted:
            self.is_counted = True
            self.cache.count(is_hit, None if self.origin is None else self.origin.site)

    def remember(self) -> None:
        """Make the file's link, once the cache holds something for it."""
        if self.cache is not None and self.link is not None and not self._is_linked:
            self._is_linked = self.cache.put(self.link, [self.digest, self.note])

    def keep_bytes(self) -> bool:
        """Keep the contents themselves. Without a link, only reading them could find them."""
        if self.link is None or not self.wants(len(self.contents())):
            return False
        if is_kept := self.keep(self.key("bytes"), [self.contents()]):
            self.remember()
        return is_kept

    def has_kept_bytes(self) -> bool:
        """Return whether the cache holds the contents, which are then in `data`."""
        if self.cache is None or (record := self.cache.get(self.key("bytes"))) is None:
            return False
        self.data = bytes(record)
        return True

    def contents(self) -> bytes:
        if self.data is None and not self.has_kept_bytes():
            assert self._file is not None
            data = self._file.read()
            if xxhash.xxh3_128_digest(data) != self.digest:
                raise OSError(
                    f"{self._path} was overwritten while a batch was being loaded from it. "
                    "Pass cache_bytes=0, and no cache_dir, for a dataset that does so to its files."
                )
            self.data = data
        assert self.data is not None
        return self.data
