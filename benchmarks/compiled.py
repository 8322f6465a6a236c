"""Samples a second of ordinary datasets, under torch and compiled. Needs torchvision."""

import os
import statistics
import sys
import tempfile
import time

import numpy as np
import pandas as pd
import torch
from measuring import apart, table
from torch.utils.data import ConcatDataset, Dataset
from torchvision import datasets, transforms

import stoker

RNG = np.random.default_rng(0)


def stock(kind, data, targets, *steps):
    """One of torchvision's classes, over noise instead of its download."""
    dataset = object.__new__(kind)
    normalize = transforms.Normalize([0.5], [0.25])
    dataset.transform = transforms.Compose([*steps, transforms.ToTensor(), normalize])
    dataset.data, dataset.targets, dataset.target_transform = data, targets, None
    return dataset


def mnist():
    pixels = torch.from_numpy(RNG.integers(256, size=(20_000, 28, 28), dtype=np.uint8))
    return stock(datasets.MNIST, pixels, torch.arange(20_000) % 10)


def cifar(padding_mode="constant"):
    pixels = RNG.integers(256, size=(12_800, 3, 32, 32), dtype=np.uint8).transpose(0, 2, 3, 1)
    crop = transforms.RandomCrop(32, padding=4, padding_mode=padding_mode)
    steps = crop, transforms.RandomHorizontalFlip()
    return stock(datasets.CIFAR10, pixels, [at % 10 for at in range(len(pixels))], *steps)


def erased_cifar():
    dataset = cifar("reflect")
    dataset.transform.transforms.append(transforms.RandomErasing())
    return dataset


class Sized(Dataset):
    def __init__(self, size, data):
        self.size, self.data = size, data

    def __len__(self):
        return self.size


class Table(Sized):
    def __getitem__(self, index):
        row = self.data[index]
        return torch.tensor(row[1:], dtype=torch.float32), torch.tensor(row[0])


class Frame(Sized):
    def __getitem__(self, index):
        row = self.data.iloc[index]
        return torch.tensor(row.iloc[1:].to_numpy(np.float32)), torch.tensor(row["c0"])


class Series(Sized):
    def __getitem__(self, index):
        return self.data[index : index + 96], self.data[index + 96 : index + 120]


class Tokenized(Sized):
    def __getitem__(self, index):
        return [torch.tensor(rows[index]) for rows in self.data.values()]


def tokenized():
    ids, mask = (RNG.integers(most, size=(16_000, 128)).tolist() for most in (30_000, 2))
    return Tokenized(16_000, {"ids": ids, "mask": mask})


def frame():
    return Frame(16_000, pd.DataFrame(RNG.random((16_000, 33))).add_prefix("c"))


class Stored(Sized):
    def __getitem__(self, index):
        pixels = torch.from_numpy(self.data["images"][index]).float() / 255
        return pixels, int(self.data["labels"][index])


def hdf5():
    import h5py

    file = h5py.File(f"{tempfile.gettempdir()}/stoker-{os.getpid()}.h5", "w")
    file["images"] = RNG.integers(256, size=(16_000, 3, 32, 32), dtype=np.uint8)
    file["labels"] = RNG.integers(10, size=16_000)
    file.flush()
    os.unlink(file.filename)
    return Stored(16_000, file)


def hugging_face():
    from datasets import Dataset

    ids, mask = (RNG.integers(most, size=(16_000, 128)) for most in (30_000, 2))
    columns = {"input_ids": ids, "attention_mask": mask, "label": mask[:, 0]}
    return Dataset.from_dict(columns).with_format("torch")


class Windows(Sized):
    def __getitem__(self, index):
        inputs = torch.from_numpy(self.data[index : index + 256].astype(np.int64))
        targets = torch.from_numpy(self.data[index + 1 : index + 257].astype(np.int64))
        return inputs, targets


def token_windows():
    return Windows(60_000, RNG.integers(50_000, size=60_257).astype(np.uint16))


def pairs():
    return [(torch.rand(1, 28, 28), at % 10) for at in range(20_000)]


def concatenation():
    return ConcatDataset([Table(size, RNG.random((size, 65))) for size in (20_000, 30_000)])


JOBS = {
    "MNIST, normalised": (mnist, 64),
    "CIFAR-10 with crop and flip": (cifar, 128),
    "CIFAR-10 with a reflected pad and erasing": (erased_cifar, 64),
    "Windows of a token array": (token_windows, 64),
    "A list of pairs": (pairs, 64),
    "A concatenation of two arrays": (concatenation, 64),
    "Rows of a NumPy array": (lambda: Table(100_000, RNG.random((100_000, 65))), 256),
    "Rows of a pandas frame": (frame, 256),
    "Windows of a series": (lambda: Series(60_000, RNG.random((60_120, 7), np.float32)), 128),
    "Lists of tokens": (tokenized, 32),
    "Tokens in Hugging Face `datasets`": (hugging_face, 32),
    "Small images in an HDF5 file": (hdf5, 64),
}


def rate(name, engine, workers):
    """The median of three epochs after the first."""
    make, batch_size = JOBS[name]
    dataset, kind = make(), stoker.DataLoader if engine == "stoker" else torch.utils.data.DataLoader
    loader = kind(dataset, batch_size, True, num_workers=workers, persistent_workers=workers != 0)
    seconds = []
    for _ in range(4):
        started = time.perf_counter()
        for batch in loader:
            for tensor in batch.values() if isinstance(batch, dict) else batch:
                tensor.numpy().reshape(-1)[:: 4096 // tensor.element_size()].sum()
        seconds.append(time.perf_counter() - started)
    return len(dataset) / statistics.median(seconds[1:])


def models():
    nn = torch.nn
    dense = nn.Flatten(), nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10)
    layers = nn.Conv2d(1, 8, 5, 2), nn.ReLU(), nn.Conv2d(8, 16, 3, 2), nn.ReLU(), nn.Flatten()
    return {"a 784-128-10 network": dense, "two convolutions": (*layers, nn.Linear(400, 10))}


def training(name, engine, workers):
    """The seconds for three epochs from a new loader, and the last loss."""
    torch.manual_seed(0)
    dataset, model = mnist(), torch.nn.Sequential(*models()[name])
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    kind = stoker.DataLoader if engine == "stoker" else torch.utils.data.DataLoader
    if workers:
        torch.set_num_threads(1)
    started, loader = time.perf_counter(), kind(dataset, 64, True, num_workers=workers)
    for _ in range(3):
        for images, labels in loader:
            optimizer.zero_grad()
            (loss := torch.nn.functional.cross_entropy(model(images), labels)).backward()
            optimizer.step()
    return time.perf_counter() - started, loss.item()


def whole_runs():
    for name in models():
        runs = [apart(training, name, *x) for x in (("torch", 0), ("torch", 2), ("stoker", 0))]
        assert runs[0][1] == runs[2][1], "the losses differ"
        torchs, ours = min(runs[0][0], runs[1][0]), runs[2][0]
        yield [f"MNIST with {name}", f"{torchs:.2f} s", f"{ours:.2f} s ({torchs / ours:.1f}x)"]


def main():
    rows = []
    for name in (x for x in JOBS if not sys.argv[1:] or any(word in x for word in sys.argv[1:])):
        torchs, ours = (max(apart(rate, name, x, n) for n in (0, 2)) for x in ("torch", "stoker"))
        rates = torchs, ours, apart(rate, name, "stoker", "auto")
        cells = [f"{one:,.0f} ({one / torchs:.1f}x)" for one in rates[1:]]
        rows.append([name, JOBS[name][1], f"{torchs:,.0f}", *cells])
    print(table(["Samples a second", "Batch", "torch", "stoker", '`"auto"`'], rows))
    print(table(["A whole run", "torch", "stoker"], list(whole_runs())))


if __name__ == "__main__":
    main()
