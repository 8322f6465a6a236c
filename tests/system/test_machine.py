import os

import pytest

from stoker import ranks
from stoker.sizes import format_size, parse_size
from stoker.system import limits

VERSION_2 = {
    "proc/self/cgroup": "0::/job/step",
    "sys/fs/cgroup/job/cpu.max": "250000 100000",
    "sys/fs/cgroup/job/memory.max": "1000",
    "sys/fs/cgroup/job/memory.current": "900",
    "sys/fs/cgroup/job/memory.stat": "anon 600\ninactive_file 200\nactive_file 100",
    "sys/fs/cgroup/job/step/cpu.max": "max 100000",
    "sys/fs/cgroup/job/step/memory.max": "max",
}
VERSION_1 = {
    "proc/self/cgroup": "4:memory:/not/mounted\n2:cpu,cpuacct:/",
    "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "250000",
    "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": "1000",
    "sys/fs/cgroup/memory/memory.usage_in_bytes": "900",
    "sys/fs/cgroup/memory/memory.stat": "inactive_file 1\ntotal_inactive_file 300",
}


@pytest.mark.parametrize("files", [VERSION_1, VERSION_2])
def test_cgroup_limits(tmp_path, files):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(limits.cpu_quotas(limits.cgroups("cpu", tmp_path))) == [2.5]
    assert list(limits.memory_limits(limits.cgroups("memory", tmp_path))) == [(1000, 400)]


@pytest.mark.parametrize(
    ("environment", "allowed", "share"),
    [
        ({}, 64, 64),
        ({"LOCAL_WORLD_SIZE": "8"}, 64, 8),
        ({"LOCAL_WORLD_SIZE": "4"}, 8, 2),
        ({"SLURM_STEP_TASKS_PER_NODE": "8(x2)"}, 8, 8),
        ({"RANK": "1", "WORLD_SIZE": "4"}, 64, 16),
    ],
)
def test_ranks_share_the_cores(monkeypatch, environment, allowed, share):
    monkeypatch.setattr(os, "environ", environment)
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(allowed), raising=False)
    monkeypatch.setattr(limits, "cgroups", lambda _: [])
    assert ranks.cores_for_rank() == share


@pytest.mark.parametrize(
    ("text", "size"), [("8GB", 8 * 10**9), ("1.5 MiB", 3 << 19), ("2k", 2000), (1e3, 1000), (7, 7)]
)
def test_sizes(text, size):
    assert parse_size(text, "limit") == size


@pytest.mark.parametrize("bad", ["", "GB", "8 apples", 0, -1, True, float("inf"), None])
def test_a_bad_size_names_the_option(bad):
    with pytest.raises(ValueError, match="limit must be a positive number of bytes"):
        parse_size(bad, "limit")


def test_sizes_print_short():
    assert [format_size(n) for n in (12, 1234, 8e9)] == ["12 B", "1.2 kB", "8.0 GB"]
