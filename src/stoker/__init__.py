"""A drop-in PyTorch DataLoader that keeps the training loop fed."""

from stoker.engine.ledger import StokerWarning
from stoker.loader import DataLoader
from stoker.options import AUTO
from stoker.pools.clean import warm

__all__ = ["AUTO", "DataLoader", "StokerWarning", "warm"]
