"""A named block on Linux and macOS. Any process.

Each name in use has a small file in a folder that only its user can enter. The file lists paths
that lead to the block, and each holder keeps a shared `flock` on it. The kernel drops that lock
however the holder dies, so a file that nobody has locked is stale, and anyone may remove it.

On Linux the paths are the holders' own descriptors in /proc. The memory itself then has no name,
and is freed when its last process exits. Elsewhere the block is a second file in the folder.
"""

import contextlib
import fcntl
import os
import stat
import warnings
from collections.abc import Callable
from multiprocessing.util import Finalize
from pathlib import Path

from stoker.system import host
from stoker.system.block import Block
from stoker.system.memory import File

_DATA = ".data"


def attach(name: str, entry: Path, prepare: Callable[[Block], None]) -> Block:
    folder = entry.parent
    with contextlib.ExitStack() as stack:
        stack.callback(_release, _locked(folder / "turn", fcntl.LOCK_EX), folder / "turn")
        for path in folder.iterdir():
            _remove_if_stale(path.with_suffix(""))
        hold = _locked(entry, fcntl.LOCK_SH)
        try:
            block = _find_or_create(name, entry, prepare)
        except BaseException:
            _release(hold, entry)
            raise
    # Unlike atexit, this also runs at the end of a rank that multiprocessing started.
    Finalize(block, _release, (hold, entry), exitpriority=0)
    return block


def _find_or_create(name: str, entry: Path, prepare: Callable[[Block], None]) -> Block:
    addresses = entry.read_text().splitlines()
    live = [address for address in addresses if _leads_to_block(address)]
    block = next(filter(None, map(_open, live)), None)
    data, folder = entry.with_suffix(_DATA), host.descriptor_folder()
    if block is None:
        if addresses:
            warnings.warn(
                f"Another process holds the cache named {name!r}, but this one cannot reach it, "
                "most likely because they run in separate containers. It keeps a copy of its own.",
                stacklevel=8,
            )
        data.unlink(missing_ok=True)
        flags = os.O_RDWR | os.O_CREAT | os.O_EXCL
        block = Block.unnamed(0) if folder else Block(os.open(data, flags, 0o600))
        prepare(block)
    path = f"{folder}/{block.descriptor}" if folder else str(data)
    own = f"{_identity(block.descriptor)} {path}"
    # Append, so that a process killed here cannot lose the other holders' addresses.
    if own not in addresses:
        with entry.open("a") as file:
            file.write(f"{own}\n")
    return block


def _identity(file: int | str | Path) -> str:
    status = os.stat(file)
    return f"{status.st_dev}:{status.st_ino}"


def _leads_to_block(address: str) -> bool:
    identity, _, path = address.partition(" ")
    try:
        return _identity(path) == identity
    except OSError:
        return False


def _open(address: str) -> Block | None:
    identity, _, path = address.partition(" ")
    try:
        block = Block(os.open(path, os.O_RDWR))
    except OSError:
        return None
    # The holder may have reused that descriptor's number since we looked.
    return block if _identity(block.descriptor) == identity else None


def user() -> int:
    return os.geteuid()


def is_private(folder: Path) -> bool:
    status = folder.lstat()
    return stat.S_ISDIR(status.st_mode) and status.st_uid == user() and not status.st_mode & 0o077


def _locked(path: Path, how: int) -> File:
    """Open and lock the file at `path`, retrying if it is removed as stale in the meantime."""
    while True:
        file = File(os.open(path, os.O_RDWR | os.O_CREAT, 0o600))
        fcntl.flock(file.descriptor, how)
        with contextlib.suppress(FileNotFoundError):
            if _identity(file.descriptor) == _identity(path):
                return file


def _remove_if_stale(path: Path) -> None:
    with contextlib.suppress(OSError), contextlib.closing(File(os.open(path, os.O_RDWR))) as file:
        fcntl.flock(file.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if _identity(file.descriptor) == _identity(path):
            path.with_suffix(_DATA).unlink(missing_ok=True)
            path.unlink()


def _release(hold: File, path: Path) -> None:
    # Closing alone would not unlock it while a child that is being forked has a copy.
    fcntl.flock(hold.descriptor, fcntl.LOCK_UN)
    hold.close()
    _remove_if_stale(path)
