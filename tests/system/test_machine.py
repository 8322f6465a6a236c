import contextlib
import os

import pytest
import torch
from torch.testing._internal.distributed.fake_pg import FakeStore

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


HIDDEN_ANCESTOR = VERSION_1 | {
    "sys/fs/cgroup/memory/memory.limit_in_bytes": "9223372036854771712",
    "sys/fs/cgroup/memory/memory.stat": "total_inactive_file 300\nhierarchical_memory_limit 1000",
}
THROTTLED = VERSION_2 | {
    "sys/fs/cgroup/job/memory.max": "5000",
    "sys/fs/cgroup/job/memory.high": "1000",
}
MOUNTED_ELSEWHERE = {
    "proc/self/cgroup": "2:cpuacct,cpu:/pod/box/job\n0::/job/step",
    "proc/self/mountinfo": "1 0 0:1 /pod/box /v1/cpu rw shared:1 - cgroup cgroup rw,cpu,cpuacct\n"
    "2 0 0:2 / /v2 rw - cgroup2 none rw\n3 0 0:3 / /tmp rw - tmpfs tmpfs rw",
    "v1/cpu/job/cpu.cfs_quota_us": "250000",
    "v1/cpu/job/cpu.cfs_period_us": "100000",
    **{x.replace("sys/fs/cgroup", "v2"): text for x, text in VERSION_2.items() if "memory" in x},
}


def write_tree(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


@pytest.mark.parametrize(
    "files", [VERSION_1, VERSION_2, HIDDEN_ANCESTOR, THROTTLED, MOUNTED_ELSEWHERE]
)
def test_cgroup_limits(tmp_path, files):
    write_tree(tmp_path, files)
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


def test_ranks_share_a_containers_cpuset_and_its_tasks_are_counted(tmp_path, monkeypatch):
    files = {"cpuset.cpus.effective": "0-5,8,10", "pids.max": "30", "pids.current": "18"}
    write_tree(tmp_path, files | {"inner/pids.max": "max", "inner/pids.current": "2"})
    folders = [tmp_path / "inner", tmp_path]
    monkeypatch.setattr(os, "environ", {"RANK": "1", "WORLD_SIZE": "4"})
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8), raising=False)
    monkeypatch.setattr(limits, "cgroups", lambda _: folders)
    assert (ranks.cores_for_rank(), limits.spare_tasks(folders)) == (2, 12)


@pytest.mark.parametrize(
    ("environment", "count"),
    [
        ({}, 8),
        ({"MASTER_ADDR": "node-0"}, 8),
        ({"MASTER_ADDR": "127.0.1.1"}, 64),
        ({"LOCAL_WORLD_SIZE": "1", "SLURM_STEP_TASKS_PER_NODE": "4"}, 1),
        ({"MV2_COMM_WORLD_LOCAL_SIZE": "4"}, 4),
        ({"SLURM_STEP_TASKS_PER_NODE": "6(x10),4", "SLURM_NODEID": "10"}, 4),
        ({"SLURM_STEP_TASKS_PER_NODE": "1(x16)", "SLURM_STEP_NUM_NODES": "16"}, 4),
        ({"NODE_RANK": "2", "LOCAL_RANK": "1"}, 4),
    ],
)
def test_local_ranks_of_64_with_8_gpus_on_the_node(monkeypatch, environment, count):
    monkeypatch.setattr(os, "environ", environment)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    with fake_group(9, 64, FakeStore()):
        assert ranks.local_ranks() == count


def test_ranks_that_met_on_loopback_are_all_local(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    with fake_group(0, 4, torch.distributed.TCPStore("127.0.0.1", 0, is_master=True)):
        assert ranks.local_ranks() == 4


@contextlib.contextmanager
def fake_group(rank, world, store):
    torch.distributed.init_process_group("fake", rank=rank, world_size=world, store=store)
    try:
        yield
    finally:
        torch.distributed.destroy_process_group()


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
