"""MONAI's caching datasets beside stoker's cache: python benchmarks/volumes.py.

Needs monai and nibabel. Each run is a fresh process with one thread and no workers, and its first
epoch includes making the dataset, which is when a CacheDataset fills.
"""

import statistics
import tempfile
import time
from pathlib import Path

import monai
import nibabel
import numpy as np
import torch
from measuring import apart, number, table
from monai import transforms

import stoker
from stoker.compiler.graph import sources

COUNT, EPOCHS, KEYS = 16, 4, ["image", "label"]
CASES = {
    "Dataset": lambda cache: (monai.data.Dataset, {}, None),
    "CacheDataset": lambda cache: (monai.data.CacheDataset, {"progress": False}, None),
    "PersistentDataset": lambda cache: (monai.data.PersistentDataset, {"cache_dir": cache}, None),
    "Dataset, stoker's cache_bytes": lambda cache: (monai.data.Dataset, {}, {"cache_bytes": "1GB"}),
    "Dataset, stoker's cache_dir": lambda cache: (monai.data.Dataset, {}, {"cache_dir": cache}),
}


def write_scans(folder):
    """Write noisy volumes of 224 x 224 x 48 with a ball in each, and their labels."""
    rng, (x, y, z) = np.random.default_rng(0), np.mgrid[-1:1:224j, -1:1:224j, -1:1:48j]
    for at in range(COUNT):
        ball = (x - at / COUNT / 2) ** 2 + y**2 + z**2 < 0.1
        scan = 60 * ball + rng.normal(40, 15, x.shape)
        for key, data in zip(KEYS, (scan.astype(np.int16), ball.astype(np.uint8)), strict=True):
            volume = nibabel.Nifti1Image(data, np.diag([-0.9, -0.9, 4.0, 1]))
            nibabel.save(volume, folder / f"{key}{at}.nii.gz")
    time.sleep(sources.SETTLED_NS / 1e9)


def pipeline():
    return transforms.Compose(
        [
            transforms.LoadImaged(KEYS, ensure_channel_first=True),
            transforms.Orientationd(KEYS, "RAS"),
            transforms.Spacingd(KEYS, (1.5, 1.5, 2.0), mode=("bilinear", "nearest")),
            transforms.ScaleIntensityRanged("image", -57, 164, 0, 1, clip=True),
            transforms.RandSpatialCropd(KEYS, (64, 64, 64)),
            transforms.RandFlipd(KEYS, 0.5, 0),
        ]
    )


def milliseconds(folder, case, epochs):
    """Return each epoch's time for a sample."""
    torch.set_num_threads(1)
    kind, arguments, options = CASES[case](folder / case)
    items = [{key: str(folder / f"{key}{at}.nii.gz") for key in KEYS} for at in range(COUNT)]
    stamps = [time.perf_counter()]
    dataset = kind(items, pipeline(), **arguments)
    make = torch.utils.data.DataLoader if options is None else stoker.DataLoader
    collate = monai.data.list_data_collate
    loader = make(dataset, 2, True, num_workers=0, collate_fn=collate, **options or {})
    for _ in range(epochs):
        for _ in loader:
            pass
        stamps.append(time.perf_counter())
    return [*np.diff(stamps) * 1000 / COUNT]


def main():
    rows = []
    with tempfile.TemporaryDirectory() as name:
        write_scans(folder := Path(name))
        for case in CASES:
            first, *later = apart(milliseconds, folder, case, EPOCHS)
            (again,) = apart(milliseconds, folder, case, 1)
            rows.append([case, *map(number, (first, statistics.median(later), again))])
    print(table(["ms a sample", "First epoch", "Later epochs", "First of a second run"], rows))


if __name__ == "__main__":
    main()
