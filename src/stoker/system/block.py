"""Shared memory that a dataset holds, and that every worker inherits. Any process."""

import os
from collections.abc import Callable
from multiprocessing import context
from typing import Any, Protocol

from stoker.system import files
from stoker.system.memory import File, SharedMemory


class Ticket(Protocol):
    """A descriptor that is being passed to a new process."""

    def detach(self) -> int: ...


def starting_a_process() -> bool:
    """Return whether the pickle being written is for a new process, and so can carry files."""
    return context.get_spawning_popen() is not None


class Block:
    """A shared file that stays open in forked children, which may pass it to spawned ones."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        files.keep_from_children(descriptor)

    @classmethod
    def unnamed(cls, size: int) -> "Block":
        return cls(File.unnamed(size, as_file=True).detach())

    @classmethod
    def open(cls, path: os.PathLike[str]) -> "Block":
        return cls(files.open_path(os.fspath(path)))

    def resize(self, size: int) -> None:
        files.resize(self.descriptor, size)

    def ticket(self) -> Ticket:
        return files.ticket(self.descriptor)  # type: ignore[no-any-return]

    def map(self, *, touch: bool = False) -> SharedMemory:
        file = File(self.descriptor)
        try:
            return SharedMemory(file, files.size_of(self.descriptor), touch=touch)
        finally:
            file.detach()

    def write(self, data: Any, offset: int) -> None:
        """Write at an offset. A full disk raises here, where a write to a mapping gets SIGBUS."""
        files.write(self.descriptor, memoryview(data).cast("B"), offset)

    def read_into(self, view: memoryview, offset: int) -> None:
        files.read_into(self.descriptor, view, offset)

    def __del__(self, _close: Callable[[int], None] = files.close) -> None:
        _close(self.descriptor)
