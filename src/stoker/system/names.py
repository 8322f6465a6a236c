"""Named shared memory, which unrelated processes of one user can find. Any process.

The processes meet through a small file in a private temporary folder. After a SIGKILL, that file
stays until the user next opens a name. On macOS and Windows, the memory's contents stay with it.
"""

import contextlib
import hashlib
import socket
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from stoker.system.block import Block

if sys.platform == "win32":
    from stoker.system import windows_names as _platform
else:
    from stoker.system import posix_names as _platform

user = _platform.user


def attach(name: str, prepare: Callable[[Block], None]) -> Block:
    """Return the block with that name. The name lasts as long as this process keeps the block.

    If no such block exists yet, `prepare` is called on an empty one before any other process can
    see it.
    """
    folder = Path(tempfile.gettempdir()) / f"stoker-{user()}"
    make_private(folder, "A named cache", "Remove it, or set TMPDIR to another place.")
    key = f"{socket.gethostname()} {name}".encode(errors="surrogatepass")
    return _platform.attach(name, folder / hashlib.sha256(key).hexdigest()[:32], prepare)


def make_private(folder: Path, needer: str, remedy: str) -> None:
    with contextlib.suppress(FileExistsError):
        folder.mkdir(0o700)
    if not _platform.is_private(folder):
        raise PermissionError(
            f"{needer} needs {folder} to be a folder that you own and nobody else can use. {remedy}"
        )
