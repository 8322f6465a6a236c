"""How many times less CPU time stoker needs than torch: python benchmarks/gains.py [RECIPE ...]

Each recipe runs in a process of its own, on one thread, and the loaders take turns. The command
fails if any batch, or any generator after an epoch, differs from torch's. `whole` times whole runs.
"""

import contextlib
import itertools
import random
import statistics
import sys
import time
import warnings
from collections.abc import Mapping
from pathlib import Path

import cv2
import numpy as np
import torch
import xxhash
from measuring import apart, table
from recipes import RECIPES
from torch import nn

import stoker

FOLDER = Path(__file__).parents[1] / "build" / "recipes"
SETTINGS = {"torch": None, "swap": {}, "cache": {"cache_bytes": "auto"}}
EPOCHS = 4


def summary(batch):
    if isinstance(batch, torch.Tensor):
        data = batch.as_subclass(torch.Tensor).contiguous().numpy()
        return type(batch), batch.dtype, batch.shape, batch.stride(), xxhash.xxh3_64_digest(data)
    if hasattr(batch, "to_dict"):
        batch = batch.to_dict()
    if isinstance(batch, Mapping):
        batch = [*batch.items()]
    return [*map(summary, batch)] if isinstance(batch, (list, tuple)) else repr(batch)


def seed_all(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def patched(setting):
    options = SETTINGS[setting]
    return contextlib.nullcontext() if options is None else stoker.patch(**options)


def read_epoch(loader):
    """Return the CPU time inside the loader, and a summary of the batches and the generators."""
    seconds, seen, started = 0.0, [], time.process_time()
    for batch in loader:
        seconds += time.process_time() - started
        seen.append(summary(batch))
        started = time.process_time()
    seconds += time.process_time() - started
    return seconds, (seen, random.random(), np.random.random(), torch.rand(()).item())


def start(name):
    """Return a recipe's function, with the libraries on one thread and warmed up."""
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    cv2.setNumThreads(0)
    make = RECIPES[name][1]
    next(iter(make(FOLDER)))
    return make


def gains(name):
    make, loaders, times = start(name), {}, {setting: [] for setting in SETTINGS}
    for epoch in range(EPOCHS):
        results = []
        for setting in SETTINGS:
            with patched(setting):
                seed_all(epoch)
                if setting not in loaders:
                    loaders[setting] = make(FOLDER)
                seconds, seen = read_epoch(loaders[setting])
            times[setting].append(seconds)
            results.append(seen)
        assert results.count(results[0]) == len(results), f"{name} differs in epoch {epoch}"
    swap, cache = (np.divide(times["torch"], times[x]) for x in ("swap", "cache"))
    return statistics.median(swap[1:]), cache[0], statistics.median(cache[1:])


def convolutions(layer, channels, classes):
    widths = itertools.pairwise([channels, 16, 32, 64])
    steps = [x for pair in widths for x in (layer(*pair, 3, stride=2), nn.ReLU())]
    pool = nn.AdaptiveAvgPool2d(1) if layer is nn.Conv2d else nn.AdaptiveAvgPool1d(1)
    return nn.Sequential(*steps, pool, nn.Flatten(), nn.Linear(64, classes))


def whole_runs(name):
    """Return the seconds of ten epochs with a small network under each setting, start included."""
    make, seconds, losses = start(name), [], set()
    for setting in SETTINGS:
        with patched(setting):
            seed_all(0)
            started, is_speech = time.perf_counter(), name == "speech"
            model = convolutions(nn.Conv1d, 80, 10) if is_speech else convolutions(nn.Conv2d, 3, 16)
            optimiser, loader = torch.optim.SGD(model.parameters(), 0.01), make(FOLDER)
            for _ in range(10):
                for inputs, labels in loader:
                    loss = nn.functional.cross_entropy(
                        model(inputs.mT if is_speech else inputs), labels
                    )
                    optimiser.zero_grad()
                    loss.backward()
                    optimiser.step()
        seconds.append(time.perf_counter() - started)
        losses.add(loss.item())
    assert len(losses) == 1, f"{name} trains to another loss"
    return seconds


def measured(function, name):
    if (result := apart(function, name, seconds=600)) is None:
        sys.exit(f"{name} could not be measured")
    print(name, *(f"{x:.2f}" for x in result), file=sys.stderr)
    return result


def main(names):
    rows = {RECIPES[x][0]: measured(gains, x) for x in names if x != "whole"}
    if rows:
        rows["Geometric mean"] = [*map(statistics.geometric_mean, zip(*rows.values(), strict=True))]
        cells = [[title, *(f"{x:.1f}" for x in row)] for title, row in rows.items()]
        print(table(["Recipe", "The swap", "Cache, first epoch", "Cache, later epochs"], cells))
    if "whole" in names:
        runs = {RECIPES[x][0]: measured(whole_runs, x) for x in ("randaugment", "speech")}
        cells = [[x, *(f"{y:.1f} s ({run[0] / y:.1f}x)" for y in run)] for x, run in runs.items()]
        print(table(["Ten epochs", "torch", "The swap", "With the cache"], cells))


if __name__ == "__main__":
    main(sys.argv[1:] or [*RECIPES, "whole"])
