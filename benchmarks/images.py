"""Image files under torch and stoker: python benchmarks/images.py [CASE ...]. Needs torchvision.

The cases are `epochs`, `room`, `many` and `decoders`. `epochs` also runs NVIDIA DALI on the CPU,
and `decoders` also runs simplejpeg, where those are installed.
"""

import importlib.util
import io
import os
import random
import statistics
import sys
import tempfile
import time
import timeit
from pathlib import Path

import numpy as np
import psutil
import torch
import torchvision
from measuring import apart, family, memory, table
from PIL import Image
from torchvision import datasets, transforms
from torchvision.transforms import v2

import stoker
from stoker.compiler.graph import sources
from stoker.compiler.lowerings import opened

COUNT, BATCH = 1536, 64
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
END = transforms.ToTensor(), transforms.Normalize(MEAN, STD)
STEPS = {
    "Training": [transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip(), *END],
    "Validation": [transforms.Resize(256), transforms.CenterCrop(224), *END],
    "Colour jitter, v2": [
        *(v2.Resize((256, 256)), v2.RandomCrop(224), v2.ColorJitter(0.4, 0.4, 0.4, 0.1)),
        *(v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)),
    ],
}


def write_photos(folder):
    """Write grainy crops of scikit-learn's two photos (CC BY 2.0, danielbuechele, vultilion)."""
    from sklearn.datasets import load_sample_images

    photos, rng = load_sample_images().images, np.random.default_rng(2)
    (folder / "all").mkdir(parents=True)
    for at in range(COUNT):
        left, top = rng.integers(140), rng.integers(52)
        crop = photos[at % 2][top : top + 375, left : left + 500] + rng.integers(
            -6, 7, (375, 500, 1)
        )
        image = Image.fromarray(crop.clip(0, 255).astype(np.uint8))
        image.save(folder / "all" / f"{at}.jpg", quality=92, subsampling=2 * (at % 3 == 0))
    time.sleep(sources.SETTLED_NS / 1e9)


def seconds_of(batches):
    started = time.perf_counter()
    for images, *_ in batches:
        images.numpy().reshape(-1)[::1024].sum()
    return time.perf_counter() - started


def loader_of(folder, job, engine, **options):
    dataset = datasets.ImageFolder(folder, transforms.Compose(STEPS[job]))
    kind = stoker.DataLoader if engine == "stoker" else torch.utils.data.DataLoader
    return kind(dataset, BATCH, True, persistent_workers=options["num_workers"] != 0, **options)


def rates(folder, job, engine, options, epochs):
    """Return the first epoch's rate, the median rate of the others, and a worker's PSS."""
    loader = loader_of(folder, job, engine, **options)
    first, *later = (COUNT / seconds_of(loader) for _ in range(epochs))
    return (
        first,
        statistics.median(later or [0]),
        max(memory([x]) for x in family()[1:] or family()),
    )


def dali_rate(folder, job):
    from nvidia.dali import fn, pipeline_def

    @pipeline_def(batch_size=BATCH, num_threads=os.cpu_count(), device_id=None)
    def graph():
        files, _ = fn.readers.file(file_root=str(folder), random_shuffle=True)
        if job == "Training":
            crops = fn.decoders.image_random_crop(files, random_area=[0.08, 1], num_attempts=10)
            images = fn.resize(crops, size=[224, 224])
        else:
            images = fn.resize(fn.decoders.image(files), resize_shorter=256)
        scaled = {"mean": [255 * x for x in MEAN], "std": [255 * x for x in STD]}
        flips = fn.random.coin_flip(probability=0.5 * (job == "Training"))
        return fn.crop_mirror_normalize(images, crop=(224, 224), mirror=flips, **scaled)

    (pipeline := graph()).build()
    runs = (pipeline.run()[0].as_tensor() for _ in range(COUNT // BATCH))
    return COUNT / seconds_of([torch.from_numpy(np.asarray(x))] for x in runs)


def epochs(folder):
    rows, two = [], {"num_workers": 2}
    for job in STEPS:
        with tempfile.TemporaryDirectory() as cache:
            auto, disk = {"num_workers": "auto"}, {"num_workers": "auto", "cache_dir": cache}
            apart(rates, folder, job, "stoker", disk, 1)
            os.sync()
            ways = [("torch", two, 1), ("stoker", two, 1), ("stoker", auto, 4), ("stoker", disk, 1)]
            rounds = []
            for _ in range(3):
                theirs, ours, cached, again = (apart(rates, folder, job, *way) for way in ways)
                has_dali = importlib.util.find_spec("nvidia") and importlib.util.find_spec(
                    "nvidia.dali"
                )
                dali = apart(dali_rate, folder, job) if has_dali and "v2" not in job else 0
                rounds.append([theirs[0], dali, ours[0], *cached[:2], again[0], theirs[2], ours[2]])
        *speeds, their_memory, our_memory = map(statistics.median, zip(*rounds, strict=True))
        cells = [f"{x:,.0f} ({x / speeds[0]:.1f}x)" if x else "" for x in speeds[1:]]
        rows.append(
            [job, f"{speeds[0]:,.0f}", *cells, f"{their_memory / 1e6:.0f}, {our_memory / 1e6:.0f}"]
        )
    header = ["Samples a second", "torch", "DALI", "stoker", '`"auto"`', "Its later epochs"]
    print(table([*header, "A second run, `cache_dir`", "A worker's MB: torch, stoker"], rows))


def with_room(folder, size):
    loader = loader_of(folder, "Training", "stoker", num_workers=2, cache_bytes=size)
    seconds_of(loader)
    rate, stats = COUNT / seconds_of(loader), loader.stats()
    return f"{stats.cache_hits / COUNT:.0%}", f"{stats.cache_bytes / 1e6:,.0f}", f"{rate:,.0f}"


def room(folder):
    sizes = [COUNT * 500 * 375 * 3 * share // 2 for share in (0, 1, 3)]
    rows = [[f"{size / 1e6:,.0f}", *apart(with_room, folder, size)] for size in sizes]
    print(
        table(
            ["`cache_bytes`, MB", "Hits in the second epoch", "Held, MB", "Samples a second"], rows
        )
    )


class Small:
    def __init__(self, folder, count):
        self.paths = [f"{folder}/{at % 1000}/{at}" for at in range(count)]

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        with open(self.paths[index], "rb") as file:
            return torch.tensor(len(file.read()))


def over_many(folder, count):
    options = {"num_workers": 2, "persistent_workers": True, "cache_bytes": "1GB"}
    loader, started = (
        stoker.DataLoader(Small(folder, count), 256, True, **options),
        time.perf_counter(),
    )
    next(batches := iter(loader))
    times = [time.perf_counter() - started]
    for epoch in batches, loader:
        started = time.perf_counter()
        sum(map(len, epoch))
        times.append(time.perf_counter() - started)
    stats = loader.stats()
    return (
        *(f"{x:.2f}" for x in times),
        f"{stats.cache_hits / count:.0%}",
        round(stats.cache_bytes / count - 64),
    )


def many(folder):
    for at in range(700_000):
        if at < 1000:
            (folder.parent / str(at)).mkdir()
        Path(f"{folder.parent}/{at % 1000}/{at}").write_bytes(at.to_bytes(64, "little"))
    time.sleep(61)  # files that are not images are kept only once they are a minute old
    rows = [[f"{n:,}", *apart(over_many, folder.parent, n, seconds=600)] for n in (70_000, 700_000)]
    header = ["Files", "First batch, s", "First epoch, s", "Second, s", "Hits"]
    print(table([*header, "Index, bytes a file"], rows))


def decoders(folder):
    files, ours, rng = (
        [x.read_bytes() for x in sorted(folder.glob("*/*"))[:48]],
        opened.decoder(),
        random.Random(0),
    )
    ways = {
        "Pillow": lambda x: Image.open(io.BytesIO(x)).convert("RGB"),
        "torchvision.io": lambda x: torchvision.io.decode_jpeg(
            torch.frombuffer(bytearray(x), dtype=torch.uint8)
        ).permute(1, 2, 0),
        "Pillow's libjpeg-turbo, whole": lambda x: ours.decode(x, 0, 0, 500, 375)[..., :3],
    }
    if importlib.util.find_spec("simplejpeg"):
        ways["simplejpeg"] = importlib.import_module("simplejpeg").decode_jpeg
    expected = [np.asarray(ways["Pillow"](x)) for x in files]
    equal = {
        name: all(map(np.array_equal, map(way, files), expected)) for name, way in ways.items()
    }
    corner = lambda: (rng.randrange(200), rng.randrange(75))  # noqa: E731
    ways["The same, a 300 x 300 region"] = lambda x: ours.decode(x, *corner(), 300, 300)
    ways["Entropy decoding alone, of the whole file"] = lambda x: ours.decode(x, 0, 374, 1, 1)
    rows = []
    for name, way in ways.items():
        best = min(timeit.repeat(lambda way=way: [way(x).size for x in files], number=1, repeat=9))
        rows.append(
            [
                name,
                f"{best / len(files) * 1e6:,.0f}",
                {True: "yes", False: "no"}.get(equal.get(name), ""),
            ]
        )
    print(table(["Decoder", "Microseconds", "Pillow's pixels"], rows))


def main():
    with tempfile.TemporaryDirectory() as scratch:
        apart(write_photos, folder := Path(scratch, "photos"))
        print(f"{psutil.cpu_count()} cores, Pillow {Image.__version__}\n")
        for case in epochs, room, many, decoders:  # the last runs torch, so no fork may follow it
            if case.__name__ in sys.argv[1:] or not sys.argv[1:]:
                case(folder)


if __name__ == "__main__":
    main()
