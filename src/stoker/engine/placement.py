"""Whether a loader's workers run on this machine or on a cluster. Runs in the trainer."""

from stoker.engine.config import Settings
from stoker.engine.context import Ledger
from stoker.fetch.spec import Job
from stoker.pools.interface import Pool
from stoker.pools.process import fork_server, forked
from stoker.pools.process.pool import LocalPool
from stoker.system import limits


def open_pool(job: Job, settings: Settings, ledger: Ledger) -> Pool:
    if not settings.remote:
        return LocalPool((forked if settings.fork else clean).open_session(job, ledger))
    from stoker.pools.ray.actor_pool import Reserve
    from stoker.pools.ray.pool import RayPool

    if ledger.reserve is None or not ledger.reserve.is_usable:
        ledger.reserve = Reserve()
    ledger.cluster_cores = cores_for_workers(settings)
    return RayPool(job, ledger.reserve)


def cores_for_workers(settings: Settings) -> float:
    """This rank's share of them."""
    if not settings.remote:
        return limits.cores_for_rank()
    from stoker.pools.ray import connection

    return connection.cores_for_rank()
