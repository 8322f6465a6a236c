"""Telling the user's own modules from installed libraries. Any process."""

import functools
import importlib.machinery
import os
import sys
import sysconfig

from stoker.introspect import walk

_STDLIB = os.path.join(sysconfig.get_path("stdlib"), "")
_PACKAGE_FOLDERS = {"site-packages", "dist-packages"}


def file_of(name: str) -> str | None:
    path = (walk.instance_dict(sys.modules.get(name)) or {}).get("__file__")
    return path if isinstance(path, str) else None


def is_installed(path: str) -> bool:
    """Return whether the path lies in the standard library or a folder of installed packages."""
    return path.startswith(_STDLIB) or not _PACKAGE_FOLDERS.isdisjoint(path.split(os.sep))


def is_users(name: object) -> bool:
    """Return whether the name is the script's, or that of a module that is not installed."""
    if not isinstance(name, str) or name.partition(".")[0] == "stoker":
        return False
    return name in ("__main__", "__mp_main__") or _is_users_file(file_of(name))


@functools.cache
def _is_users_file(path: str | None) -> bool:
    return (
        path is not None
        and path.endswith(tuple(importlib.machinery.all_suffixes()))
        and os.path.dirname(path) != ""  # torch.ops claims to come from "_ops.py"
        and not is_installed(path)
    )
