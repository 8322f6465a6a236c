"""Workers on Ray against local workers: throughput, and what a batch costs the trainer.

    python benchmarks/ray_cluster.py

It needs Ray and Pillow, and starts its own cluster on loopback. The nodes share this machine's
cores, so every copy that Ray makes is paid for with time that could have decoded pictures.
"""

import argparse
import io
import os
import statistics
import time
from typing import NamedTuple

import psutil
import ray_loopback
import torch
from workloads import Jpegs, decode

import stoker

BATCH = 64
STORE_MEGABYTES = 400


class ByteJpegs(Jpegs):
    """The same pictures, left as uint8."""

    def read(self, index):
        return [decode(io.BytesIO(self.files[index % 32]), 224)]


class Epoch(NamedTuple):
    rate: float
    """Samples per second, including `iter()`."""
    trainer: float
    """The CPU seconds of the trainer's process per batch."""
    node: float
    """The CPU seconds per batch of the raylet on the trainer's node, which receives the batches."""


def run_epoch(loader, raylet):
    def clocks():
        return time.perf_counter(), time.process_time(), sum(raylet.cpu_times()[:2])

    before = clocks()
    for _batch in loader:
        pass
    seconds, trainer, node = (now - then for now, then in zip(clocks(), before, strict=True))
    return Epoch(len(loader.dataset) / seconds, trainer / len(loader), node / len(loader))


def loading_cost(dataset):
    """Return the CPU seconds to read one batch's samples on one thread, as a worker does."""
    torch.set_num_threads(1)
    dataset[0]
    before = time.process_time()
    for index in range(2 * BATCH):
        dataset[index]
    return (time.process_time() - before) / 2


def compare(dataset, workers, rounds, raylet):
    """Return the median epochs of local and Ray workers, run in turns, and Ray's first epoch."""
    with (
        stoker.DataLoader(dataset, BATCH, num_workers=workers) as local,
        stoker.DataLoader(dataset, BATCH, num_workers=workers, cluster="ray") as remote,
    ):
        pairs = [[run_epoch(x, raylet) for x in (local, remote)] for _ in range(rounds + 1)]
    medians = [
        Epoch(*map(statistics.median, zip(*epochs, strict=True)))
        for epochs in zip(*pairs[1:], strict=True)
    ]
    return *medians, len(dataset) / pairs[0][1].rate


def report(datasets, workers, rounds):
    print(
        "| Workers on | Batch | Local, samples/s | Ray, samples/s | Ray / local | First Ray epoch "
        "| Trainer CPU a batch, local | Trainer CPU a batch, Ray | Its raylet's CPU a batch |"
    )
    print("|---|---|" + "---:|" * 7)
    for place, cores in ("the trainer's node", [workers]), ("another node", [0, workers]):
        with ray_loopback.cluster(*cores, megabytes=STORE_MEGABYTES) as nodes:
            raylet = psutil.Process(nodes.head_node.all_processes["raylet"][0].process.pid)
            for name, dataset in datasets.items():
                local, remote, first = compare(dataset, workers, rounds, raylet)
                print(
                    f"| {place} | {name} | {local.rate:,.0f} | {remote.rate:,.0f} "
                    f"| {remote.rate / local.rate:.0%} | {first:.1f} s "
                    f"| {local.trainer * 1e3:.1f} ms | {remote.trainer * 1e3:.1f} ms "
                    f"| {remote.node * 1e3:.1f} ms |",
                    flush=True,
                )


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--workers", type=int, default=min(4, os.cpu_count() or 1))
    parser.add_argument("--samples", type=int, default=1024, help="in an epoch")
    parser.add_argument("--rounds", type=int, default=4, help="timed epochs of each loader")
    arguments = parser.parse_args()
    datasets = {
        "float32, 38.5 MB": Jpegs(arguments.samples),
        "uint8, 9.6 MB": ByteJpegs(arguments.samples),
    }
    for name, dataset in datasets.items():
        print(f"Loading a batch of {name} takes {loading_cost(dataset) * 1e3:.0f} ms of CPU.\n")
    with ray_loopback.confinement():
        report(datasets, arguments.workers, arguments.rounds)


if __name__ == "__main__":
    main()
