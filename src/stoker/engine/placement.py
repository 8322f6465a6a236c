"""Whether a loader's workers run on this machine or on a cluster. Runs in the trainer."""

from stoker import ranks
from stoker.engine.config import RuntimeConfig
from stoker.engine.context import LoaderContext
from stoker.fetch.spec import FetchSpec
from stoker.pools.interface import Pool
from stoker.pools.process import fork_server, forked
from stoker.pools.process.pool import ProcessPool


def open_pool(spec: FetchSpec, config: RuntimeConfig, context: LoaderContext) -> Pool:
    if not config.remote:
        return ProcessPool((forked if config.fork else fork_server).open_session(spec, context))
    from stoker.pools.ray.actor_pool import ActorPool
    from stoker.pools.ray.pool import RayPool

    if context.actor_pool is None or not context.actor_pool.is_usable:
        context.actor_pool = ActorPool()
    context.cluster_cores = cores_for_workers(config)
    return RayPool(spec, context.actor_pool)


def cores_for_workers(config: RuntimeConfig) -> float:
    """This rank's share of them."""
    if not config.remote:
        return ranks.cores_for_rank()
    from stoker.pools.ray import connection

    return connection.cores_for_rank()
