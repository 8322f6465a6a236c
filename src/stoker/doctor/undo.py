"""Undoes a script's changes to files, from the journal of `boot/stoker_journal.py`.

Nothing is deleted: what the script wrote moves to a folder of its own.
"""

import contextlib
import filecmp
import json
import math
import os
import shutil
from pathlib import Path

JOURNAL, LOOP_BEGAN = "journal", "loop-began"
"""Files in the doctor's folder. The second is touched when the loop that is stopped begins."""
_LISTED = 4


class _Undoing:
    def __init__(self, folder: Path) -> None:
        self.aside = folder / "written"
        self.restored: dict[str, None] = {}
        self.failed: list[str] = []
        self._count = 0
        self._new: set[str] = set()
        marker = folder / LOOP_BEGAN
        self._began = marker.stat().st_mtime_ns if marker.exists() else math.inf

    def _place_for(self, path: Path) -> Path:
        self._count += 1
        self.aside.mkdir(exist_ok=True)
        return self.aside / f"{self._count}-{path.name}"

    def made(self, name: str) -> None:
        """Take away what the loop wrote, or a real run might resume from it. Downloads stay."""
        self._new.add(name)
        if (path := Path(name)).is_dir() and not path.is_symlink():
            for child in list(path.iterdir()):
                self.made(str(child))
            with contextlib.suppress(OSError):
                path.rmdir()
        elif os.path.lexists(path) and path.lstat().st_mtime_ns >= self._began:
            shutil.move(path, self._place_for(path))

    def saved(self, name: str, backup: str) -> None:
        path, saved = Path(name), Path(backup)
        are_files = all(x.is_file() and not x.is_symlink() for x in (path, saved))
        if are_files and filecmp.cmp(path, saved, shallow=False):
            return
        if are_files:  # in place, so that its owner and its other names stay
            shutil.copy2(path, self._place_for(path))
            shutil.copy2(saved, path)
        else:
            if os.path.lexists(path):
                shutil.move(path, self._place_for(path))
            path.parent.mkdir(parents=True, exist_ok=True)
            shutil.move(saved, path)
        self.restored[name] = None

    def moved(self, source: str, target: str) -> None:
        if source in self._new and os.path.lexists(source):  # as when logs are rotated
            shutil.move(source, self._place_for(Path(source)))
        if os.path.lexists(target) and not os.path.lexists(source):
            os.makedirs(os.path.dirname(source), exist_ok=True)
            shutil.move(target, source)
            self.restored[source] = None
        self._new.discard(source)


def undo(folder: Path) -> list[str]:
    """Undo the journal from its end, clear the doctor's folder, and return notes for the report."""
    undoing, journal = _Undoing(folder), folder / JOURNAL
    for line in reversed(journal.read_text().splitlines()):
        try:
            action, *paths = json.loads(line)
        except ValueError:  # its writer was killed in mid-line, and so before the change
            continue
        try:
            getattr(undoing, action)(*paths)
        except OSError as error:
            undoing.failed.append(f"A change could not be undone ({error}). See {journal}.")
    if undoing.failed:
        return undoing.failed
    notes = []
    if names := [os.path.basename(x) for x in undoing.restored]:
        listed = ", ".join(names[:_LISTED]) + ", ..." * (len(names) > _LISTED)
        notes.append(f"Files that the script changed were put back: {listed}")
    if undoing.aside.exists():
        notes.append(f"What the training loop wrote was moved to {undoing.aside}")
        for path in set(folder.iterdir()) - {undoing.aside}:
            shutil.rmtree(path, ignore_errors=True)  # which leaves files and links alone
            path.unlink(missing_ok=True)
    else:
        shutil.rmtree(folder, ignore_errors=True)
    return notes
