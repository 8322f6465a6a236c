"""The same JPEGs as WebDataset's tar files and as litdata's chunks: python benchmarks/streams.py"""

import io
import logging
import statistics
import tarfile
import tempfile
import time
from pathlib import Path

import litdata
import numpy as np
import torch
import webdataset
from measuring import apart, number, table
from PIL import Image
from recipe_data import jpeg
from recipes import END
from torchvision import transforms

import stoker

COUNT, BATCH, EPOCHS = 1024, 64, 3
STEPS = transforms.Compose([transforms.RandomResizedCrop(224, (0.5, 1)), *END])


def write(folder):
    """Write the images as one tar file, as two, and as litdata's chunks."""
    rng = np.random.default_rng(0)
    images = [jpeg(rng) for _ in range(COUNT)]
    for name, part in ("all", images), ("0", images[::2]), ("1", images[1::2]):
        with tarfile.open(folder / f"{name}.tar", "w") as archive:
            for at, data in enumerate(part):
                (member := tarfile.TarInfo(f"{name}-{at}.jpg")).size = len(data)
                archive.addfile(member, io.BytesIO(data))
    chunks = litdata.streaming.Cache(str(folder / "chunks"), chunk_size=BATCH)
    for at, data in enumerate(images):
        chunks[at] = data
    chunks.done()
    chunks.merge()


def tars(pattern, kind, **options):
    def make(folder):
        stream = webdataset.WebDataset(f"{folder}/{pattern}.tar", shardshuffle=False)
        stream = stream.shuffle(64, seed=0).decode("pilrgb").to_tuple("jpg").map_tuple(STEPS)
        return kind(stream, BATCH, **options)

    return make


class Chunks(litdata.StreamingDataset):
    def __getitem__(self, index):
        return (STEPS(Image.open(io.BytesIO(super().__getitem__(index))).convert("RGB")),)


def chunks(folder):
    dataset = Chunks(str(folder / "chunks"), shuffle=True)
    return litdata.StreamingDataLoader(dataset, batch_size=BATCH, num_workers=2)


LOADERS = {
    "Two tar files, torch, 2 workers": tars("{0..1}", torch.utils.data.DataLoader, num_workers=2),
    "litdata's chunks and loader, 2 workers": chunks,
    "Two tar files, stoker, 2 workers": tars("{0..1}", stoker.DataLoader, num_workers=2),
    "The same with the cache": tars("{0..1}", stoker.DataLoader, num_workers=2, cache_bytes="auto"),
    "One tar file, torch, 0 workers": tars("all", torch.utils.data.DataLoader),
    "One tar file, stoker, 0 workers": tars("all", stoker.DataLoader),
    'One tar file, `"auto"`, no cache': tars(
        "all", stoker.DataLoader, num_workers="auto", cache_bytes=0
    ),
}


def rate(name, folder):
    """Return the samples a second in the median epoch after the first."""
    torch.set_num_threads(1)
    loader, seconds = LOADERS[name](folder), []
    for _ in range(1 + EPOCHS):
        started = time.perf_counter()
        assert sum(len(images) for (images,) in loader) == COUNT
        seconds.append(time.perf_counter() - started)
    return COUNT / statistics.median(seconds[1:])


def main():
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as scratch:
        apart(write, folder := Path(scratch))
        rows = [[name, number(apart(rate, name, folder))] for name in LOADERS]
    print(table(["Loader", "Samples a second"], rows))


if __name__ == "__main__":
    main()
