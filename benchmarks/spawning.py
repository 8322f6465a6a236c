"""The wait for an epoch's first batch at 2 spawned workers that are not persistent.

Each run is a fresh program. Under Wine: `tests/wine.sh python benchmarks/spawning.py`.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time

import torch

CASES = "first epoch", "epoch after training", "second loader, at once"


class Rows(torch.utils.data.Dataset):
    def __init__(self, paths):
        self.paths = [f"images/{at}.jpg" for at in range(paths)]

    def __len__(self):
        return 256

    def __getitem__(self, index):
        return torch.full((3, 32, 32), float(index)), index


def run_epoch(loader, training=0.0):
    """Spend `training` seconds on an epoch's steps, and return the wait for its first batch."""
    started, arrivals = time.perf_counter(), []
    for _ in loader:
        arrivals.append(time.perf_counter())
        time.sleep(training / len(loader))
    assert len(arrivals) == len(loader)
    return arrivals[0] - started


def one_run(name, paths, training):
    if name == "stoker":
        from stoker import DataLoader
    else:
        from torch.utils.data import DataLoader
    first, second = (
        DataLoader(Rows(paths), 32, num_workers=2, multiprocessing_context="spawn")
        for _ in range(2)
    )
    print(json.dumps([run_epoch(first, training), run_epoch(first), run_epoch(second)]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--one", choices=["torch", "stoker"])
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--paths", type=int, default=0, help="that the dataset holds")
    parser.add_argument("--training", type=float, default=15, help="seconds in the first epoch")
    arguments = parser.parse_args()
    if arguments.one:
        return one_run(arguments.one, arguments.paths, arguments.training)
    runs = {"torch": [], "stoker": []}
    for _ in range(arguments.runs):
        for name, seen in runs.items():
            seen.append(
                json.loads(
                    subprocess.check_output(
                        [sys.executable, __file__, "--one", name, *sys.argv[1:]]
                    )
                )
            )
    print("| | torch | stoker | Ratio |\n|---|---|---|---|")
    for at, case in enumerate(CASES):
        theirs, ours = (statistics.median(run[at] for run in seen) for seen in runs.values())
        print(f"| {case} | {theirs:.2f} s | {ours:.3f} s | {theirs / ours:.3g} |")
    return None


if __name__ == "__main__":
    main()
