"""Short epochs at 2 spawned workers that are not persistent, as on Windows and macOS.

Each run is a fresh program. Under Wine: `tests/wine.sh python benchmarks/spawning.py`.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time

import torch

CASES = "first epoch", "second epoch", "second loader"


class Rows(torch.utils.data.Dataset):
    def __init__(self, paths):
        self.paths = [f"images/{at}.jpg" for at in range(paths)]

    def __len__(self):
        return 256

    def __getitem__(self, index):
        return torch.full((3, 32, 32), float(index)), index


def seconds_for(loader):
    started = time.perf_counter()
    assert sum(len(labels) for _, labels in loader) == 256
    return time.perf_counter() - started


def one_run(name, paths):
    if name == "stoker":
        from stoker import DataLoader
    else:
        from torch.utils.data import DataLoader
    first, second = (
        DataLoader(Rows(paths), 32, num_workers=2, multiprocessing_context="spawn")
        for _ in range(2)
    )
    print(json.dumps([seconds_for(first), seconds_for(first), seconds_for(second)]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--one", choices=["torch", "stoker"])
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--paths", type=int, default=0, help="that the dataset holds")
    arguments = parser.parse_args()
    if arguments.one:
        return one_run(arguments.one, arguments.paths)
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
