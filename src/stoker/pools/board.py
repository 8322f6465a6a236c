"""A few pages that a worker writes and the trainer can read even after its death. Both sides."""

import faulthandler
import os

from stoker.fetch import progress
from stoker.transport.memory import File, Mapping

_SIZE = 64 << 10
_TEXT_AT = 4096


class Board:
    """The worker's `Progress`, then the Python stack that it leaves when it crashes."""

    def __init__(self, file: File) -> None:
        self._mapping = Mapping(file, _SIZE)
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

    def stack(self) -> str:
        text = bytes(self._mapping.view[_TEXT_AT:]).replace(b"\0", b"").decode(errors="replace")
        return text.partition("\nExtension modules:")[0].strip()
