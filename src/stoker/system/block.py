"""Shared memory that a dataset holds, and that every worker inherits. Any process."""

import os
from collections.abc import Callable
from multiprocessing import context, reduction
from typing import Any, Protocol

from stoker.system.memory import File, SharedMemory, write_at


class Ticket(Protocol):
    """A descriptor on its way to a process that is being started."""

    def detach(self) -> int: ...


def starting_a_process() -> bool:
    """Whether the pickle being written is for a new process, and so can carry descriptors."""
    return context.get_spawning_popen() is not None


class Block:
    """A file that stays open in forked children, which may pass it on to a spawn of their own."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        os.set_inheritable(descriptor, False)

    @classmethod
    def unnamed(cls, size: int) -> "Block":
        block = cls(File.unnamed(size).detach())
        os.fchmod(block.descriptor, 0o600)
        return block

    def resize(self, size: int) -> None:
        os.ftruncate(self.descriptor, size)

    def ticket(self) -> Ticket:
        return reduction.DupFd(self.descriptor)

    def map(self, *, touch: bool = False) -> SharedMemory:
        file = File(self.descriptor)
        try:
            return SharedMemory(file, os.fstat(self.descriptor).st_size, touch=touch)
        finally:
            file.detach()

    def write(self, data: Any, offset: int) -> None:
        """Where there is no room this raises, whereas a write to a mapping would be SIGBUS."""
        write_at(self.descriptor, memoryview(data).cast("B"), offset)

    def read_into(self, view: memoryview, offset: int) -> None:
        while view and (count := os.preadv(self.descriptor, [view], offset)):
            view, offset = view[count:], offset + count

    def __del__(self, _close: Callable[[int], None] = os.close) -> None:
        _close(self.descriptor)
