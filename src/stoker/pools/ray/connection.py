"""Connecting to a Ray cluster, and counting its cores. Runs in the trainer."""

import random

import ray

from stoker import ranks

Identity = tuple[str, str]


def connect() -> Identity:
    """Join the cluster that Ray is connected to. If there is none, Ray finds or starts one."""
    if not ray.is_initialized():
        state = random.getstate()  # the trainer's draws must not depend on who started Ray
        try:
            ray.init()
        finally:
            random.setstate(state)
    context = ray.get_runtime_context()
    return context.get_node_id(), context.get_job_id()


def is_current(identity: Identity) -> bool:
    """Return whether that connection is still open.

    After `ray.shutdown()`, a call to an old actor would start a new cluster.
    """
    return bool(ray.is_initialized()) and connect() == identity


def cores_by_node() -> dict[str, float]:
    """Return the number of cores on each live node that has any."""
    connect()
    cores = {
        node["NodeID"]: node["Resources"].get("CPU", 0) for node in ray.nodes() if node["Alive"]
    }
    if not any(cores.values()):
        raise RuntimeError(
            "No living node of the Ray cluster has a CPU, so there is nowhere to run a worker. "
            "Add a node (ray start --address=... --num-cpus=N), or leave cluster= out."
        )
    return {node: count for node, count in cores.items() if count}


def cores_for_rank() -> float:
    return max(1.0, sum(cores_by_node().values()) / ranks.rank_and_world()[1])
