"""A few pages that a worker writes and the trainer can read even after its death. Both sides."""

import faulthandler
import os
import signal

from stoker.fetch import progress
from stoker.system.memory import File, Mapping

_SIZE = 256 << 10
_TEXT_AT = 4096

STACK_SIGNAL = getattr(signal, "SIGURG", 0)
"""Has a worker write its stack. Until it listens, this signal does nothing."""


class Board:
    """The worker's `Progress`, then the Python stack that it leaves when it crashes or is asked."""

    def __init__(self, file: File) -> None:
        self._mapping = Mapping(file, _SIZE)
        self._read_to = _TEXT_AT
        fields = self._mapping.lease().data[: 8 * progress.FIELDS].cast("q")
        self.progress: progress.Progress = fields  # type: ignore[assignment]

    @classmethod
    def create(cls) -> tuple["Board", File]:
        file = File.unnamed(_SIZE)
        board = cls(file)
        board.progress[progress.BATCH] = progress.NOTHING
        board.progress[progress.POSITION] = progress.STARTING
        return board, file

    @staticmethod
    def record_crashes(file: File) -> None:
        os.lseek(file.descriptor, _TEXT_AT, os.SEEK_SET)
        faulthandler.enable(file.descriptor)
        faulthandler.register(STACK_SIGNAL, file.descriptor)

    def new_text(self) -> str:
        """What the worker has written since the last call."""
        text = bytes(self._mapping.view[self._read_to :]).partition(b"\0")[0]
        self._read_to += len(text)
        return text.decode(errors="replace")
