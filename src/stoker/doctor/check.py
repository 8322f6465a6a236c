"""`stoker run --check`: compare two engines' batches, and name the first field that differs."""

import functools
import itertools
import pickle
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from xxhash import xxh3_64_hexdigest

from stoker import ranks, torch_internals
from stoker.doctor.trials import TrialSetting, iterate
from stoker.engine.config import why_torchs_engine
from stoker.frameworks.patching import TorchLoader
from stoker.introspect import walk
from stoker.metrics import clock
from stoker.profiling.apart import TrialFailed, in_subprocess

Fields = dict[str, str]
"""A description of each part of a batch, by its path."""


def _describe(value: Any) -> str:
    kind = type(value).__name__
    if isinstance(value, torch.Tensor):
        value = value.as_subclass(torch.Tensor) if torch_internals.is_dense(value) else value
        parts = [x.detach().cpu().resolve_conj() for x in torch_internals.dense_parts(value)]
        flat = [x.int_repr() if x.is_quantized else x.reshape(-1).clone() for x in parts]
        data = b"".join(x.view(torch.uint8).numpy().tobytes() for x in flat if x.numel())
        shape = "nested" if value.is_nested else tuple(value.shape)
        start = flat[-1].reshape(-1)[:3].tolist()
        return f"{kind} {value.dtype} {shape} starting {start}, digest {xxh3_64_hexdigest(data)}"
    if isinstance(value, np.ndarray):
        data = repr(value.tolist()).encode() if value.dtype.hasobject else value.tobytes()
        return f"{kind} {value.dtype} {value.shape}, digest {xxh3_64_hexdigest(data)}"
    if isinstance(value, walk.VALUES):
        text = repr(value)
        return (
            text if len(text) < 80 else f"{text[:60]}..., digest {xxh3_64_hexdigest(text.encode())}"
        )
    if isinstance(value, weakref.ref):  # as from a part of a batch of graphs back to the whole
        return kind
    if walk.container_type(value) or (walk.attributes(value) and not hasattr(value, "tobytes")):
        return kind
    return f"{kind}, digest {xxh3_64_hexdigest(pickle.dumps(value))}"


def _fields(value: Any, path: walk.Path, above: tuple[int, ...] = ()) -> Iterator[tuple[str, str]]:
    yield walk.spell(path), _describe(value)
    if id(value) not in above and not hasattr(value, "tobytes"):
        for step, part in walk.parts(value, None):
            yield from _fields(part, (*path, step), (*above, id(value)))


def fields_of(batch: Any) -> Fields:
    return dict(_fields(batch, (walk.Step("batch"),)))


def _contents(loader: TorchLoader[Any], setting: TrialSetting, count: int) -> list[Fields]:
    batches = itertools.islice(iterate(loader, setting), count)
    return [fields_of(batch) for batch in batches]


def _rate(loader: TorchLoader[Any], setting: TrialSetting, count: int) -> float:
    started, batches = clock(), iterate(loader, setting)
    return sum(1 for _ in itertools.islice(batches, count)) / (clock() - started)


def _difference(settings: list[TrialSetting], runs: list[list[Fields]]) -> str | None:
    for number, (left, right) in enumerate(zip(*runs, strict=False)):
        for path in left | right:
            if left.get(path) != right.get(path):
                found = [
                    f"{setting}: {x.get(path, 'missing')}"
                    for setting, x in zip(settings, (left, right), strict=True)
                ]
                return f"Batch {number} differs at {path}. {'; '.join(found)}."
    if len(runs[0]) != len(runs[1]):
        return f"{settings[0]} gave {len(runs[0])} batches, and {settings[1]} gave {len(runs[1])}."
    return None


def compare(name: str, loader: TorchLoader[Any], count: int, *, auto: bool) -> dict[str, Any]:
    """Compare the first `count` batches under two settings, and time both.

    The speeds come from separate runs, which include start-up and do nothing with the batches.
    """
    settings = [TrialSetting(engine, int(loader.num_workers)) for engine in ("torch", "stoker")]
    if auto and not torch_internals.is_stream(loader):
        counts = 1, max(2, round(ranks.cores_for_rank()))
        settings = [
            TrialSetting("stoker", workers, dynamic=True, compiles=workers > 1)
            for workers in counts
        ]
    result: dict[str, Any] = {"name": name, "equal": False, "batches": 0, "batches_per_second": {}}
    if reason := why_torchs_engine(loader):
        return result | {"text": f"Nothing to compare: torch's own iterator runs {reason}."}
    runs = []
    try:
        for setting in settings:
            runs.append(in_subprocess(functools.partial(_contents, loader, setting, count)))
        for setting in settings:
            rate = in_subprocess(functools.partial(_rate, loader, setting, count))
            result["batches_per_second"][str(setting)] = rate
    except TrialFailed as error:
        return result | {"text": f"The loader failed under {setting}: {error}"}
    text = _difference(settings, runs)
    result |= {"equal": text is None and bool(runs[0]), "batches": len(runs[0])}
    if (
        text is not None
        and in_subprocess(functools.partial(_contents, loader, settings[0], count)) != runs[0]
    ):
        text += (
            f" Two runs of {settings[0]} differ too, so the data depends on something that no seed "
            "sets, such as the clock or in_order=False."
        )
    same = f"The first {len(runs[0])} batches are equal, bit for bit."
    return result | {"text": text or (same if runs[0] else "The loader gave no batch.")}
