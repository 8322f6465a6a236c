"""The cores and memory that this process may use, within its cgroups. Any process."""

import contextlib
import functools
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

MAX_WAIT_SECONDS = 86_400.0
"""The longest single wait, in seconds. `poll` overflows at 25 days, so longer waits are split."""
_NO_LIMIT = 1 << 60


@functools.cache
def cgroups(controller: str, root: Path = Path("/")) -> list[Path]:
    """Return the folders of this process's cgroup and its visible ancestors, innermost first."""
    folders = []
    for line in _lines(root / "proc/self/cgroup"):
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            subtree, mount = _mount(controllers, root)
            own = Path(path).relative_to(subtree if Path(path).is_relative_to(subtree) else "/")
            folders += [root / mount.lstrip("/") / part for part in (own, *own.parents)]
    return [folder for folder in folders if folder.is_dir()]


def _mount(controllers: str, root: Path) -> tuple[str, str]:
    """Return the root cgroup of a hierarchy's mount, and its mount point.

    `controllers` is empty for cgroup version 2.
    """
    for line in reversed(_lines(root / "proc/self/mountinfo")):
        place, _, source = line.partition(" - ")
        kind, *_, options = source.split(" ")
        is_named = kind == "cgroup" and set(controllers.split(",")) <= set(options.split(","))
        if is_named or (kind == "cgroup2" and not controllers):
            subtree, mount = place.split(" ")[3:5]
            return subtree, mount
    return "/", f"/sys/fs/cgroup/{controllers}"


def _lines(file: Path) -> list[str]:
    try:
        return os.fsdecode(file.read_bytes()).splitlines()
    except OSError:
        return []


def _words(folder: Path, *names: str) -> list[str]:
    """Return the words in the first of the named files that exists."""
    for name in names:
        with contextlib.suppress(OSError):
            return (folder / name).read_text().split()
    return []


def cpu_quotas(folders: list[Path]) -> Iterator[float]:
    for folder in folders:
        words = _words(folder, "cpu.max", "cpu.cfs_quota_us") + _words(folder, "cpu.cfs_period_us")
        if len(words) == 2 and words[0].isdigit():
            yield int(words[0]) / int(words[1])


def _numbers(folder: Path, *names: str) -> list[int]:
    """Return the values of the named files that exist and hold a number rather than "max"."""
    return [int(word) for name in names for word in _words(folder, name) if word.isdigit()]


def memory_limits(folders: list[Path]) -> Iterator[tuple[int, int]]:
    """Yield (limit, free) for each cgroup with a limit. Reclaimable file pages count as free."""
    for folder in folders:
        words = _words(folder, "memory.stat")
        counts = dict(zip(words[::2], map(int, words[1::2]), strict=False))
        own = _numbers(folder, "memory.max", "memory.high", "memory.limit_in_bytes")
        # Version 1 also reports the limits of ancestors that a container cannot see.
        if (limit := min([*own, counts.get("hierarchical_memory_limit", _NO_LIMIT)])) < _NO_LIMIT:
            used = sum(_numbers(folder, "memory.current", "memory.usage_in_bytes"))
            cached = sum(
                counts.get(f"total_{kind}", counts.get(kind, 0))
                for kind in ("inactive_file", "active_file")
            )
            yield limit, max(0, limit - used + cached)


def spare_tasks(folders: list[Path]) -> int:
    """Return how many more processes and threads these cgroups allow."""
    spare = (
        limit - sum(_numbers(folder, "pids.current"))
        for folder in folders
        for limit in _numbers(folder, "pids.max")
    )
    return max(0, min(spare, default=_NO_LIMIT))


def cpuset_size(folders: list[Path]) -> int:
    """Return the number of cores in the innermost cpuset, or in the machine if there is none."""
    for folder in folders:
        for text in _words(folder, "cpuset.cpus.effective", "cpuset.effective_cpus", "cpuset.cpus"):
            spans = [part.split("-") for part in text.split(",")]
            return sum(int(span[-1]) - int(span[0]) + 1 for span in spans)
    return os.cpu_count() or 1


def memory() -> tuple[int, int]:
    """Return (limit, free) in bytes, for the machine or cgroup that has the least free memory."""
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
    """Return how many cores this process may run on. Other ranks may be using them too."""
    return min([allowed_cores(), *cpu_quotas(cgroups("cpu"))])


def _ulimit(name: str) -> int:
    if sys.platform == "win32":
        return _NO_LIMIT
    import resource

    limit = resource.getrlimit(getattr(resource, name))[0]
    return _NO_LIMIT if limit < 0 else min(limit, _NO_LIMIT)


def max_descriptors() -> int:
    return _ulimit("RLIMIT_NOFILE")


def max_workers() -> int:
    """Return how many workers `ulimit -n` allows.

    A launcher holds two descriptors for each worker, and a few of its own.
    """
    return max(1, (max_descriptors() - 16) // 2)


def max_mapped() -> int:
    """Return the largest mapping that `ulimit -f` allows and that leaves most of `ulimit -v`."""
    addresses = _ulimit("RLIMIT_AS") - psutil.Process().memory_info().vms
    return min(_ulimit("RLIMIT_FSIZE"), int(addresses) // 4)


def inherited() -> tuple[object, ...]:
    """Return the CPU affinity, descriptor limit and umask that a new process would start with."""
    cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None
    umask = None
    with contextlib.suppress(OSError), open("/proc/self/status") as status:
        umask = next((line for line in status if line.startswith("Umask")), None)
    return cores, _ulimit("RLIMIT_NOFILE"), umask
