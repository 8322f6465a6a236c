"""Measures share, cache and ChunkSampler. The figures in docs/benchmarks.md come from here.

    python benchmarks/data_helpers.py [CASE ...]

Each case runs in a fresh process, with forked workers. `memory` needs Linux, `chunks` needs h5py,
`hits` needs lz4 and zstandard, and `mixing` needs scikit-learn.
"""

import argparse
import functools
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
import warnings
from pathlib import Path

import numpy as np
import psutil
import torch
from torch.utils.data import Dataset, RandomSampler, SequentialSampler

import stoker

FORK = {"multiprocessing_context": "fork"}
WINDOWS = (1, 4, 16, 64)


class Index(Dataset):
    def __init__(self, pack):
        self.samples = pack([photo(i) for i in range(1_000_000)])

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        path, label = self.samples[index]
        return len(path), label


class Slow(Dataset):
    """A dataset of 4096 images of 3x32x32 floats, each of which waits 10 ms."""

    def __len__(self):
        return 4096

    def __getitem__(self, index):
        time.sleep(0.010)
        return torch.full((3, 32, 32), float(index)), index


class Hdf5Images(Dataset):
    SIZE, CHUNK, SHAPE = 32_768, 128, (3, 32, 32)

    def __init__(self, path, chunks_held):
        self.path, self.held_bytes = path, chunks_held * self.CHUNK * int(np.prod(self.SHAPE))
        self.images = stoker.per_worker(self.open)

    def open(self):
        import h5py

        return h5py.File(self.path, rdcc_nbytes=self.held_bytes, rdcc_w0=0)["images"]

    def __len__(self):
        return self.SIZE

    def __getitem__(self, index):
        return self.images()[index]


def photo(number):
    return f"train/class_{number % 1000:04}/image_{number:09}.jpg", number


def seconds(function):
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def epoch_seconds(loader):
    return seconds(lambda: sum(1 for _ in loader))


def microseconds_a_read(sequence):
    """Time one read, over all items in random order, as the best of five passes."""
    order = np.random.default_rng(0).permutation(len(sequence)).tolist()

    def read_all():
        for index in order:
            sequence[index]

    return min(timeit.repeat(read_all, number=1, repeat=5)) / len(order) * 1e6


def tree_megabytes():
    trainer = psutil.Process()
    processes = trainer, *trainer.children(recursive=True)
    return sum(process.memory_full_info().pss for process in processes) / 1e6


def memory(library, pack):
    """Print the growth in total PSS while 4 workers read a million (path, label) pairs."""
    dataset = Index(pack)
    before = tree_megabytes()
    batches = iter(library.DataLoader(dataset, 1000, shuffle=True, num_workers=4, **FORK))
    for _ in range(980):
        next(batches)
    print(f"  {before:.0f} MB before, grew by {tree_megabytes() - before:.0f} MB")


def reads():
    """Time one read of a shared item, among 200,000."""
    kinds = {
        "path": lambda i: photo(i)[0],
        "(path, label)": photo,
        "dict of four fields": lambda i: {
            "file": photo(i)[0],
            "id": i,
            "box": [1, 2, 3, 4],
            "w": 1,
        },
        "array of 16 floats": lambda i: np.full(16, i, np.float32),
        "tensor of 16 floats": lambda i: torch.full((16,), float(i)),
    }
    for name, make in kinds.items():
        shared = stoker.share(map(make, range(200_000)))
        cost, size = microseconds_a_read(shared), shared.nbytes / len(shared)
        print(f"  {name:22}{cost:6.2f} µs {size:5.0f} bytes an item")


def epochs():
    """Time epochs of slow data at 2 workers, with room for all of it and for half."""
    for name, room in ("all", None), ("half", 2048 * 3 * 32 * 32 * 4):
        cached = stoker.cache(Slow(), room)
        loader = stoker.DataLoader(cached, 64, shuffle=True, num_workers=2, **FORK)
        first, second = epoch_seconds(loader), epoch_seconds(loader)
        print(
            f"  room for {name}: {first:.2f} s, then {second:.2f} s ({first / second:.1f} x), "
            f"with {cached.info().hits / len(cached):.1%} hits"
        )
    preload = functools.partial(stoker.cache(Slow()).preload, progress=False, **FORK)
    print(f"  preload(): {seconds(preload):.2f} s")


def hits():
    """Measure the time for one hit and the memory for one sample, among 512 samples."""
    rng = np.random.default_rng(0)
    kinds = {
        "100 kB of random bytes": lambda _: rng.bytes(100_000),
        "3x32x32 floats, label": lambda i: (torch.rand(3, 32, 32), i),
        "512x512 mask": lambda _: (
            rng.integers(0, 20, (16, 16), np.uint8).repeat(32, 0).repeat(32, 1)
        ),
    }
    for name, make in kinds.items():
        samples = list(map(make, range(512)))
        for compress in None, "lz4", "zstd":
            cached = stoker.cache(samples, "200MB", compress)
            cost, size = microseconds_a_read(cached), cached.info().used_bytes / len(samples)
            print(f"  {name:24}{compress or '-':5}{cost:7.1f} µs {size / 1000:7.1f} kB a sample")


def chunks():
    """Time an epoch of a gzip HDF5 file at 2 workers. HDF5 holds the window and one more chunk."""
    import h5py

    size, chunk, shape = Hdf5Images.SIZE, Hdf5Images.CHUNK, Hdf5Images.SHAPE
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "images.h5"
        with h5py.File(path, "w") as file:
            pixels = np.random.default_rng(0).integers(0, 16, (size, *shape), np.uint8)
            file.create_dataset("images", data=pixels, chunks=(chunk, *shape), compression="gzip")

        def rate(make_sampler, chunks_held):
            dataset = Hdf5Images(path, chunks_held)
            sampler = make_sampler(dataset)
            loader = stoker.DataLoader(dataset, 64, sampler=sampler, num_workers=2, **FORK)
            return len(sampler) / epoch_seconds(loader)

        print(f"  {'stored order':12}{rate(SequentialSampler, 2):9,.0f} samples/s")
        for window in WINDOWS:
            plain = rate(functools.partial(RandomSampler, num_samples=4096), window + 1)
            make = functools.partial(stoker.ChunkSampler, chunk_size=chunk, window=window)
            chunked = statistics.median(rate(make, window + 1) for _ in range(3))
            print(
                f"  window {window:<5}{chunked:9,.0f} samples/s, against {plain:,.0f} for a plain "
                f"shuffle ({chunked / plain:.1f} x)"
            )


def mixing():
    """Measure the worst case: scikit-learn's digits stored by class, in chunks of 16, 10 seeds."""
    from sklearn.datasets import load_digits

    pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
    pixels, held_out = pixels.float() / 16, torch.arange(len(labels)) % 5 == 0
    stored = torch.where(~held_out)[0][labels[~held_out].argsort(stable=True)]

    def train(order_of, seed):
        torch.manual_seed(seed)
        model, classes = torch.nn.Linear(64, 10), []
        optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
        for epoch in range(5):
            for batch in stored[order_of(seed, epoch)].split(32):
                optimizer.zero_grad()
                torch.nn.functional.cross_entropy(model(pixels[batch]), labels[batch]).backward()
                optimizer.step()
                classes.append(len(labels[batch].unique()))
        right = model(pixels[held_out]).argmax(1) == labels[held_out]
        return np.mean(classes), right.float().mean().item()

    def chunked(window, seed, epoch):
        sampler = stoker.ChunkSampler(stored, 16, window, seed=seed)
        sampler.set_epoch(epoch)
        return list(sampler)

    orders = {
        "stored order": lambda *_: list(range(len(stored))),
        **{f"window {window}": functools.partial(chunked, window) for window in WINDOWS},
        "plain shuffle": lambda *_: torch.randperm(len(stored)),
    }
    torch.set_num_threads(1)
    for name, order_of in orders.items():
        classes, accuracy = np.transpose([train(order_of, seed) for seed in range(10)])
        print(
            f"  {name:14}{classes.mean():4.1f} classes in a batch, "
            f"accuracy {accuracy.mean():.1%} ± {accuracy.std():.1%}"
        )


CASES = {
    "memory-torch-list": functools.partial(memory, torch.utils.data, list),
    "memory-torch-share": functools.partial(memory, torch.utils.data, stoker.share),
    "memory-stoker-share": functools.partial(memory, stoker, stoker.share),
    **{case.__name__: case for case in (reads, epochs, hits, chunks, mixing)},
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=[""], help=f"the start of: {', '.join(CASES)}")
    parser.add_argument("--here", choices=CASES, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.here:
        warnings.filterwarnings("ignore", "This DataLoader will create")
        CASES[arguments.here]()
        return
    if not (names := [name for name in CASES if name.startswith(tuple(arguments.cases))]):
        parser.error(f"choose from {', '.join(CASES)}")
    for name in names:
        print(name, flush=True)
        subprocess.run([sys.executable, __file__, "--here", name], check=True)


if __name__ == "__main__":
    main()
