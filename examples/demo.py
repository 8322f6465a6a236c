"""Train a small CNN on image files, once under torch's loader and once under stoker's."""

import argparse
import random
import sys
import tempfile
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


def write_digits(folder):
    """scikit-learn's copy of the UCI handwritten digits (Alpaydin and Kaynak), as PNG files."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    for number, (pixels, label) in enumerate(zip(digits.images, digits.target, strict=True)):
        (folder / str(label)).mkdir(exist_ok=True)
        image = Image.fromarray((pixels * 255 / 16).astype(np.uint8))
        image.save(folder / str(label) / f"{number}.png")


class ImageFiles(torch.utils.data.Dataset):
    """A folder of class folders, with augmentations from `random`, NumPy and torch."""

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
            image = file.convert("RGB").resize((SIDE, SIDE), Image.BILINEAR)
        image = image.rotate(random.uniform(-12, 12), Image.BILINEAR)
        pixels = np.asarray(image, np.float32) / 255 * np.random.uniform(0.8, 1.2)
        return torch.from_numpy(pixels).permute(2, 0, 1) + 0.05 * torch.randn(SIDE, SIDE), label


def network(classes):
    return nn.Sequential(
        nn.Conv2d(3, 12, 5, stride=2),
        nn.ReLU(),
        nn.Conv2d(12, 24, 3, stride=2),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(24 * 6 * 6, classes),
    )


def train(loader_class, dataset, epochs, advance):
    """Each epoch's mean loss, and the seconds that the loop spent waiting for the loader."""
    torch.manual_seed(0)
    model = network(len(dataset.classes))
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    loader = loader_class(dataset, batch_size=32, shuffle=True, num_workers=2)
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
    return losses, time.perf_counter() - started - working


def compare(folder, epochs):
    dataset = ImageFiles(folder)
    if not dataset.files:
        sys.exit(f"No images in {folder}. It should hold one folder of images for each class.")
    print(f"{len(dataset):,} images in {len(dataset.classes)} classes")
    torch.set_num_threads(1)
    results = {}
    with Progress() as bar:
        for name, kind in ("torch", torch.utils.data.DataLoader), ("stoker", stoker.DataLoader):
            task = bar.add_task(name, total=epochs * len(dataset))
            results[name] = train(kind, dataset, epochs, lambda n, task=task: bar.advance(task, n))
    table = Table("", *results)
    for epoch in range(epochs):
        table.add_row(f"loss, epoch {epoch + 1}", *(f"{r[0][epoch]:.6f}" for r in results.values()))
    table.add_row("waiting for data", *(f"{r[1]:.2f} s" for r in results.values()))
    Console().print(table)
    if results["torch"][0] != results["stoker"][0]:
        sys.exit("The losses differ.")
    print("The losses are equal, bit for bit.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="a folder of class folders (default: digits)")
    parser.add_argument("--epochs", type=int, default=5)
    arguments = parser.parse_args()
    if arguments.data is None:
        with tempfile.TemporaryDirectory() as folder:
            write_digits(Path(folder))
            compare(Path(folder), arguments.epochs)
    elif arguments.data.expanduser().is_dir():
        compare(arguments.data.expanduser(), arguments.epochs)
    else:
        sys.exit(f"{arguments.data} is not a folder. Give one that holds a folder for each class.")


if __name__ == "__main__":
    main()
