"""Setting the random generators that a dataset draws from. Any process."""

import random

import numpy as np
import torch

from stoker import torch_internals


def seed_worker(base_seed: int, worker: int) -> None:
    """Seed the three global generators as torch's loader does."""
    random.seed(base_seed + worker)
    torch.manual_seed(base_seed + worker)
    np.random.seed(torch_internals.numpy_seed(base_seed, worker))
