"""What the tests of all frameworks share."""

import os
from pathlib import Path

import torch
from launching import ON_LOOPBACK
from support import assert_same, script_environment, seed_all

import stoker

Stock = torch.utils.data.DataLoader


def sample(index):
    return index, torch.rand(3)


def fails_at_five(index):
    if index == 5:
        raise OSError("unreadable")
    return sample(index)


def train(batches, features, epochs=2):
    """Fit a line to `features(batch)`. Returns every batch, and the weights that they led to."""
    model = torch.nn.Linear(1, 1)
    optimizer, seen = torch.optim.SGD(model.parameters(), 0.01), []
    for _ in range(epochs):
        for batch in batches:
            optimizer.zero_grad()
            model(features(batch).float().mean().reshape(1)).tanh().sum().backward()
            optimizer.step()
            seen.append(batch)
    return seen, model.weight.detach()


def assert_trains_as_stock(ours, stock, features, compare=assert_same):
    """`ours()` and `stock()` build the loaders. Returns the batches."""
    seed_all(3)
    loader = ours()
    got, weights = train(loader, features)
    seed_all(3)
    expected, expected_weights = train(stock(), features)
    assert loader.stats().batches == len(got) == len(expected) > 0
    for left, right in zip(got, expected, strict=True):
        compare(left, right)
    assert torch.equal(weights, expected_weights)
    return got


def assert_loader_is_drop_in(build, features, compare=assert_same):
    """`build(loader_class)` gives the loader."""
    return assert_trains_as_stock(
        lambda: build(stoker.DataLoader), lambda: build(Stock), features, compare
    )


class Counter:
    """As `device_transform`, which only stoker's engine calls, it shows that options survived."""

    def __init__(self):
        self.batches = 0

    def __call__(self, batch):
        self.batches += 1
        return batch


def script_settings():
    """For a program that imports from this folder, and whose ranks meet on loopback."""
    paths = [str(Path(__file__).parent), script_environment()["PYTHONPATH"]]
    return {"PYTHONPATH": os.pathsep.join(paths), **ON_LOOPBACK}
