"""The processes that multiprocessing started along with this one. Any process."""

import functools
import multiprocessing
import re

import psutil


@functools.cache
def count(pid: int) -> int:
    """Count the parent's children that run the same command, or return 0 if there is no parent."""
    if (parent := multiprocessing.parent_process()) is None:
        return 0
    try:
        children = psutil.Process(parent.pid).children()
    except psutil.Error:
        return 0
    return list(map(_command, children)).count(_command(psutil.Process(pid)))


def _command(process: psutil.Process) -> str | None:
    try:
        return re.sub(r"\d+", "", " ".join(process.cmdline()))  # descriptor numbers differ
    except psutil.Error:
        return None
