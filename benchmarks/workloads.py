"""The datasets that speed is measured on. Each sample ends with its index, for checking."""

import functools
import io
import random
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset, TensorDataset, default_collate


class Numbered(Dataset):
    """Sample i is `(*read(i), i)`."""

    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return *self.read(index), index


def noise(*shape):
    return np.random.default_rng(1).integers(256, size=shape, dtype=np.uint8)


class Digits(Numbered):
    def __init__(self):
        super().__init__(32_000)
        self.images = noise(self.size, 1, 28, 28)

    def read(self, index):
        return [(torch.from_numpy(self.images[index]).float() / 255 - 0.13) / 0.31]


class Tokens(Numbered):
    def __init__(self):
        super().__init__(32_000)
        rng = np.random.default_rng(1)
        self.texts = [rng.integers(30_000, size=n) for n in rng.integers(16, 256, self.size)]

    def __getitem__(self, index):
        words = torch.from_numpy(self.texts[index])
        return {"words": words, "mask": torch.ones_like(words), "side": words % 2, "index": index}


def padded(samples):
    *columns, indices = zip(*(sample.values() for sample in samples), strict=True)
    values = [
        *(pad_sequence(column, batch_first=True) for column in columns),
        torch.tensor(indices),
    ]
    return dict(zip(samples[0], values, strict=True))


class Frames(Numbered):
    def __init__(self, size=2048, side=224):
        super().__init__(size)
        self.images = noise(256, 3, side, side)

    def read(self, index):
        return [torch.from_numpy(self.images[index % 256]).float().div_(255)]


class Ragged(Numbered):
    def __init__(self):
        super().__init__(512)
        self.image = noise(3, 640, 640)

    def read(self, index):
        height, width, boxes = 400 + 7 * index % 240, 400 + 13 * index % 240, 1 + index % 20
        image = torch.from_numpy(self.image[:, :height, :width]).float().div_(255)
        return image, torch.ones(boxes, 4), torch.arange(boxes)


def unstacked(samples):
    fields = [field for sample in samples for field in sample[:-1]]
    return [*fields, torch.tensor([sample[-1] for sample in samples])]


def encode(image):
    file = io.BytesIO()
    image.save(file, "JPEG", quality=90)
    return file.getvalue()


def decode(file, side):
    with Image.open(file) as opened:
        left, top = random.randrange(200), random.randrange(75)
        box = left, top, left + 300, top + 300
        image = opened.convert("RGB").resize((side, side), Image.BILINEAR, box)
    if random.getrandbits(1):
        image = image.transpose(Image.FLIP_LEFT_RIGHT)
    return torch.from_numpy(np.array(image)).permute(2, 0, 1).contiguous()


def augment(file, side):
    return decode(file, side).float().div_(255).sub_(0.45).div_(0.22)


class Jpegs(Numbered):
    def __init__(self, size=1024):
        super().__init__(size)
        blurred = (
            Image.fromarray(x).resize((500, 375), Image.BICUBIC) for x in noise(32, 47, 63, 3)
        )
        self.files = [encode(image) for image in blurred]

    def read(self, index):
        return [augment(io.BytesIO(self.files[index % 32]), 224)]


def write_photos(folder):
    """Write crops of scikit-learn's two photographs (CC BY 2.0, danielbuechele, vultilion)."""
    from sklearn.datasets import load_sample_images

    photos, rng = [Image.fromarray(x) for x in load_sample_images().images], random.Random(1)
    for index in range(512):
        left, top = rng.randrange(140), rng.randrange(52)
        crop = photos[index % 2].crop((left, top, left + 500, top + 375))
        (Path(folder) / f"{index}.jpg").write_bytes(encode(crop))


class Photos(Numbered):
    folder = None

    def __init__(self, side=224):
        super().__init__(512)
        self.side, self.folder = side, Photos.folder  # on the instance, for spawned workers

    def read(self, index):
        return [augment(f"{self.folder}/{index}.jpg", self.side)]


class Sleeping(Numbered):
    """A read takes `seconds`, or `slow` in every eighth run of 16 samples."""

    def __init__(self, size, shape, seconds, slow=None):
        super().__init__(size)
        self.shape, self.seconds, self.slow = shape, seconds, slow

    def read(self, index):
        time.sleep(self.slow if self.slow and index % 128 < 16 else self.seconds)
        return [torch.full(self.shape, float(index))]


class Tiny(Numbered):
    def __init__(self, size=30):
        super().__init__(size)
        self.values = torch.randn(size)

    def read(self, index):
        return [self.values[index]]


class Paths(Numbered):
    def __init__(self):
        super().__init__(1_000_000)
        self.rows = [(f"images/label_{i % 1000:04}/photo_{i:09}.jpg", i) for i in range(self.size)]

    def read(self, index):
        path, label = self.rows[index]
        return len(path), label


def touch(batch):
    """Read every page of a batch, as a copy to a device would."""
    for tensor in batch[:-1]:
        tensor.numpy().ravel()[:: 4096 // tensor.itemsize].sum()


def trainer():
    """Return a training step of a small CNN, which learns which photograph a crop is from."""
    nn = torch.nn
    layers = nn.Conv2d(3, 16, 5, 2), nn.ReLU(), nn.Conv2d(16, 32, 3, 2), nn.ReLU()
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 2))
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    torch.set_num_threads(1)

    def step(batch):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(batch[0]), batch[1] % 2).backward()
        optimizer.step()

    return step


class Workload(NamedTuple):
    dataset: Callable
    batch_size: int
    counts: tuple = (0, 2, 4)
    """The worker counts to try. Counts of up to 4 are multiplied by half the number of cores."""
    collate: Callable = default_collate
    consumer: Callable = lambda: touch


WORKLOADS = {
    "table": Workload(
        lambda: TensorDataset(torch.randn(128_000, 64), torch.arange(128_000)), 256, (0, 2)
    ),
    "digits": Workload(Digits, 64),
    "tokens": Workload(Tokens, 32, collate=padded),
    "frames": Workload(Frames, 64),
    "ragged": Workload(Ragged, 8, collate=unstacked),
    "jpegs": Workload(Jpegs, 64, (2, 4)),
    "remote": Workload(
        functools.partial(Sleeping, 4096, (3, 32, 32), 0.01), 64, (32, 64, 128, 256)
    ),
    "photos": Workload(Photos, 32, (2, 4)),
    "training": Workload(functools.partial(Photos, 64), 32, (2, 4), consumer=trainer),
}
