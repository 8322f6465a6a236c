"""Measures one setting of a loader, in a first and a later epoch. Runs in a trial's process."""

import contextlib
import itertools
import logging
import math
import os
import sys
import time
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from stoker.base import context_of
from stoker.doctor.check import Fields, fields_of
from stoker.doctor.summary import summarise
from stoker.doctor.trials import TrialSetting, iterate
from stoker.engine.context import LoaderContext
from stoker.frameworks.patching import TorchLoader
from stoker.introspect import walk
from stoker.metrics import CacheUse, clock
from stoker.profiling.apart import seed_globals
from stoker.system import processes

_COMPARED_BYTES = 256 << 20
_MAX_LATER_EPOCHS = 5


class EpochCost(NamedTuple):
    """The seconds that loading takes with no training step. All but `start` are for one batch."""

    start: float
    """The time to the first batch, and whatever else an epoch pays once."""
    batch: float
    in_trainer: float
    """The part of loading that cannot overlap a step."""
    cpu: float


class Measurement(NamedTuple):
    first: EpochCost
    later: EpochCost
    batches: int
    """How many batches each epoch was read for."""
    is_whole: bool
    contents: dict[tuple[int, int], Fields]
    """Some batches of the first two epochs, by epoch and position."""
    memory: int
    """The memory that the trial added, less the cache, which may not all have been counted."""
    cache: CacheUse | None
    findings: dict[str, Any]
    """What the loader's `Decision` has learnt, by attribute."""
    summary: dict[str, Any]
    workers: int

    @property
    def cut(self) -> float:
        """The batch after which each epoch was left, or infinity."""
        return math.inf if self.is_whole else self.batches


def steady_rate(times: list[float], workers: int) -> float:
    """Return the batches per second, given the start time and each batch's arrival time.

    Workers that start together deliver in waves, so this counts whole waves of the later half.
    """
    count, wave = len(times) - 1, max(1, workers)
    if later := count // 2 // wave * wave:
        return later / (times[-1] - times[-1 - later])
    return max(done / (times[done] - times[0]) for done in range(1, count + 1))


def bytes_in(batch: Any) -> int:
    values = (value for _, value in walk.walk({"batch": batch}))
    dense = (x for x in values if getattr(x, "layout", torch.strided) is torch.strided)
    return sum(x.nbytes for x in dense if isinstance(x, (torch.Tensor, np.ndarray)))


class _Epochs:
    """Reads the beginning of an epoch again and again, with the same seeds."""

    def __init__(self, loader: TorchLoader[Any], setting: TrialSetting) -> None:
        self._loader, self._setting = loader, setting
        self._is_persistent = loader.persistent_workers
        self._iterator: Any = None
        self.contents: dict[tuple[int, int], Fields] = {}
        self.batches, self.is_whole = 0, False

    @property
    def workers(self) -> int:
        if self._setting.workers == "auto":
            return context_of(self._loader).metrics.workers
        return int(self._setting.workers)

    def _seed(self) -> None:
        seed_globals()
        sampler = getattr(self._loader.batch_sampler, "sampler", self._loader.sampler)
        for owner in self._loader, sampler:
            if isinstance(generator := getattr(owner, "generator", None), torch.Generator):
                generator.manual_seed(0)

    def begin(self) -> Iterator[Any]:
        if self._iterator is None:
            self._iterator = iterate(self._loader, self._setting, persistent=self._is_persistent)
        else:
            self._iterator._reset(self._loader)
        return self._iterator  # type: ignore[no-any-return]

    def end(self) -> None:
        if not self._is_persistent:
            self._iterator = None

    def _has_enough(self, times: list[float], seconds: float) -> bool:
        """Whether the time is up. A rate without the start-up needs two waves of the workers."""
        waves, elapsed = (len(times) - 1) / max(1, self.workers), times[-1] - times[1]
        return (waves >= 2 and elapsed > seconds) or (waves >= 1 and elapsed > 3 * seconds)

    def read(self, number: int, seconds: float = math.inf, most: float = math.inf) -> EpochCost:
        """Read epoch `number` for so long, and for at most so many batches."""
        self.end()
        self._seed()
        kept, room = {}, _COMPARED_BYTES * (number < 2)
        before = processes.family_cpu_seconds(), time.process_time()
        times, is_whole = [clock()], False
        for position, batch in enumerate(self.begin()):
            times.append(clock())
            if room > 0 and position.bit_count() <= 1:  # digests would slow the loop, so they wait
                kept[number, position], room = batch, room - bytes_in(batch)
            if position + 1 >= most or self._has_enough(times, seconds):
                break
        else:
            is_whole = True
        total, own = clock() - times[0], time.process_time() - before[1]
        cpu = max(own, processes.family_cpu_seconds() - before[0])
        if not (count := len(times) - 1):
            raise ValueError("the loader gives no batch")
        if not number:
            self.batches, self.is_whole = count, is_whole
        self.contents |= {key: fields_of(batch) for key, batch in kept.items()}
        each = min(1 / steady_rate(times, self.workers), total / count)
        start = max(0.0, total - each * (count - 1))
        in_trainer = each * own / total if self.workers else each
        return EpochCost(start, each, in_trainer, each * cpu / total)


def measure(
    loader: TorchLoader[Any], setting: TrialSetting, seconds: float, script: int, most: float | None
) -> Measurement:
    """Measure a setting for about so long, or else for `most` batches an epoch.

    `script` is the process whose loader this is.
    """
    sys.stdout = sys.stderr
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    _inherited = context_of(loader)  # held, since its workers are not this process's to end
    context = vars(loader)["_stoker_context"] = LoaderContext()
    epochs, memory_before = _Epochs(loader, setting), _memory(script)
    first = epochs.read(0, seconds / 2) if most is None else epochs.read(0, most=most)
    most = math.inf if epochs.is_whole else epochs.batches
    deadline, later = clock() + seconds / 3, [epochs.read(1, most=most)]
    while clock() < deadline and len(later) < _MAX_LATER_EPOCHS:
        later.append(epochs.read(len(later) + 1, most=most))
    later.sort(key=lambda cost: cost.start + cost.batch * (epochs.batches - 1))
    use = context.caching.use()
    summary = summarise(str(setting), context) if setting.engine == "stoker" else {}
    if epochs.is_whole and epochs.workers:  # they have gone with the epoch
        epochs.end()
        with contextlib.suppress(StopIteration):
            next(itertools.islice(epochs.begin(), min(epochs.batches // 2, 8), None))
    memory = max(0, _memory(script) - memory_before - (use.memory if use else 0))
    decision = context.profile.decision
    findings = {x: getattr(decision, x) for x in ("verdicts", "materialised_at", "kept")}
    return Measurement(
        first,
        later[len(later) // 2],
        epochs.batches,
        epochs.is_whole,
        epochs.contents,
        memory,
        use,
        findings,
        summary,
        epochs.workers,
    )


def _memory(script: int) -> int:
    """Return the memory of the script and of this trial, with each shared page counted once."""
    found = map(processes.memory_of, [script, *processes.family(os.getpid())])
    return sum(usage[1] for usage in found if usage)
