"""A drop-in PyTorch DataLoader that keeps the training loop fed."""

from stoker.loader import DataLoader

__all__ = ["DataLoader"]
