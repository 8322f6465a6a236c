"""This process among the ranks of a job, and its share of the machine. Any process."""

import os

import torch.distributed

from stoker.system import limits

_RANK_COUNTS = (
    "LOCAL_WORLD_SIZE",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",
    "SLURM_STEP_TASKS_PER_NODE",
)
_LOOPBACK = ("localhost", "127.0.0.1", "::1")


def rank_and_world() -> tuple[int, int]:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    rank, world = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    return (int(rank), int(world)) if rank.isdigit() and world.isdigit() else (0, 1)


def local_ranks() -> int:
    """How many ranks of this job run on this machine."""
    for name in _RANK_COUNTS:
        count = os.environ.get(name, "").partition("(")[0].partition(",")[0]
        if count.isdigit() and int(count) > (name != "LOCAL_WORLD_SIZE"):
            return int(count)
    # `mp.spawn` and Lightning do not say. They run one rank a GPU, or all ranks on one machine.
    world = rank_and_world()[1]
    if world == 1 or os.environ.get("MASTER_ADDR", "localhost") in _LOOPBACK:
        return world
    return min(world, torch.cuda.device_count() or world)


def cores_for_rank() -> float:
    """This rank's share. Where each rank is bound to cores of its own, those are its share."""
    count, allowed = local_ranks(), limits.allowed_cores()
    bound = allowed * count <= (os.cpu_count() or 1) and "LOCAL_WORLD_SIZE" not in os.environ
    quotas = [quota / count for quota in limits.cpu_quotas(limits.cgroups("cpu"))]
    return min([allowed if bound else allowed / count, *quotas])
