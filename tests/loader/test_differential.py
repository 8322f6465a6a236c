"""Programs composed from habits give the same under torch, an integer and "auto".

`STOKER_SEEDS=2000` runs that many programs, `STOKER_SEEDS=500:600` a range, and
`STOKER_SEEDS=517:518` the one that failed.
"""

import io
import itertools
import os
import random
import zlib
from multiprocessing.pool import ThreadPool
from typing import NamedTuple

import numpy as np
import pytest
import torch
from habits import (
    BETWEEN_EPOCHS,
    CHANGES,
    HABITS,
    IN_MID_EPOCH,
    Program,
    choose_habits,
    edit,
    global_draws,
    go_together,
    leaves,
)
from support import seed_all

import stoker
from stoker import metrics
from stoker.engine.executors import auto

SEEDS = range(*map(int, os.environ.get("STOKER_SEEDS", "16").split(":")))
BATCHES = 16
MIDDLE = 3
"""The batch after which the loop changes its dataset, and the tuner its mind."""

pytestmark = pytest.mark.filterwarnings("ignore::stoker.StokerWarning")


class Counts(NamedTuple):
    """What the tuner wants in one epoch. 0 is the trainer, and None is no change."""

    start: int | None
    middle: int | None


class Script:
    """Tells the tuner what to want, and notes which moves the engine then made."""

    def __init__(self):
        self.tuner = self.wanted = self.workers = None
        self.moves = set()

    def before_epoch(self, counts):
        if counts.start is not None:
            self.wanted = counts.start
            if self.tuner is not None:
                self.tuner.take(counts.start)

    def in_mid_epoch(self, counts):
        if counts.middle is not None:
            self.wanted = counts.middle

    def note(self, loader, when):
        before, now = self.workers, loader.stats().workers
        if before is not None and now != before:
            move = "enter" if not now else "leave" if not before else "grow"
            self.moves.add(f"{'shrink' if 0 < now < before else move} {when}")
        self.workers = now
        if now and self.tuner.count:
            assert now == self.tuner.count, "the engine does not follow the tuner"


@pytest.fixture
def script(monkeypatch):
    """All that this file knows of stoker's internals."""
    script = Script()

    class Scripted(auto.Tuner):
        """Asks for the trainer whether or not that is allowed: the engine has to refuse."""

        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **options)
            script.tuner, self.with_workers = self, 1
            if self.count:
                self.take(script.wanted)

        def take(self, count):
            self.count, self.with_workers = count, count or self.with_workers
            return count

        def observe(self, reading):
            return self.take(script.wanted)

        def enter_trainer(self, reading):
            return not self.count

        def leave_trainer(self):
            return self.take(self.with_workers)

    monkeypatch.setattr(auto, "Tuner", Scripted)
    monkeypatch.setattr(auto, "_FIRST_SECONDS", 0.0)
    monkeypatch.setattr(auto, "_LONGEST_SECONDS", 0.0)
    monkeypatch.setattr(metrics, "_REPORT_SECONDS", 0.0)
    return script


def describe(value):
    """Equal for values that are equal in type, layout and every bit."""
    if isinstance(value, torch.Tensor):
        return "tensor", value.stride(), *describe(value.numpy())[1:]
    if isinstance(value, np.ndarray):
        start = value.ravel()[:10].tolist()
        return "array", value.dtype.str, value.shape, start, zlib.crc32(value.tobytes())
    if isinstance(value, torch.Generator):
        return describe(value.get_state())
    if isinstance(value, np.random.Generator):
        return record(value.bit_generator.state)
    if isinstance(value, np.random.RandomState):
        return record(value.get_state())
    if isinstance(value, random.Random):
        return zlib.crc32(repr(value.getstate()).encode())
    if isinstance(value, io.IOBase):
        return "an open file"
    return value if isinstance(value, type) else (type(value), value)


def record(value, path=""):
    """Every leaf by its path, through the attributes of objects too."""
    found = {}
    for place, leaf in leaves(value, path):
        if type(leaf).__module__ in ("habits", "torch.utils.data.dataset"):
            found |= record(vars(leaf), place)
        else:
            found[place] = describe(leaf)
    return found


def train(program, loader, plan, script=None):
    """What the loop sees, in parts: "batches", "dataset" and "generators"."""
    seen, kept, habits = {}, {}, program.habits

    def loop():
        for epoch, counts in enumerate(plan):
            if hasattr(loader.sampler, "set_epoch"):
                loader.sampler.set_epoch(epoch)
            if script:
                script.before_epoch(counts)
            for number, batch in enumerate(loader):
                place = f"epoch {epoch}/batch {number}"
                seen.update(record(batch, f"batches/{place}"))
                seen[f"generators/{place}"] = global_draws()
                kept[place] = batch
                if script:
                    script.note(loader, "in mid-epoch" if number else "between epochs")
                if "edits its batch" in habits:
                    edit(batch)
                if number == MIDDLE:
                    program.change(IN_MID_EPOCH)
                    if script:
                        script.in_mid_epoch(counts)
                if "stops early" in habits and epoch % 2 == 0 and number == len(loader) - 4:
                    break
            seen.update(record(program.dataset, f"dataset/after epoch {epoch}"))
            seen.update(record([global_draws(), loader.generator], f"generators/epoch {epoch}"))
            program.change(BETWEEN_EPOCHS)

    seed_all(program.seed)
    if "iterates in a thread" in habits:
        # Before Python 3.12, a fork of a `ThreadPoolExecutor`'s thread exits with code 1.
        with ThreadPool(1) as thread:
            thread.apply(loop)
    else:
        loop()
    return seen | record(kept, "batches/kept to the end")


def differences(title, got, expected, but=()):
    """The first place at which each field differs."""
    found = {}
    for path in expected | got:
        if got.get(path) != expected.get(path) and not any(f"/{x}" in f"/{path}" for x in but):
            field = "".join(x for x in path if not x.isdigit())
            found.setdefault(field, f"{title}: {path} is {got.get(path)}, not {expected.get(path)}")
    return list(found.values())[:4]


def compare(seed, habits, plan, script, batches=BATCHES, prefetches=(1, 2, None)):
    rng = random.Random(seed)
    count, prefetch = rng.choice((1, 2, 2, 3)), rng.choice(prefetches)
    told = f"seed {seed}, {sorted(habits)}, {count} workers, prefetch {prefetch}, {plan}"
    print(told)  # shown if a loader raises or hangs

    def under_torch(**options):
        program = Program(seed, habits, batches)
        arguments = program.arguments_for_torch() | {"num_workers": count} | options
        return train(program, torch.utils.data.DataLoader(program.dataset, **arguments), plan)

    def under_stoker(script=None, **options):
        program = Program(seed, habits, batches)
        arguments = program.arguments() | {"num_workers": count} | options
        with stoker.DataLoader(program.dataset, **arguments) as loader:
            return train(program, loader, plan, script)

    torchs = under_torch()
    fresh = under_torch(persistent_workers=False) if "persistent" in habits else torchs
    if "persistent" in habits and habits & CHANGES:
        found = differences("untracked and torch", under_stoker(track_changes=False), torchs)
        but = ("drawn_", "worker_", "generators")
        found += differences("tracked and torch", under_stoker(), fresh, but)
    else:
        found = differences("integer and torch", under_stoker(), torchs)
    dynamic = under_stoker(schedule="dynamic")
    tuned = under_stoker(script, num_workers="auto", prefetch_factor=prefetch)
    found += differences("auto and dynamic", tuned, dynamic, ("worker_",))
    found += differences("auto and torch", tuned, fresh, ("drawn_", "worker_"))
    if found:
        pytest.fail("\n".join([told, f"moves: {sorted(script.moves)}", *found]), pytrace=False)
    return tuned


def choose_plan(seed):
    rng, counts = random.Random(f"plan {seed}"), [None]
    while len(counts) <= 6:
        counts.append(rng.choice([x for x in (0, 0, 1, 2, 3) if x != counts[-1]]))
    plan = [Counts(*counts[place : place + 2]) for place in (1, 3, 5)]
    # After a wish for the trainer in mid-epoch, the next epoch is left to grant it.
    return [plan[0]] + [
        now._replace(start=None, middle=now.middle or 2) if before.middle == 0 else now
        for before, now in itertools.pairwise(plan)
    ]


@pytest.mark.parametrize("seed", SEEDS)
def test_a_composed_program(seed, script):
    compare(seed, choose_habits(seed), choose_plan(seed), script)


SHORT_PLAN = [Counts(1, 3), Counts(0, 2)]
TOGETHER = [
    "draws globally, owns a generator, equal generators, differing generators, draws in collate",
    "edits in place, asks if in a worker, opens lazily, shuffles by its generator, Subset",
    "edits in place, opens lazily, asks which worker, persistent, stops early, shuffles",
    "aliases its fields, aliases the dataset, does not stack, edits its batch",
    "passes state on, drops the last batch, iterates in a thread",
    "rebinds in mid-epoch, writes in mid-epoch, ConcatDataset",
    "init sets state, rebinds between epochs, persistent, sets its sampler's epoch",
    "list of pairs, does not stack, edits its batch",
    "list of tensors, rebinds in mid-epoch, writes between epochs, persistent",
    "TensorDataset, init registers a collate",
    "TensorDataset, rebinds in mid-epoch, edits its batch",
    "range, draws in collate, shuffles",
]


@pytest.mark.parametrize("names", TOGETHER)
def test_habits_that_matter_together(names, script):
    habits = set(names.split(", "))
    assert habits <= set(HABITS) and go_together(habits)
    compare(0, habits, SHORT_PLAN, script)


def test_every_habit_is_in_the_default_run():
    assert {name for names in TOGETHER for name in names.split(", ")} == set(HABITS)


EVERY_MOVE = [
    Counts(1, 3),
    Counts(2, 1),
    Counts(2, 0),
    Counts(None, 2),
    Counts(0, None),
    Counts(1, None),
]
RESIZES = {f"{x} {y}" for x in ("grow", "shrink") for y in ("in mid-epoch", "between epochs")}


# A deep queue would load so short an epoch before the tuner has had a reading.
SHALLOW = {"batches": 40, "prefetches": [2]}


@pytest.mark.parametrize("persistent", [set(), {"persistent"}], ids=["fresh", "persistent"])
def test_every_move_is_made_where_the_trainer_is_safe(persistent, script):
    counts = [Counts(0, None), *EVERY_MOVE]  # the first epoch begins in the trainer
    compare(1, {"list of tensors", "shuffles"} | persistent, counts, script, **SHALLOW)
    trainer = {"enter between epochs", "leave between epochs"}
    assert script.moves == RESIZES | trainer


@pytest.mark.parametrize("persistent", [set(), {"persistent"}], ids=["fresh", "persistent"])
def test_the_trainer_is_refused_without_proof(persistent, script):
    habits = {"asks which worker", "draws globally"} | persistent
    seen = compare(1, habits, EVERY_MOVE, script, **SHALLOW)
    assert script.moves == RESIZES
    loaded_by = {x for path, value in seen.items() if "worker_id" in path for x in value[-2]}
    assert loaded_by == {0, 1, 2}
