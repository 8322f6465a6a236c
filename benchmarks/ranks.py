"""DDP on one machine: `num_workers="auto"` beside torch's loader at 0, 2 and 8 workers a rank.

Each rank decodes and augments JPEG files and trains a small network on gloo. A run is two epochs
from a new loader, starting its workers included, and ends when the last rank has. The loaders take
turns, and the table gives each one's median in samples a second over all ranks.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from PIL import Image
from torch import nn

import stoker

LOADERS = {
    **{f"torch, {count}": (torch.utils.data.DataLoader, count) for count in (0, 2, 8)},
    'stoker, "auto"': (stoker.DataLoader, "auto"),
}
WORKLOADS = {"JPEG decoding": 0.0, "the same, 5 ms wait a file": 0.005}
FILES, BATCH, EPOCHS = 64, 16, 2


class Photos(torch.utils.data.Dataset):
    def __init__(self, folder, size, latency):
        self.folder, self.size, self.latency = folder, size, latency

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        if self.latency:
            time.sleep(self.latency)
        left, top = random.randrange(100), random.randrange(75)
        with Image.open(self.folder / f"{index % FILES}.jpg") as file:
            image = file.resize((112, 112), Image.BILINEAR, (left, top, left + 400, top + 300))
        return torch.from_numpy(np.array(image)).permute(2, 0, 1) / 255, index % 10


def write_photos(folder):
    coarse = np.random.default_rng(0).integers(0, 256, (FILES, 40, 50, 3), np.uint8)
    for number, pixels in enumerate(coarse):
        Image.fromarray(pixels).resize((500, 375), Image.BICUBIC).save(folder / f"{number}.jpg")


def timed_run(model, dataset, kind, workers):
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    sampler = torch.utils.data.DistributedSampler(dataset)
    dist.barrier()
    started = time.perf_counter()
    loader = kind(dataset, BATCH, sampler=sampler, num_workers=workers)
    for epoch in range(EPOCHS):
        sampler.set_epoch(epoch)
        for images, labels in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()
    dist.barrier()
    return EPOCHS * len(dataset) / (time.perf_counter() - started)


def run_rank(arguments):
    warnings.filterwarnings("ignore", "This DataLoader will create")
    dist.init_process_group("gloo")
    layers = nn.Conv2d(3, 8, 8, stride=8), nn.ReLU(), nn.Flatten(), nn.Linear(8 * 14 * 14, 10)
    model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers))
    timed_run(model, Photos(arguments.folder, 2 * FILES, 0), *LOADERS["torch, 0"])
    rates = {workload: {name: [] for name in LOADERS} for workload in WORKLOADS}
    for workload, latency in WORKLOADS.items():
        dataset = Photos(arguments.folder, arguments.samples, latency)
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
    parser.add_argument("--samples", type=int, default=768, help="in an epoch, over all ranks")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if min(arguments.samples, arguments.repeats, *arguments.ranks) < 1:
        parser.error("--ranks, --samples and --repeats must be 1 or more")
    if arguments.folder is not None:
        run_rank(arguments)
        return
    print("| Samples a second | Ranks |", " | ".join(LOADERS), '| "auto" / best torch |')
    print("|---|" + "---:|" * (len(LOADERS) + 2), flush=True)
    with tempfile.TemporaryDirectory() as folder:
        write_photos(Path(folder))
        for ranks in arguments.ranks:
            for workload, runs in measure(ranks, Path(folder)).items():
                *stock, auto = medians = [statistics.median(rates) for rates in runs.values()]
                cells = " | ".join(f"{rate:,.0f}" for rate in medians)
                print(f"| {workload} | {ranks} | {cells} | {auto / max(stock):.2f} |", flush=True)


if __name__ == "__main__":
    main()
