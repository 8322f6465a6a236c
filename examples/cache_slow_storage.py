"""Files on slow storage are read once. They stay encoded, and augmentations stay fresh.

python examples/cache_slow_storage.py
"""

import io
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import Dataset

import stoker


def read_slowly(path):
    time.sleep(0.010)  # a network file system
    return path.read_bytes()


class Recordings(Dataset):
    def __init__(self, folder):
        self.paths = sorted(folder.glob("*.npy"))
        self.read = stoker.cache(read_slowly, max_bytes="64MB")

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        signal = torch.from_numpy(np.load(io.BytesIO(self.read(self.paths[index]))))
        return signal + 0.1 * torch.randn_like(signal)


def run_epoch(loader, title):
    start = time.perf_counter()
    noise = torch.cat(list(loader)).mean()
    print(f"{title}: {time.perf_counter() - start:.2f} s, mean noise {noise:+.6f}")
    print(f"  {loader.dataset.read.info()}")


def main():
    with tempfile.TemporaryDirectory() as folder:
        for number in range(128):
            np.save(Path(folder) / f"{number:03}.npy", np.zeros(4000, np.float32))
        dataset = Recordings(Path(folder))
        loader = stoker.DataLoader(dataset, batch_size=16, shuffle=True, num_workers=2)
        run_epoch(loader, "First epoch")
        run_epoch(loader, "Second epoch")
        dataset.read.clear()
        dataset.read.preload(dataset.paths)
        run_epoch(loader, "After clear() and preload()")


if __name__ == "__main__":
    main()
