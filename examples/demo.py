"""Train a small network, once under torch's loader and once under stoker's."""

import argparse
import random
import sys
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from rich.console import Console
from rich.progress import Progress
from rich.table import Table
from torch import nn

import stoker

SIDE = 32


class Digits(torch.utils.data.Dataset):
    """scikit-learn's copy of the UCI handwritten digits (Alpaydin and Kaynak), at 32 x 32."""

    classes = range(10)

    def __init__(self):
        from sklearn.datasets import load_digits

        digits = load_digits()
        large = digits.images.repeat(4, 1).repeat(4, 2) * 255 / 16
        self.images, self.labels = large.astype(np.uint8), digits.target

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        pixels = torch.from_numpy(self.images[index]).float().div(255)
        pixels = (pixels * random.uniform(0.8, 1.2)).clamp(0, 1)
        pixels = (pixels - 0.3) / 0.4
        return pixels.unsqueeze(0), int(self.labels[index])


class ImageFiles(torch.utils.data.Dataset):
    """A folder of class folders, with a random crop and flip."""

    def __init__(self, folder):
        kinds = Image.registered_extensions()
        self.classes = sorted(path for path in folder.iterdir() if path.is_dir())
        self.files = [
            (str(path), label)
            for label, subfolder in enumerate(self.classes)
            for path in sorted(subfolder.rglob("*"))
            if path.suffix.lower() in kinds and not path.name.startswith(".")
        ]

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        path, label = self.files[index]
        with Image.open(path) as file:
            image = file.convert("RGB").resize((SIDE + 4, SIDE + 4), Image.BILINEAR)
        left, top = random.randrange(5), random.randrange(5)
        image = image.crop((left, top, left + SIDE, top + SIDE))
        if random.random() < 0.5:
            image = image.transpose(Image.FLIP_LEFT_RIGHT)
        return torch.from_numpy(np.array(image)).permute(2, 0, 1).float().div(255), label


def network(classes):
    return nn.Sequential(nn.Flatten(), nn.LazyLinear(32), nn.ReLU(), nn.Linear(32, classes))


def train(loader_class, dataset, epochs, advance):
    """Train, and return each epoch's mean loss, the total and waiting seconds, and the loader."""
    torch.manual_seed(0)
    random.seed(0)
    model = network(len(dataset.classes))
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    workers = 2 if isinstance(dataset, ImageFiles) else 0  # torch's fastest setting
    loader = loader_class(dataset, batch_size=128, shuffle=True, num_workers=workers)
    losses, working, started = [], 0.0, time.perf_counter()
    for _ in range(epochs):
        total = 0.0
        for images, labels in loader:
            step_started = time.perf_counter()
            loss = nn.functional.cross_entropy(model(images), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss.item() * len(labels)
            advance(len(labels))
            working += time.perf_counter() - step_started
        losses.append(total / len(dataset))
    seconds = time.perf_counter() - started
    return losses, seconds, seconds - working, loader


def compare(dataset, epochs):
    print(f"{len(dataset):,} images in {len(dataset.classes)} classes")
    torch.set_num_threads(1)
    results = {}
    with Progress() as bar:
        for name, kind in ("torch", torch.utils.data.DataLoader), ("stoker", stoker.DataLoader):
            task = bar.add_task(name, total=epochs * len(dataset))
            results[name] = train(kind, dataset, epochs, lambda n, task=task: bar.advance(task, n))
    table = Table("", *results)
    for epoch in sorted({0, epochs // 2, epochs - 1}):
        table.add_row(f"loss, epoch {epoch + 1}", *(f"{r[0][epoch]:.6f}" for r in results.values()))
    table.add_row("the whole run", *(f"{r[1]:.2f} s" for r in results.values()))
    table.add_row("waiting for data", *(f"{r[2]:.2f} s" for r in results.values()))
    Console().print(table)
    if results["torch"][0] != results["stoker"][0]:
        sys.exit("The losses differ.")
    print("The losses are equal, bit for bit.")
    print(f"\nloader.explain():\n{results['stoker'][3].explain()}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="a folder of class folders (default: digits)")
    parser.add_argument("--epochs", type=int, help="default: 30 of the digits, or 3 of a folder")
    arguments = parser.parse_args()
    if (folder := arguments.data) is None:
        return compare(Digits(), arguments.epochs or 30)
    if not folder.expanduser().is_dir():
        sys.exit(f"{folder} is not a folder. Give one that holds a folder for each class.")
    if not (dataset := ImageFiles(folder.expanduser())).files:
        sys.exit(f"No images in {folder}. It should hold one folder of images for each class.")
    return compare(dataset, arguments.epochs or 3)


if __name__ == "__main__":
    main()
