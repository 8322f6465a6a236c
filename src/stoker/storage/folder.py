"""Records by key in a local folder, which runs and processes share. Any process.

Each record is one file, written under another name and then renamed. A reader takes no lock, and
trusts nothing: docs/architecture.md has the format. Any failure of the disk is a miss.
"""

import contextlib
import os
import shutil
import struct
import time
import uuid
from collections.abc import Callable, Iterable, Sequence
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
_MAX_BY_DEFAULT = 100 * 10**9
_KEEP_FREE = 0.05
_ABANDONED_SECONDS = 3600


def _on_disk(size: int) -> int:
    return -(-size // _BLOCK) * _BLOCK


class Folder:
    def __init__(self, parent: Path, max_bytes: int | None) -> None:
        """Open the folder, or raise `OSError` if it cannot be made or is not the user's own."""
        self.path = parent / f"stoker-v{VERSION}-{names.user()}"
        self._prepare()
        used = self.used
        if used + (1 << 20) > (max_bytes or _MAX_BY_DEFAULT) or not used:
            self._recount()
        room = self.used + shutil.disk_usage(self.path).free
        self.size = max_bytes or min(_MAX_BY_DEFAULT, room // 2)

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

    def _change_count(self, change: int, only_if: Callable[[int], bool] = lambda _: True) -> bool:
        """Change the count of bytes if `only_if` accepts it, and return whether it did."""
        with FileLock.turn, FileLock(block := Block.open(self.path / "used")).holding(0):
            count = memoryview(bytearray(_COUNT.size))
            block.read_into(count, 0)
            if not only_if(used := _COUNT.unpack(count)[0]):
                return False
            block.write(_COUNT.pack(max(0, used + change)), 0)
        return True

    def _recount(self) -> None:
        """Count the bytes anew, since a kill or a deletion leaves the count too high.

        Whatever is counted is on the disk already, so beside writers this errs on the high side.
        """
        counted, found = self.used, 0
        with contextlib.suppress(OSError):
            for folder in self.path.glob("??"):
                for entry in list(os.scandir(folder)):
                    status = entry.stat()
                    if "." in entry.name and time.time() - status.st_mtime > _ABANDONED_SECONDS:
                        os.unlink(entry)
                    else:
                        found += _on_disk(status.st_size)
            self._change_count(found - counted, lambda used: used == counted)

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

    def drop(self, keys: Iterable[int]) -> None:
        for path in map(self._file, keys):
            with contextlib.suppress(OSError):
                size = os.path.getsize(path)
                os.unlink(path)
                self._change_count(-_on_disk(size))

    def put(self, key: int, parts: Sequence[Any]) -> bool:
        """Store a record. Return False if there is no room."""
        path, length = self._file(key), _HEADER.size + sum(map(len, parts))
        if os.path.exists(path):
            return True
        draft, size, is_counted = f"{path}.{uuid.uuid4().hex}", _on_disk(length), False
        with contextlib.suppress(OSError):
            self._prepare()
            disk = shutil.disk_usage(self.path)
            if disk.free - size < min(_KEEP_FREE * disk.total, 1e10):
                return False
            Path(path).parent.mkdir(0o700, exist_ok=True)
            with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
                file.truncate(length)
                if is_counted := self._change_count(size, lambda used: used + size <= self.size):
                    file.writelines([_header(key, parts), *parts])
            if is_counted:
                os.replace(draft, path)
                return True
        with contextlib.suppress(OSError):
            Path(draft).unlink(missing_ok=True)
            self._change_count(-size * is_counted)
        return False


def _header(key: int, parts: Sequence[Any]) -> bytes:
    digest = xxhash.xxh3_128()
    for part in parts:
        digest.update(part)
    return _HEADER.pack(_MAGIC, key.to_bytes(16, "big"), sum(map(len, parts)), digest.digest())
