"""Comparing a compiled dataset with the same one under torch's loader."""

import contextlib
import functools
import itertools
import linecache
import random
import warnings
from collections import Counter

import numpy as np
import pytest
import torch
from support import FORK, seed_all

import stoker
from stoker.compiler.strategies.lazy import LazyStrategy
from stoker.compiler.strategies.snapshot import take_snapshot
from stoker.compiler.strategies.vectorised import VectorisedStrategy
from stoker.engine.config import spec_of
from stoker.fetch.map_style import MapPipeline
from stoker.fetch.runner import Runner
from stoker.introspect.ownership import Ownership
from stoker.options import Options
from stoker.pipeline import traits_of

_files = itertools.count()


def defined(source, **names):
    """Return the names that the source defines, as if in a notebook's cell."""
    file = f"<cell {next(_files)}>"
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    space = {"__name__": "cell", "np": np, "torch": torch, "random": random, **names}
    exec(compile(source, file, "exec"), space)
    return space


def dataset_of(body, size=24, **attributes):
    """Return a dataset whose `__getitem__(self, i)` has those lines or that expression."""
    lines = body.strip().splitlines() if "return" in body else [f"return {body}"]
    source = "class Data:\n def __len__(self): return self.size\n def __getitem__(self, i):\n"
    modules = {name: attributes.pop(name) for name in ("F", "T", "Image") if name in attributes}
    dataset = defined(source + "".join(f"  {line}\n" for line in lines), **modules)["Data"]()
    vars(dataset).update(attributes, size=size)
    return dataset


def described(value):
    """Return a description that captures a value's type, layout and every bit."""
    kind = type(value)
    if isinstance(value, torch.Tensor):
        steps = [x for x, size in zip(value.stride(), value.shape, strict=True) if size > 1]
        data = value.detach().clone(memory_format=torch.contiguous_format).reshape(-1)
        return (
            kind,
            value.dtype,
            tuple(value.shape),
            steps,
            data.view(torch.uint8).numpy().tobytes(),
        )
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        steps = [x for x, size in zip(value.strides, value.shape, strict=True) if size > 1]
        return kind, value.dtype, value.shape, steps, value.flags.writeable, value.tobytes()
    if isinstance(value, (list, tuple, np.ndarray)):
        return kind, [described(item) for item in value]
    if isinstance(value, dict):
        return kind, [(key, described(item)) for key, item in value.items()]
    if isinstance(value, random.Random):
        return value.getstate()
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state
    if isinstance(value, torch.Generator):
        return described(value.get_state())
    if hasattr(value, "getbands"):
        return value.mode, value.size, value.tobytes()
    if hasattr(value, "to_csv"):
        return value.to_csv()
    if kind.__module__ == "cell" and not callable(value):
        return kind.__name__, described(vars(value))
    is_opaque = callable(value) or kind.__module__.startswith("torchvision.datasets")
    return None if is_opaque else (kind, repr(value))


def epochs(kind, dataset, count=1, batch_size=8, **options):
    """Return each batch or error, and then the dataset and the generators."""
    seed_all(7)
    loader, seen = kind(dataset, batch_size, **options), []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        warnings.filterwarnings("error", "The dataset runs uncompiled")
        for _ in range(count):
            batches = iter(loader)
            for _ in range(len(loader)):
                try:
                    seen.append(described(next(batches)))
                except stoker.StokerWarning:
                    raise
                except Exception as error:
                    seen.append((type(error), str(error)))
    return seen, described(dataset), random.random(), np.random.random(), torch.rand(1).item()


def compare(make, **options):
    """Assert that the batches equal eager ones, and return the share that was vectorised."""
    reference = torch.utils.data.DataLoader
    if "schedule" in options:
        reference = functools.partial(stoker.DataLoader, compile=False)
    expected = epochs(reference, make(), **options)
    with counted() as counts:
        got = epochs(stoker.DataLoader, make(), **options)
    assert got == expected
    return 1 - counts["eager"] / max(1, counts.total())


@contextlib.contextmanager
def untimed():
    """Keep the clock from deciding against any strategy, or delaying one."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(VectorisedStrategy, "is_timed", False)
        patch.setattr(LazyStrategy, "is_timed", False)
        patch.setattr("stoker.pipeline._COLD_SECONDS", 0)
        yield


@contextlib.contextmanager
def counted():
    """Count this process's batches, as "eager" or "compiled", while no strategy is timed."""
    counts, run_eagerly, attempt = Counter(), MapPipeline.run, Runner._attempt

    def counting_run(*arguments):
        counts["eager"] += 1
        return run_eagerly(*arguments)

    def counting_attempt(*arguments):
        eager, batch = counts["eager"], attempt(*arguments)
        if counts["eager"] == eager:
            counts["compiled"] += 1
        return batch

    with untimed(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(MapPipeline, "run", counting_run)
        patch.setattr(Runner, "_attempt", counting_attempt)
        yield counts


def compare_in_trainer(make, **options):
    """Compare under "auto" if that would load in the trainer, and return whether it would."""
    spec = spec_of(stoker.DataLoader(make(), 8), Options(auto=True))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        ownership = Ownership(forked=True)
    if traits_of(spec).needs_worker is not False or take_snapshot(spec, 1 << 30, ownership) is None:
        return False
    expected = epochs(stoker.DataLoader, make(), schedule="dynamic", compile=False, **options)
    auto = {"num_workers": "auto", "multiprocessing_context": FORK}  # spawn would need workers
    assert epochs(stoker.DataLoader, make(), **auto, **options) == expected
    return True


def is_batched(dataset):
    """Whether the dataset compiles, with no step that loops."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        explanation = stoker.DataLoader(dataset, 8).explain()
    return explanation.compiled and not explanation.obstacles


DTYPES = "bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64"
_ODD = [np.nan, np.inf, -np.inf, -0.0, 1e-41, 3e38, 255.5, -1.5]


def numbers(rng, shape, dtype=None):
    """Return an array in any dtype and layout. Some have NaN and the ends of their range."""
    dtype, draw = np.dtype(dtype or rng.choice(DTYPES)), np.random.default_rng(rng.getrandbits(32))
    roomy = [2 * size for size in shape]
    with np.errstate(all="ignore"):
        if dtype.kind == "f":
            data = (draw.normal(size=roomy) * rng.choice([1, 50])).astype(dtype)
            odd = np.array(_ODD).astype(dtype)
        else:
            data = draw.integers(rng.choice([1, 1, -9]), 100, roomy).astype(dtype)
            odd = np.array([0, 1] if dtype.kind == "b" else [0, *_ends(dtype)], dtype)
    if rng.random() < 0.2:
        data.flat[draw.integers(data.size, size=1 + data.size // 30)] = draw.choice(odd)
    layout = rng.choice(["dense"] * 4 + ["fortran", "gaps", "reversed"])
    if layout == "gaps":
        return data[(slice(None, None, 2),) * len(shape)]
    data = data[tuple(map(slice, shape))].copy("F" if layout == "fortran" else "C")
    return data[..., ::-1] if layout == "reversed" else data


def _ends(dtype):
    return np.iinfo(dtype).min, np.iinfo(dtype).max


def tensor_of(array):
    return torch.from_numpy(array if min(array.strides) > 0 else array.copy())
