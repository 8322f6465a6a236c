"""Shared pages that a worker writes, and that the trainer can read even after the worker dies."""

from stoker.fetch import progress
from stoker.system import signals
from stoker.system.memory import File, SharedMemory
from stoker.transport.tensors import lease

_SIZE = 256 << 10
_TEXT_AT = 4096


class StatusPage:
    """Holds the worker's `Progress`, and the stack that it writes at a crash or on request."""

    def __init__(self, file: File) -> None:
        self._mapping = SharedMemory(file, _SIZE)
        self._read_to = _TEXT_AT
        fields = lease(self._mapping).data[: 8 * progress.FIELDS].cast("q")
        self.progress: progress.Progress = fields  # type: ignore[assignment]

    @classmethod
    def create(cls) -> tuple["StatusPage", File]:
        file = File.unnamed(_SIZE, as_file=True)
        status_page = cls(file)
        status_page.progress[progress.BATCH] = progress.NOTHING
        status_page.progress[progress.POSITION] = progress.STARTING
        return status_page, file

    @staticmethod
    def record_crashes(file: File) -> None:
        signals.record_stacks(file, _TEXT_AT)

    def new_text(self) -> str:
        """Return the text that the worker has written since the last call."""
        text = bytes(self._mapping.view[self._read_to :]).partition(b"\0")[0]
        self._read_to += len(text)
        return text.decode(errors="replace")
