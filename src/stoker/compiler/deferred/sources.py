"""Knowing a file by its contents, mostly without reading it. Any process.

What is made of a file is kept under a digest of its bytes, so it cannot be stale. A *link* leads
from the file's identity to that digest. It is made only for a file that has been left alone for
longer than a tick of any file system's clock, so that a later change must change the identity.
"""

import contextlib
import io
import os
import stat
import time
from collections.abc import Sequence
from typing import IO, Any, Protocol

import xxhash

SETTLED_NS = 3 * 10**9
IMAGE_SIGNATURES = b"\xff\xd8\xff", b"\x89PNG"
_DIGEST = 16


class Cache(Protocol):
    capacity: int
    expected_files: int

    def get(self, key: int, start: int = 0, stop: int | None = None) -> memoryview | None: ...

    def wants(self, size: int) -> bool: ...

    def put(self, key: int, parts: Sequence[Any]) -> bool: ...

    def count(self, is_hit: bool) -> None: ...

    def times_follow_writes(self, status: os.stat_result) -> bool: ...


def _age_ns(status: os.stat_result) -> int:
    return time.time_ns() - max(status.st_mtime_ns, status.st_ctime_ns)


def link_key(status: os.stat_result, reader: str) -> int | None:
    """None for a file that its identity does not pin down."""
    if not stat.S_ISREG(status.st_mode) or not (status.st_ino and status.st_ctime_ns > SETTLED_NS):
        return None
    if _age_ns(status) < SETTLED_NS:
        return None
    identity = status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return xxhash.xxh3_128_intdigest(f"link {reader} {identity}".encode())


def _is_written_back(status: os.stat_result) -> bool:
    """Until then, more writes through a memory map leave the file's times as they are."""
    return _age_ns(status) > 20 * SETTLED_NS


def link_key_of(file: IO[bytes], reader: str) -> int | None:
    is_named = type(file) is io.BufferedReader and type(file.raw) is io.FileIO
    if not is_named or type(file.name) is int:
        return None
    return link_key(os.fstat(file.fileno()), reader)


class Source:
    """A file's contents as they were when the dataset read it."""

    def __init__(self, data: bytes | None, cache: Cache | None = None) -> None:
        self.data, self.cache = data, cache
        self.digest = xxhash.xxh3_128_digest(data) if cache and data is not None else b""
        self.note = b""
        """What its reader has found out about it. It is kept with the link."""
        self.link: int | None = None
        self._path: Any = None
        self._is_linked = False

    @classmethod
    def recall(cls, file: IO[bytes], reader: str, cache: Cache) -> "Source | None":
        """Without reading it, if it has a link."""
        link = link_key_of(file, reader)
        if link is None or (record := cache.get(link)) is None:
            return None
        source = cls(None, cache)
        source.digest, source.note = bytes(record[:_DIGEST]), bytes(record[_DIGEST:])
        source.link, source._path, source._is_linked = link, file.name, True
        return source

    @classmethod
    def read(cls, file: IO[bytes], reader: str, cache: Cache | None) -> "Source":
        link = None if cache is None else link_key_of(file, reader)
        file.seek(0)
        source = cls(data := file.read(), cache)
        if cache is None or link is None:
            return source
        if link_key(status := os.fstat(file.fileno()), reader) == link:
            # The kernel's own files keep their times, and tell a size that they do not have.
            is_plain = len(data) == status.st_size and cache.times_follow_writes(status)
            if is_plain and (data.startswith(IMAGE_SIGNATURES) or _is_written_back(status)):
                source.link = link
        return source

    def key(self, recipe: str) -> int:
        return xxhash.xxh3_128_intdigest(self.digest + recipe.encode())

    def remember(self) -> None:
        """Once the cache holds something for it."""
        if self.cache is not None and self.link is not None and not self._is_linked:
            self._is_linked = self.cache.put(self.link, [self.digest, self.note])

    def keep_bytes(self) -> None:
        if self.cache is not None and self.cache.put(self.key("bytes"), [self.contents()]):
            self.remember()

    def has_kept_bytes(self) -> bool:
        """It then has its data."""
        if self.cache is None or (record := self.cache.get(self.key("bytes"))) is None:
            return False
        self.data = bytes(record)
        return True

    def contents(self) -> bytes:
        if self.data is None and not self.has_kept_bytes():
            data = b""
            with contextlib.suppress(FileNotFoundError), open(self._path, "rb") as file:
                data = file.read()
            if xxhash.xxh3_128_digest(data) != self.digest:
                raise OSError(
                    f"{self._path} was changed or moved while a batch was being loaded from it. "
                    "Pass cache_bytes=0, and no cache_dir, for a dataset that does so to its files."
                )
            self.data = data
        assert self.data is not None
        return self.data
