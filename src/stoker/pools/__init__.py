"""Pools of workers, and the launchers that start them. This is the engine's entry point."""

from typing import TYPE_CHECKING

from stoker import ranks
from stoker.fetch.spec import FetchSpec
from stoker.introspect.libraries import is_users as is_users_module
from stoker.pools.interface import Pool, PoolTraits
from stoker.pools.process import fork_server, forked
from stoker.pools.process.pool import ProcessPool
from stoker.pools.process.session import finish_stopped

if TYPE_CHECKING:
    from stoker.pools.ray.actor_pool import ActorPool

__all__ = [
    "Resources",
    "is_users_module",
    "open_pool",
    "share_of_cores",
    "traits_of",
]


class Resources:
    """The resources that a loader keeps from one pool to the next, until it is closed."""

    def __init__(self) -> None:
        self.actor_pool: ActorPool | None = None

    def await_dismissed(self) -> None:
        """Wait until all workers that were told to stop have exited, those of other loaders too."""
        finish_stopped()
        if self.actor_pool is not None:
            self.actor_pool.await_endings()

    def close(self) -> None:
        finish_stopped(wait=lambda session: session.owner() is self)
        if self.actor_pool is not None:
            self.actor_pool.close()
            self.actor_pool = None


def open_pool(
    spec: FetchSpec, resources: Resources, workers: int, *, remote: bool, fork: bool
) -> Pool:
    """Open a local or remote pool. `workers` is the number of workers that it will start with."""
    resources.await_dismissed()
    if not remote and fork:
        return ProcessPool(forked.open_session(spec, resources))
    if not remote:
        return ProcessPool(fork_server.open_session(spec, resources, workers))
    from stoker.pools.ray.actor_pool import ActorPool
    from stoker.pools.ray.pool import RayPool

    if resources.actor_pool is None or not resources.actor_pool.is_usable:
        resources.actor_pool = ActorPool()
    return RayPool(spec, resources.actor_pool)


def traits_of(*, remote: bool) -> PoolTraits:
    if not remote:
        return ProcessPool.traits
    from stoker.pools.ray.pool import RayPool

    return RayPool.traits


def share_of_cores(*, remote: bool) -> float:
    """Return the number of cores available to this rank's workers."""
    if not remote:
        return ranks.cores_for_rank()
    from stoker.pools.ray import connection

    return connection.cores_for_rank()
