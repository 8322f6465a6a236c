"""One cluster for all these tests: a head without CPUs, where the trainer runs, and two nodes."""

import gc
import sys
from pathlib import Path

import pytest

sys.path.insert(0, str(Path(__file__).parents[2] / "benchmarks"))

import ray_loopback


@pytest.fixture(scope="session")
def nodes():
    with ray_loopback.confinement(), ray_loopback.cluster(0, 1, 1) as cluster:
        yield cluster


@pytest.fixture(autouse=True)
def nothing_left_behind(nodes):
    """In place of the check for child processes, which here would find the cluster."""
    yield
    gc.collect()


@pytest.fixture(scope="module")
def warm_actors(nodes):
    from stoker.pools.ray.actor_pool import ActorPool

    actor_pool = ActorPool()
    yield actor_pool
    actor_pool.close()


@pytest.fixture
def on_ray(warm_actors):
    """Builds loaders that take over each other's actors, since an actor takes seconds to start."""
    import stoker
    from stoker.base import context_of

    loaders = []

    def build(*arguments, **options):
        loaders.append(stoker.DataLoader(*arguments, cluster="ray", **options))
        context_of(loaders[-1]).resources.actor_pool = warm_actors
        return loaders[-1]

    yield build
    for loader in loaders:
        context_of(loader).resources.actor_pool = None
        loader.close()
