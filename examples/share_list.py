"""Workers copy a list of paths as they read it. With `stoker.share` they do not.

python examples/share_list.py
"""

import psutil
from torch.utils.data import Dataset

import stoker


class Photos(Dataset):
    def __init__(self, samples):
        self.samples = samples

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        path, label = self.samples[index]
        return len(path), label


def worker_megabytes(_samples):
    """Return the process's private memory. As the collate function, this runs in the worker."""
    return psutil.Process().memory_full_info().uss / 1e6


def main():
    samples = [(f"train/class_{i % 1000:04}/image_{i:09}.jpg", i % 1000) for i in range(300_000)]
    for name, dataset in ("list", Photos(samples)), ("share", Photos(stoker.share(samples))):
        loader = stoker.DataLoader(
            dataset,
            10_000,
            num_workers=1,
            collate_fn=worker_megabytes,
            multiprocessing_context="fork",
        )
        start, *_, end = loader
        print(f"{name:>5}: the worker grew by {end - start:.0f} MB in one epoch")


if __name__ == "__main__":
    main()
