"""Comparing a dataset whose image steps are deferred with the same one under torch's loader."""

import contextlib
import copy
import io
import re
import struct
import warnings
import zlib
from unittest import mock

import numpy as np
import torch
from compiling import dataset_of, described
from PIL import Image, ImageEnhance, ImageFilter, ImageOps
from support import seed_all, trainer_draws

import stoker
from stoker.compiler.lazy.run import LazyRun
from stoker.compiler.strategies import lazy


def picture(seed, size=None):
    """Return a smooth image with some noise."""
    rng = np.random.default_rng(seed)
    size = size or tuple(rng.integers(40, 90, 2).tolist())
    base = Image.fromarray(rng.integers(0, 256, (4, 4, 3), np.uint8)).resize(size)
    grain = rng.integers(-20, 20, (size[1], size[0], 3))
    return Image.fromarray((np.asarray(base) + grain).clip(0, 255).astype(np.uint8))


def encoded(image, kind="JPEG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def png_chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def write_photos(folder, count=8):
    """Write JPEGs of each usual kind and a PNG, and return their paths."""
    paths = [folder / f"class{at % 2}" / f"{at}.jpg" for at in range(count)]
    for at, path in enumerate(paths):
        image = picture(at).convert("L" if at % 8 == 3 else "RGB")
        path.parent.mkdir(exist_ok=True)
        options = {"subsampling": at % 3, "dpi": (72, 72)}
        path.write_bytes(encoded(image, "PNG") if at % 8 == 6 else encoded(image, **options))
    return list(map(str, paths))


def mask_files(folder, mode="L"):
    """Write three usual masks, then unusual and damaged ones, and return their paths."""
    masks = [picture(at, (4, 4)).convert("L").resize((200, 190), 0) for at in range(3)]
    for mask in masks if mode == "P" else ():
        mask.putpalette(bytes(range(256)) * 3)
    files = [encoded(mask, "PNG") for mask in masks]
    start = files[0].index(b"IDAT") - 4
    head, stream, end = files[0][:start], files[0][start + 8 : -16], files[0][-12:]
    rows = zlib.decompress(stream)
    streams = stream[:-9], stream[:-1] + b"?", stream + b"more", stream[:40] + b"?" + stream[41:]
    streams += (*map(zlib.compress, [rows + rows, rows[:-300], b"\x07" + rows[1:]]),)
    files += [head + png_chunk(b"IDAT", x) + end for x in streams]
    files += [
        head + png_chunk(b"IDAT", stream[:30]) + png_chunk(b"IDAT", stream[30:]) + end,
        files[0][:-12] + png_chunk(b"tEXt", b"late\0note") + end,
        files[0][:-16] + b"????" + end,
        files[0][:-40],
        encoded(masks[0], "PNG", transparency=3),
    ]
    for at, file in enumerate(files):
        (folder / f"{at}.png").write_bytes(file)
    return [str(folder / f"{at}.png") for at in range(len(files))]


def write_arrays(folder, count=4):
    """Write arrays of random RGB pixels, and return their paths."""
    paths, rng = [str(folder / f"{at}.npy") for at in range(count)], np.random.default_rng(0)
    for path in paths:
        np.save(path, rng.integers(0, 256, (21, 37, 3), np.uint8))
    return paths


def reading(paths, body, **attributes):
    """Return a dataset whose `__getitem__` has those lines, with `path` set."""
    body = body.strip() if "return" in body else f"return {body}"
    dataset = dataset_of(f"path = self.paths[i]\n{body}", len(paths), paths=paths, **attributes)
    modules = {"Image": Image, "ImageOps": ImageOps, "ImageEnhance": ImageEnhance, "io": io}
    modules["ImageFilter"] = ImageFilter
    type(dataset).__getitem__.__globals__.update(modules)
    return dataset


def plain(value):
    """Replace each image by all that can be seen of it."""
    if isinstance(value, Image.Image):
        try:
            pixels = value.tobytes(), value.getpalette(None)
        except Exception as error:
            pixels = repr(error)
        return repr((type(value), value.mode, value.size, value.format, value.info)), pixels
    if isinstance(value, type):
        return repr(value)
    if type(value) in (tuple, list):
        return type(value)(map(plain, value))
    return {key: plain(x) for key, x in value.items()} if type(value) is dict else value


@contextlib.contextmanager
def always_deferring():
    """Keep the clock from deciding against the lazy strategy."""
    with mock.patch.object(lazy.LazyStrategy, "is_timed", False):
        yield


@contextlib.contextmanager
def lazy_runs():
    """Collect the contexts of the lazy runs that start in this process."""
    runs, start = [], LazyRun.__init__
    with mock.patch.object(LazyRun, "__init__", lambda *x: runs.append(x[0]) or start(*x)):
        yield runs


def outcomes(loader, seed=3):
    """Return each batch's value or error, its warnings, and the trainer's next draws."""
    seed_all(seed)
    seen, batches = [], iter(loader)
    for _ in range(len(loader)):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            warnings.simplefilter("ignore", ResourceWarning)
            try:
                result = described(plain(next(batches)))
            except Exception as error:
                result = type(error), re.sub("0x[0-9a-f]+", "", str(error))
        seen.append((result, [(x.category, str(x.message)) for x in caught], trainer_draws()))
    return seen


def compare(dataset, batch_size=4, *, fails=False, **options):
    """Assert that both loaders give the same, and return how many steps were deferred."""
    ours, theirs = copy.deepcopy(dataset), copy.deepcopy(dataset)
    expected = outcomes(torch.utils.data.DataLoader(theirs, batch_size, **options))
    with always_deferring(), lazy_runs() as runs:
        got = outcomes(stoker.DataLoader(ours, batch_size, **options))
    assert not any(run.checks.fault for run in runs)
    for at, (left, right) in enumerate(zip(got, expected, strict=True)):
        if left != right:  # pytest would take minutes over the difference
            raise AssertionError(f"batch {at}:\n{str(left)[:600]}\n{str(right)[:600]}")
    errors = [x for x, *_ in expected if issubclass(x[0], Exception)]
    assert fails is None or bool(errors) == fails, errors
    assert plain(getattr(ours, "seen", None)) == plain(getattr(theirs, "seen", None))
    return sum(run.steps for run in runs)


class Pair:
    """A cached loader and an eager one over one dataset."""

    def __init__(self, dataset):
        self.cached = stoker.DataLoader(dataset, collate_fn=list, cache_bytes="20MB")
        self.eager = stoker.DataLoader(dataset, collate_fn=list, compile=False)
        self.epochs, self.size = 0, len(dataset)

    def misses(self):
        """Assert that an epoch is equal, and return how many samples were not hits."""
        self.epochs += 1
        before = self.cached.stats()
        self.seen = outcomes(self.eager, self.epochs)
        is_equal = outcomes(self.cached, self.epochs) == self.seen
        assert is_equal  # pytest would take minutes over the difference
        after = self.cached.stats()
        has_hits = after.cache_hits - before.cache_hits >= self.size - 1
        return after.cache_misses - before.cache_misses if has_hits else self.size

    @property
    def errors(self):
        return [result for result, *_ in self.seen if issubclass(result[0], Exception)]
