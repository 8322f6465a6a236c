"""Records by key in a local folder, which runs and processes share. Any process.

Each record is one file, written under another name and then renamed. A reader takes no lock, and
trusts nothing: docs/big-data.md has the format. Any failure of the disk is a miss.
"""

import contextlib
import os
import shutil
import struct
import time
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import xxhash

from stoker.system import names
from stoker.system.block import Block
from stoker.system.locks import FileLock

VERSION = 1
_MAGIC = b"stoker\0" + bytes([VERSION])
_HEADER = struct.Struct("<8s16sQ16s")
_COUNT = struct.Struct("<Q")
_BLOCK = 4096
_MOST_BY_DEFAULT = 100 * 10**9
_KEEP_FREE = 0.05
_ABANDONED_SECONDS = 3600


def _on_disk(size: int) -> int:
    return -(-size // _BLOCK) * _BLOCK


class Folder:
    def __init__(self, parent: Path, most_bytes: int | None) -> None:
        """It raises `OSError` if the folder cannot be made, or is not the user's own."""
        self.path = parent / f"stoker-v{VERSION}-{names.user()}"
        self._prepare()
        used = self.used
        if used + (1 << 20) > (most_bytes or _MOST_BY_DEFAULT) or not used:
            used = self._recount()
        room = used + shutil.disk_usage(self.path).free
        self.size = most_bytes or min(_MOST_BY_DEFAULT, room // 2)

    def _prepare(self) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        names.make_private(self.path, "cache_dir", "Remove it, or choose another cache_dir.")

    def _file(self, key: int) -> str:
        name = f"{key:032x}"
        return os.path.join(self.path, name[:2], name[2:])

    @property
    def used(self) -> int:
        with contextlib.suppress(OSError, struct.error):
            return int(_COUNT.unpack((self.path / "used").read_bytes())[0])
        return 0

    def _change_count(self, change: int, *, start: int | None = None) -> bool:
        """False, with nothing changed, if a growth would pass the cap."""
        block = Block(os.open(self.path / "used", os.O_RDWR | os.O_CREAT, 0o600))
        with FileLock.turn, FileLock(block).holding(0):
            count = memoryview(bytearray(_COUNT.size))
            block.read_into(count, 0)
            used = max(0, (_COUNT.unpack(count)[0] if start is None else start) + change)
            if change > 0 and used > self.size:
                return False
            block.write(_COUNT.pack(used), 0)
        return True

    def _recount(self) -> int:
        """The count is too high after a kill or a deletion, which matters once it seems full."""
        used = 0
        for folder in self.path.glob("??"):
            with contextlib.suppress(OSError):
                for entry in list(os.scandir(folder)):
                    status = entry.stat()
                    if "." in entry.name and time.time() - status.st_mtime > _ABANDONED_SECONDS:
                        os.unlink(entry)
                    else:
                        used += _on_disk(status.st_size)
        with contextlib.suppress(OSError):
            self._change_count(0, start=used)
        return used

    def get(self, key: int) -> memoryview | None:
        try:
            with open(path := self._file(key), "rb", buffering=0) as file:
                data = memoryview(file.read())
        except OSError:
            return None
        record = data[_HEADER.size :]
        if data[: _HEADER.size] == _header(key, [record]):
            return record
        with contextlib.suppress(OSError):
            os.unlink(path)
            self._change_count(-_on_disk(len(data)))
        return None

    def put(self, key: int, parts: Sequence[Any]) -> bool:
        """False if there is no room."""
        path, size = self._file(key), _on_disk(_HEADER.size + sum(map(len, parts)))
        if os.path.exists(path):
            return True
        try:
            self._prepare()
            disk = shutil.disk_usage(self.path)
            if disk.free - size < min(_KEEP_FREE * disk.total, 1e10) or not self._change_count(
                size
            ):
                return False
        except OSError:
            return False
        draft = f"{path}.{uuid.uuid4().hex}"
        try:
            Path(path).parent.mkdir(0o700, exist_ok=True)
            with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
                file.writelines([_header(key, parts), *parts])
            os.replace(draft, path)
        except OSError:
            with contextlib.suppress(OSError):
                Path(draft).unlink(missing_ok=True)
                self._change_count(-size)
            return False
        return True


def _header(key: int, parts: Sequence[Any]) -> bytes:
    digest = xxhash.xxh3_128()
    for part in parts:
        digest.update(part)
    return _HEADER.pack(_MAGIC, key.to_bytes(16, "big"), sum(map(len, parts)), digest.digest())
