"""Where work runs: workers, and the launcher that starts them. The engine enters here."""

from typing import TYPE_CHECKING

from stoker import ranks
from stoker.fetch.spec import FetchSpec
from stoker.pools.interface import Pool, PoolTraits
from stoker.pools.process import fork_server, forked
from stoker.pools.process.modules import is_users as is_users_module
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
    """What a loader keeps between its pools, until it is closed."""

    def __init__(self) -> None:
        self.actor_pool: ActorPool | None = None

    def await_dismissed(self) -> None:
        """Wait until the workers that were told to end have gone, whichever loader had them."""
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
    """`workers` is how many it will have at first."""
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
    """This rank's."""
    if not remote:
        return ranks.cores_for_rank()
    from stoker.pools.ray import connection

    return connection.cores_for_rank()
