"""What a loop waits for, and what workers hold: stoker beside torch. Lower is better."""

import argparse
import multiprocessing
import pickle
import statistics
import time

import numpy as np
import torch
from measuring import apart, family, memory, spread, table
from workloads import Frames, Paths, Sleeping, Tiny

import stoker


def milliseconds(function, *arguments):
    started = time.perf_counter()
    function(*arguments)
    return 1000 * (time.perf_counter() - started)


def whole_epoch(loader):
    indices = torch.cat([batch[-1] for batch in loader])
    assert sorted(indices.tolist()) == list(range(len(loader.dataset))), "lost or repeated"


def after_the_first(loaders):
    return statistics.median([milliseconds(whole_epoch, loader) for loader in loaders][1:])


def spawned_epoch(make):
    """A 30-sample epoch under spawn, 4 workers, ms"""
    loader = make(Tiny(), 10, num_workers=4, multiprocessing_context="spawn")
    slow = loader.multiprocessing_context.get_start_method() == "spawn" and not hasattr(
        loader, "stats"
    )
    return after_the_first([loader] * (2 if slow else 8))


def big_heap_epoch(make):
    """The same, forked from a trainer that holds 2 GB, 8 workers, ms"""
    _held = b"x" * (2 << 30)
    return after_the_first([make(Tiny(), 10, num_workers=8)] * 6)


def new_loader(make, heap=2 << 30):
    """A new loader for each request in that trainer, 5 workers, ms"""
    _held = b"x" * heap
    return after_the_first(make(Tiny(size), 10, num_workers=5) for size in range(30, 38))


def new_loader_small_heap(make):
    """The same without the 2 GB, ms"""
    return new_loader(make, 0)


def first_batch(make):
    """The first batch of eight 100 ms volumes, 8 workers, ms"""
    part = torch.utils.data.Subset(Sleeping(32, (1, 128, 128, 128), 0.1), range(24))
    return milliseconds(lambda loader: next(iter(loader)), make(part, 8, num_workers=8))


def stragglers(make):
    """An epoch whose slow samples lie together, 8 workers, ms"""
    return milliseconds(whole_epoch, make(Sleeping(512, (8,), 0.002, 0.06), 16, num_workers=8))


def ready_batch(make):
    """Taking a 38 MB batch that is ready, and dropping the one before, ms"""
    batches, held, costs = iter(make(Frames(1280), 64, num_workers=2)), [None], []
    for _ in range(16):
        time.sleep(0.15)
        costs.append(milliseconds(lambda: held.__setitem__(0, next(batches))))
    return statistics.median(costs[4:])


def worker_memory(make):
    """Growth over one pass through a million (path, label) pairs, 4 workers, MB"""
    dataset = Paths()
    if make.func is stoker.DataLoader:
        dataset.rows = stoker.share(dataset.rows)
    before = memory(family())
    batches = iter(make(dataset, 1000, shuffle=True, num_workers=4))
    for _ in range(980):
        next(batches)
    return (memory(family()) - before) / 1e6


def unchanged_iter():
    dataset = Paths()
    dataset.array = np.ones(100_000_000, np.uint8)
    loader = stoker.DataLoader(dataset, 64, num_workers=2, persistent_workers=True)
    costs = [milliseconds(iter, loader) for _ in range(6)]
    return statistics.median(costs[1:]), milliseconds(pickle.dumps, dataset)


FORKSERVER = {"multiprocessing_context": "forkserver"}
DYNAMIC = {"schedule": "dynamic"}
CASES = {  # what a stoker user adds, and whether a preloaded forkserver could help torch
    spawned_epoch: ({}, True),
    big_heap_epoch: ({}, False),
    new_loader: (FORKSERVER, True),
    new_loader_small_heap: (FORKSERVER, False),
    first_batch: (DYNAMIC, False),
    stragglers: (DYNAMIC, False),
    ready_batch: ({}, False),
    worker_memory: ({}, False),
}


def run(case, loader):
    kind = stoker.DataLoader if loader == "stoker" else torch.utils.data.DataLoader
    extra = {"torch": {}, "preloaded": FORKSERVER, "stoker": CASES[case][0]}[loader]
    multiprocessing.set_forkserver_preload(
        ["__main__", "torch", "stoker", "numpy.random", "workloads"]
    )

    def make(*arguments, **options):
        return kind(*arguments, **options | extra)

    make.func = kind
    return case(make)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds, rows = parser.parse_args().rounds, []
    for case, (added, preloads) in CASES.items():
        figures = {loader: [] for loader in ("torch", "preloaded", "stoker")}
        for _ in range(rounds):
            for loader, found in figures.items():
                if preloads or loader != "preloaded":
                    found += filter(None, [apart(run, case, loader)])
        cells = [spread(x) if x or preloads else "" for x in figures.values()]
        change = ", ".join(f'`{name}="{value}"`' for name, value in added.items())
        rows.append([case.__doc__, *cells, "`share`" if case is worker_memory else change])
    print(table(["Case", "torch", "torch, preloaded forkserver", "stoker", "With"], rows))
    checks, pickles = zip(*(apart(unchanged_iter) for _ in range(rounds)), strict=True)
    print(f"iter() on unchanged persistent workers: {spread(checks)} ms")
    print(f"Pickling that dataset: {spread(pickles)} ms\n")


if __name__ == "__main__":
    main()
