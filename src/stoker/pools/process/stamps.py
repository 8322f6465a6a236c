"""The files behind the user's modules, to tell when a fresh import would differ. In a launcher."""

import contextlib
import os
from collections.abc import Mapping

from stoker.pools.process import imported


class Stamps:
    def __init__(self) -> None:
        self.named: set[str] = set()
        self._files: dict[str, str] = {}
        self._stamps: dict[str, object] = {}

    def record(self, wanted: Mapping[str, str | None]) -> None:
        # Installed packages have thousands of files, so only those named by a spec are watched.
        self.named.update(wanted)
        for name in imported.user_modules() | self.named:
            if path := imported.file_of(name):
                self._files.setdefault(name, path)
                self._stamps.setdefault(path, _stamp(path))

    def are_stale(self, wanted: Mapping[str, str | None]) -> bool:
        moved = any(
            path and os.path.realpath(here) != os.path.realpath(path)
            for name, path in wanted.items()
            if (here := self._files.get(name) or imported.file_of(name)) and here != path
        )
        return moved or any(_stamp(path) != stamp for path, stamp in self._stamps.items())


def _stamp(path: str) -> object:
    with contextlib.suppress(OSError):
        status = os.stat(path)
        return status.st_mtime_ns, status.st_size
    return None
