"""A drop-in PyTorch DataLoader that keeps the training loop fed."""

from stoker.data.cache import cache
from stoker.data.chunks import ChunkSampler
from stoker.data.per_worker import per_worker
from stoker.data.share import share
from stoker.loader import DataLoader

__all__ = ["ChunkSampler", "DataLoader", "cache", "per_worker", "share"]
