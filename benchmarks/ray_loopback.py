"""A Ray cluster of several nodes that stays on this machine, for the benchmark and the tests."""

import contextlib
import os
import tempfile
from unittest import mock


@contextlib.contextmanager
def confinement():
    """Confine any Ray started in this block to loopback, where it finds no other cluster."""
    # Short, because Ray's socket paths begin with it.
    with tempfile.TemporaryDirectory(prefix="ray", dir="/tmp", ignore_cleanup_errors=True) as home:
        settings = {
            "HOME": home,
            "RAY_TMPDIR": home,
            "RAY_USAGE_STATS_ENABLED": "0",
            # On any system, this has Ray take 127.0.0.1 without looking for a route outside.
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_worker_niceness": "0",  # at Ray's 15, a busy machine starves the actors
            "RAY_DEFAULT_OBJECT_STORE_MAX_MEMORY_BYTES": str(200 << 20),
        }
        with mock.patch.dict(os.environ, settings):
            os.environ.pop("RAY_ADDRESS", None)
            from ray._private import ray_constants
            from ray._private.node import Node

            # Ray starts the dashboard's process even with the dashboard and usage statistics off,
            # and it then asks the clouds' metadata services where it runs.
            with (
                mock.patch.object(Node, "start_api_server"),
                # This process may have imported Ray, and so read the variable, already.
                mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
            ):
                yield


def add_node(nodes, cores, megabytes=200, **options):
    return nodes.add_node(
        num_cpus=cores,
        object_store_memory=megabytes << 20,
        node_ip_address="127.0.0.1",
        include_dashboard=False,
        **options,
    )


@contextlib.contextmanager
def cluster(head_cores, *other_cores, megabytes=200):
    """Start a cluster and connect this process to its head node. Use inside `confinement`."""
    import ray
    from ray.cluster_utils import Cluster

    nodes = Cluster()
    try:
        add_node(nodes, head_cores, megabytes)
        for cores in other_cores:
            add_node(nodes, cores, megabytes)
        ray.init(address=nodes.address, _node_ip_address="127.0.0.1", logging_level="error")
        yield nodes
    finally:
        ray.shutdown()
        nodes.shutdown()
