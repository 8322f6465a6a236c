"""`FileLock` on Linux and macOS. Any process."""

import contextlib
import fcntl
import os
import threading
from collections.abc import Iterator

from stoker.system.block import Block


class FileLock:
    """On single bytes of a block.

    A POSIX lock belongs to a process, so its threads take turns first. One turn serves every
    block: threads that held the locks of two at once would look like a deadlock to the kernel.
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
        """For as long as this process lives, unless another has it."""
        try:
            fcntl.lockf(self._block.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, byte)
        except (BlockingIOError, PermissionError):
            return False
        return True

    def close_duplicate(self, descriptor: int) -> None:
        """Closing any descriptor of a file drops this process's locks on it, claims included."""
        with self.turn:
            os.close(descriptor)


os.register_at_fork(after_in_child=lambda: setattr(FileLock, "turn", threading.RLock()))
