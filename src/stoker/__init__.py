"""A drop-in PyTorch DataLoader that keeps the training loop fed."""

from stoker import migration as _migration
from stoker.compiler import registry as _ops
from stoker.data.cache import cache
from stoker.data.chunks import ChunkSampler
from stoker.data.per_worker import per_worker
from stoker.data.resident import resident
from stoker.data.share import share
from stoker.frameworks import accelerate as _accelerate
from stoker.frameworks import lightning as _lightning
from stoker.frameworks.patching import patch
from stoker.loader import DataLoader
from stoker.options import AUTO
from stoker.pools.process.fork_server import warm
from stoker.registry import report
from stoker.warn import StokerWarning

__all__ = [
    "AUTO",
    "ChunkSampler",
    "DataLoader",
    "StokerWarning",
    "cache",
    "patch",
    "per_worker",
    "report",
    "resident",
    "share",
    "warm",
]

_accelerate.follow_rebuilds()
_lightning.follow()
_migration.register_former_modules()
# Loading the entries of the libraries that are already imported keeps that work out of the first
# iter(), and out of each worker that the fork server starts.
_ops.load()
