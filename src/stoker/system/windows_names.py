"""A named block on Windows: a file in the user's temporary folder. Any process.

A file that a process has open cannot be deleted, so any file that can be deleted is stale.
"""

import contextlib
import os
import stat
from collections.abc import Callable
from multiprocessing.util import Finalize
from pathlib import Path

import psutil

from stoker.system import files
from stoker.system.block import Block
from stoker.system.windows_locks import Mutex


def user() -> str:
    return psutil.Process().username().replace("\\", "-")


def is_private(folder: Path) -> bool:
    """Return whether this is a real folder. The access list from Python's `mkdir` protects it."""
    return stat.S_ISDIR(folder.lstat().st_mode)


def attach(_name: str, entry: Path, prepare: Callable[[Block], None]) -> Block:
    with _turn().holding():
        for path in entry.parent.iterdir():
            _remove_if_stale(path)
        block = Block.open(entry)
        if not files.size_of(block.descriptor):
            prepare(block)
    Finalize(block, _release, (entry,), exitpriority=0)
    return block


def _turn() -> Mutex:
    return Mutex(f"names-{user()}")


def _remove_if_stale(path: Path) -> None:
    with contextlib.suppress(OSError):
        os.unlink(path)


def _release(entry: Path) -> None:
    with _turn().holding():
        _remove_if_stale(entry)
