"""Finding this process's rank in a job, and its share of the machine. Any process."""

import contextlib
import os
import re
from typing import Any

import torch.distributed

from stoker.system import limits, siblings

_RANK_COUNTS = (
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",
    "MV2_COMM_WORLD_LOCAL_SIZE",
    "PMI_LOCAL_SIZE",
    "PALS_LOCAL_SIZE",
    "HOROVOD_LOCAL_SIZE",
)
_NODE_COUNTS = "SLURM_STEP_NUM_NODES", "SLURM_JOB_NUM_NODES", "SLURM_NNODES"
_LOOPBACK = re.compile(r"localhost|::1|127(\.\d+){3}")


def _variable(name: str) -> int:
    """Return the value of an environment variable, or 0 if it is not a number."""
    text = os.environ.get(name, "")
    return int(text) if text.isdigit() else 0


def _has_group() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def rank_and_world() -> tuple[int, int]:
    if _has_group():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    rank, world = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    return (int(rank), int(world)) if rank.isdigit() and world.isdigit() else (0, 1)


def local_ranks() -> int:
    """Return how many ranks of this job run on this machine.

    The other ranks are never asked, since they may not be making a loader at the same time.
    """
    if count := _variable("LOCAL_WORLD_SIZE"):
        return count
    # A launcher's only task on a node may have started the ranks itself.
    if (count := max(*map(_variable, _RANK_COUNTS), _slurm_tasks())) > 1:
        return count
    rank, world = rank_and_world()
    if world == 1 or _LOOPBACK.fullmatch(_rendezvous_host()):
        return world
    if (node := _variable("NODE_RANK")) and "LOCAL_RANK" in os.environ:  # as Lightning sets them
        count, rest = divmod(rank - _variable("LOCAL_RANK"), node)
        if count > 0 and not rest:
            return count
    is_rank = _has_group() and torch.utils.data.get_worker_info() is None
    if is_rank and 1 < (count := siblings.count(os.getpid())) <= world:  # as under `mp.spawn`
        return count
    if nodes := next(filter(None, map(_variable, _NODE_COUNTS)), 0):
        return -(-world // nodes)
    return min(world, torch.cuda.device_count() or world)


def _slurm_tasks() -> int:
    """Return this node's task count in the SLURM step, from a list such as "4(x2),3"."""
    parts = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    counts = [int(tasks) for tasks, nodes in parts for _ in range(int(nodes or 1))]
    return counts[node] if (node := _variable("SLURM_NODEID")) < len(counts) else 0


def _rendezvous_host() -> str:
    """Return the rendezvous host, or an empty string if it is unknown, as with file://."""
    store: Any = None
    if _has_group():
        with contextlib.suppress(AttributeError, RuntimeError):
            store = torch.distributed.group.WORLD.get_group_store()  # type: ignore[union-attr]
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    return str(getattr(store, "host", os.environ.get("MASTER_ADDR", "")))


def cores_for_rank() -> float:
    """Return this rank's share of the cores. A rank that is bound to its own cores gets those."""
    count, allowed = local_ranks(), limits.allowed_cores()
    available = limits.cpuset_size(limits.cgroups("cpuset"))
    bound = allowed * count <= available and "LOCAL_WORLD_SIZE" not in os.environ
    quotas = [quota / count for quota in limits.cpu_quotas(limits.cgroups("cpu"))]
    return min([allowed if bound else allowed / count, *quotas])
