"""Notes each change that a script makes to files before it happens, so that it can be undone.

This runs in the script and in its children under `stoker doctor`, and imports only the standard
library. `stoker/doctor/undo.py` reads the journal.
"""

import json
import os
import shutil
import sys
import threading
import uuid
from collections.abc import Callable
from typing import Any

_IGNORED = {".cache", "__pycache__"}
"""Folders that libraries keep consistent themselves, and that undoing a part of would damage."""
_DEVICES = "/dev/", "/proc/", "/sys/"
_MAX_UPDATED_BYTES = 256 << 20
"""A bigger file that is opened for updating is most likely data that is only read, as by memmap."""
_EVENTS = {"open", "os.truncate", "os.mkdir", "os.remove", "os.rmdir", "shutil.rmtree"}
_EVENTS |= {"os.rename", "os.link", "os.symlink"}


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)


class Journal:
    """Writes one line for each change: "made", "saved" or "moved"."""

    def __init__(self, folder: str) -> None:
        self._folder = os.path.realpath(folder)
        self._journal = os.path.join(self._folder, "journal")
        self._made: set[str] = set()
        self._copied: set[str] = set()
        self._thread = threading.local()

    def on_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        # A process may outlive the doctor, whose journal is then gone.
        if getattr(self._thread, "is_busy", False) or not os.path.exists(self._journal):
            return
        self._thread.is_busy = True
        try:
            self._note(event, arguments)
        except OSError as error:
            # An exception could be caught by a script that then goes on to lose the file.
            print(f"stoker: stopped, as a file could not be saved: {error}", file=sys.stderr)
            os._exit(1)
        finally:
            self._thread.is_busy = False

    def _note(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open":
            self._write(arguments[0], is_update=not arguments[2] & (os.O_TRUNC | os.O_WRONLY))
        elif event == "os.truncate":
            self._write(arguments[0], is_update=False)
        elif event == "os.rename":
            self._rename(self._path(arguments[0]), self._path(arguments[1]))
        elif event in ("os.link", "os.symlink"):
            self._create(self._path(arguments[1]))
        elif event == "os.mkdir":
            self._create(self._path(arguments[0]))
        elif arguments[1:] in ((), (-1,), (None,)):  # else it is a part of a tree that is saved
            path = self._path(arguments[0])
            if path and (event == "shutil.rmtree" or not _has_contents(path)):
                self._save(path, _link_or_copy)

    def _path(self, name: Any, *, follows: bool = False) -> str | None:
        """Return a name's full path, or None if changes to it need no note."""
        if not isinstance(name, (str, bytes, os.PathLike)):
            return None
        parent, last = os.path.split(os.path.abspath(os.fsdecode(name)))
        if os.path.join(parent, "").startswith(_DEVICES):
            return None
        path = os.path.join(os.path.realpath(parent), last)
        path = os.path.realpath(path) if follows else path
        parts = path.split(os.sep)
        ancestors = {os.sep.join(parts[:end]) for end in range(1, len(parts) + 1)}
        is_noted = self._folder in ancestors or not self._made.isdisjoint(ancestors)
        return None if is_noted or not _IGNORED.isdisjoint(parts) else path

    def _append(self, *entry: str) -> None:
        with open(self._journal, "a", encoding="ascii") as file:
            file.write(json.dumps(entry) + "\n")

    def _create(self, path: str | None) -> None:
        if path and not os.path.lexists(path):
            self._made.add(path)
            self._append("made", path)

    def _write(self, name: Any, *, is_update: bool) -> None:
        self._create(path := self._path(name, follows=True))
        if not path or path in self._copied or not os.path.isfile(path):
            return
        is_data = is_update and os.path.getsize(path) > _MAX_UPDATED_BYTES
        if not is_data and os.access(path, os.R_OK | os.W_OK):
            self._save(path, shutil.copy2)
            self._copied.add(path)

    def _save(self, path: str, copy: Callable[[str, str], object]) -> None:
        """Save what is at a path. A hard link will do only for a file that is being removed."""
        backup = os.path.join(self._folder, uuid.uuid4().hex)
        if os.path.islink(path):
            os.symlink(os.readlink(path), backup)
        elif os.path.isdir(path):
            shutil.copytree(path, backup, symlinks=True, copy_function=copy)
        elif os.path.isfile(path):
            copy(path, backup)
        else:
            return
        self._append("saved", path, backup)

    def _rename(self, source: str | None, target: str | None) -> None:
        self._copied.clear()
        if target and not _has_contents(target):
            self._save(target, _link_or_copy)
        if not (source and os.path.lexists(source)):
            self._create(target)
        elif target:
            self._append("moved", source, target)
        else:  # it moves to a place where later changes are not noted
            self._save(source, shutil.copy2)


def _has_contents(path: str) -> bool:
    """Whether this is a folder with entries, which only `rmtree` can remove."""
    return os.path.isdir(path) and not os.path.islink(path) and bool(os.listdir(path))


def start(folder: str) -> None:
    journal = Journal(folder)

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        # Most calls are for other events or for reading, and must be quick.
        if event in _EVENTS and (event != "open" or arguments[2] & (os.O_WRONLY | os.O_RDWR)):
            journal.on_event(event, arguments)

    sys.addaudithook(hook)
