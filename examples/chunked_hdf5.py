"""Shuffling a compressed HDF5 file, without unpacking a whole chunk for every sample.

pip install h5py
python examples/chunked_hdf5.py
"""

import functools
import tempfile
import time
from pathlib import Path

import h5py
import numpy as np
from torch.utils.data import Dataset, RandomSampler

import stoker

ROWS, WIDTH, CHUNK, WINDOW = 2048, 2048, 64, 4


def open_rows(path):
    """HDF5 keeps unpacked chunks for as long as this dataset object is open."""
    return h5py.File(path, rdcc_nbytes=(WINDOW + 1) * CHUNK * WIDTH, rdcc_w0=0)["rows"]


class Rows(Dataset):
    def __init__(self, path):
        self.rows = stoker.per_worker(functools.partial(open_rows, path))

    def __len__(self):
        return ROWS

    def __getitem__(self, index):
        return self.rows()[index], index // CHUNK


def main():
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "rows.h5"
        with h5py.File(path, "w") as file:
            rows = np.random.default_rng(0).integers(0, 16, (ROWS, WIDTH), np.uint8)
            file.create_dataset("rows", data=rows, chunks=(CHUNK, WIDTH), compression="gzip")
        dataset = Rows(path)
        for sampler in RandomSampler(dataset), stoker.ChunkSampler(dataset, CHUNK, WINDOW):
            loader = stoker.DataLoader(dataset, batch_size=64, sampler=sampler, num_workers=2)
            start = time.perf_counter()
            mixed = [len(chunks.unique()) for _, chunks in loader]
            print(
                f"{type(sampler).__name__:>13}: {ROWS / (time.perf_counter() - start):7,.0f} "
                f"samples a second, {np.mean(mixed):.1f} chunks in a batch"
            )


if __name__ == "__main__":
    main()
