"""DDP on one machine: `num_workers="auto"` beside torch's loader at 0, 2 and 8 workers a rank.

Each rank loads the `jpegs` workload and trains a small network on gloo. A run is two epochs from a
new loader, starting its workers included, and ends when the last rank has. The loaders take turns.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
from measuring import spread, table
from torch import nn
from workloads import Jpegs

import stoker

LOADERS = {
    **{f"torch, {count}": (torch.utils.data.DataLoader, count) for count in (0, 2, 8)},
    'stoker, "auto"': (stoker.DataLoader, "auto"),
}
WORKLOADS = {"`jpegs`": 0.0, "the same, 5 ms wait a file": 0.005}
BATCH, EPOCHS = 32, 2


class SlowJpegs(Jpegs):
    def __init__(self, size, latency):
        super().__init__(size)
        self.latency = latency

    def read(self, index):
        if self.latency:
            time.sleep(self.latency)
        return super().read(index)


def timed_run(model, dataset, kind, workers):
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    sampler = torch.utils.data.DistributedSampler(dataset)
    dist.barrier()
    started = time.perf_counter()
    loader = kind(dataset, BATCH, sampler=sampler, num_workers=workers)
    for epoch in range(EPOCHS):
        sampler.set_epoch(epoch)
        for images, indices in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images), indices % 10).backward()
            optimizer.step()
    dist.barrier()
    return EPOCHS * len(dataset) / (time.perf_counter() - started)


def run_rank(arguments):
    warnings.filterwarnings("ignore", "This DataLoader will create")
    dist.init_process_group("gloo")
    layers = nn.AvgPool2d(4), nn.Conv2d(3, 8, 4, 4), nn.ReLU(), nn.Flatten(), nn.Linear(1568, 10)
    model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers))
    timed_run(model, SlowJpegs(4 * BATCH, 0), *LOADERS["torch, 0"])
    rates = {workload: {name: [] for name in LOADERS} for workload in WORKLOADS}
    for workload, latency in WORKLOADS.items():
        dataset = SlowJpegs(arguments.samples, latency)
        for _ in range(arguments.repeats):
            for name, loader in LOADERS.items():
                rates[workload][name].append(timed_run(model, dataset, *loader))
    if dist.get_rank() == 0:
        (arguments.folder / "rates.json").write_text(json.dumps(rates))
    dist.destroy_process_group()


def measure(ranks, folder):
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    subprocess.run(
        [*launcher, *meeting, __file__, *sys.argv[1:], f"--folder={folder}"],
        env=os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": loopback},
        check=True,
    )
    return json.loads((folder / "rates.json").read_text())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 4])
    parser.add_argument("--samples", type=int, default=2048, help="in an epoch, over all ranks")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if min(arguments.samples, arguments.repeats, *arguments.ranks) < 1:
        parser.error("--ranks, --samples and --repeats must be 1 or more")
    if arguments.folder is not None:
        run_rank(arguments)
        return
    print(table(["Samples a second", "Ranks", *LOADERS, '"auto" / best torch'], []), end="")
    with tempfile.TemporaryDirectory() as folder:
        for ranks in arguments.ranks:
            for workload, runs in measure(ranks, Path(folder)).items():
                *torchs, auto = map(statistics.median, runs.values())
                cells = " | ".join(map(spread, runs.values()))
                print(f"| {workload} | {ranks} | {cells} | {auto / max(torchs):.2f} |", flush=True)


if __name__ == "__main__":
    main()
