"""The Linux and macOS version of `FileLock`. Any process."""

import contextlib
import fcntl
import os
import threading
from collections.abc import Iterator

from stoker.system.block import Block


class FileLock:
    """Locks on single bytes of a block.

    A POSIX lock belongs to a process, so threads first take the thread lock `turn`. All blocks
    share that one lock, because threads that held locks on two blocks at once would look like a
    deadlock to the kernel.
    """

    turn = threading.RLock()

    def __init__(self, block: Block) -> None:
        self._block = block

    @contextlib.contextmanager
    def holding(self, byte: int) -> Iterator[None]:
        with self.turn:
            try:
                fcntl.lockf(self._block.descriptor, fcntl.LOCK_EX, 1, byte)
                yield
            finally:
                fcntl.lockf(self._block.descriptor, fcntl.LOCK_UN, 1, byte)

    def claim(self, byte: int) -> bool:
        """Lock a byte for the life of this process. Return False if another process holds it."""
        try:
            fcntl.lockf(self._block.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, byte)
        except (BlockingIOError, PermissionError):
            return False
        return True

    def close_duplicate(self, descriptor: int) -> None:
        """Close a descriptor of the block while no thread holds a lock.

        Closing any descriptor of a file drops all of this process's locks on it, claims included.
        """
        with self.turn:
            os.close(descriptor)


os.register_at_fork(after_in_child=lambda: setattr(FileLock, "turn", threading.RLock()))
