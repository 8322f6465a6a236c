"""What this process may use of the machine: cores and memory, within cgroups. Any process."""

import contextlib
import functools
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

LONGEST_WAIT = 86_400.0
"""In seconds. `poll` overflows at 25 days, so a longer wait is made of several."""
_NO_LIMIT = 1 << 60


@functools.cache
def cgroups(controller: str, root: Path = Path("/")) -> list[Path]:
    """The folders of this process's cgroup and its ancestors, in either version's layout."""
    folders = []
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                top, own = root / "sys/fs/cgroup" / controllers, Path(path.lstrip("/"))
                folders += [top / part for part in (own, *own.parents)]
    return [folder for folder in folders if folder.is_dir()]


def _words(folder: Path, *names: str) -> list[str]:
    """The words in the first of these files that exists."""
    for name in names:
        with contextlib.suppress(OSError):
            return (folder / name).read_text().split()
    return []


def cpu_quotas(folders: list[Path]) -> Iterator[float]:
    for folder in folders:
        words = _words(folder, "cpu.max", "cpu.cfs_quota_us") + _words(folder, "cpu.cfs_period_us")
        if len(words) == 2 and words[0].isdigit():
            yield int(words[0]) / int(words[1])


def memory_limits(folders: list[Path]) -> Iterator[tuple[int, int]]:
    """(limit, free) for each cgroup that sets one. File pages that can be dropped count as free."""
    for folder in folders:
        limit = _words(folder, "memory.max", "memory.limit_in_bytes")
        if limit and limit[0].isdigit() and int(limit[0]) < _NO_LIMIT:
            used = _words(folder, "memory.current", "memory.usage_in_bytes") or ["0"]
            words = _words(folder, "memory.stat")
            counts = dict(zip(words[::2], map(int, words[1::2]), strict=False))
            cached = sum(
                counts.get(f"total_{kind}", counts.get(kind, 0))
                for kind in ("inactive_file", "active_file")
            )
            yield int(limit[0]), max(0, int(limit[0]) - int(used[0]) + cached)


def memory() -> tuple[int, int]:
    """(limit, free) in bytes, for the machine or for the cgroup that has least room."""
    system = psutil.virtual_memory()
    limits = [(system.total, system.available), *memory_limits(cgroups("memory"))]
    return min(limits, key=lambda pair: pair[1])


def free_memory() -> int:
    return memory()[1]


def allowed_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def cores() -> float:
    """The cores that this process may run on, which other ranks may be using too."""
    return min([allowed_cores(), *cpu_quotas(cgroups("cpu"))])


def _ulimit(name: str) -> int:
    if sys.platform == "win32":
        return _NO_LIMIT
    import resource

    limit = resource.getrlimit(getattr(resource, name))[0]
    return _NO_LIMIT if limit < 0 else min(limit, _NO_LIMIT)


def most_descriptors() -> int:
    return _ulimit("RLIMIT_NOFILE")


def most_workers() -> int:
    """A launcher holds two descriptors for each worker, and a few of its own."""
    return max(1, (most_descriptors() - 16) // 2)


def most_mapped() -> int:
    """The size of a mapped file that `ulimit -f` allows and that leaves most of `ulimit -v`."""
    addresses = _ulimit("RLIMIT_AS") - psutil.Process().memory_info().vms
    return min(_ulimit("RLIMIT_FSIZE"), int(addresses) // 4)
