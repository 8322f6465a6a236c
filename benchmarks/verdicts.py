"""Checks on a workload for each verdict that it is right, and that its advice pays as promised.

`python benchmarks/verdicts.py recipes [RECIPE ...]` checks `stats()` and the doctor on recipes.
"""

import contextlib
import hashlib
import multiprocessing
import statistics
import sys
import time

import torch
from measuring import apart, family, memory, number, table
from workloads import Numbered, Paths, Sleeping, Tiny

import stoker
from stoker.doctor.estimate import RUN_EPOCHS, StepCost
from stoker.doctor.examine import Patient, examine


class Computing(Numbered):
    def __init__(self, size, loops=8000):
        super().__init__(size)
        self.loops = loops

    def read(self, index):
        return [hashlib.pbkdf2_hmac("sha256", b"%d" % index, b"", self.loops)[0]]


class OneDisk(Numbered):
    """Serves one read at a time."""

    def __init__(self):
        super().__init__(256)
        self.disk = multiprocessing.Lock()

    def read(self, index):
        with self.disk:
            time.sleep(0.003)
        return [index]


def connect(_worker):
    time.sleep(0.3)


def pairs(size=20_000):
    return [(torch.zeros(784), at) for at in range(size)]


def shared(dataset):
    dataset.rows = stoker.share(dataset.rows)
    return dataset


def case(
    name, verdict, dataset, size, workers, *, mend=None, step=0.0, heap=0, epochs=3, **options
):
    """Define a case. `mend` applies the advice if it is not a change to the loader's arguments."""
    options |= {"batch_size": size, "num_workers": workers}
    return name, (verdict, dataset, options, mend, step, heap, epochs)


KEPT = {"persistent_workers": True}
CASES = dict(
    [
        case("A slow step", "model", lambda: Computing(128, 400), 8, 2, step=0.05, **KEPT),
        case("Too few workers", "cpu", lambda: Computing(256), 8, 0),
        case("Too many workers", "cpu", lambda: Computing(256), 4, 48),
        case("Slow reads", "io", lambda: Sleeping(256, (8,), 0.005), 4, 2),
        case("Slow reads at no workers", "io", lambda: Sleeping(192, (8,), 0.004), 4, 0),
        case("Slow reads beside a step", "io", lambda: Sleeping(256, (8,), 0.01), 8, 1, step=0.02),
        case("Computing beside a step", "cpu", lambda: Computing(192), 8, 0, step=0.02),
        case("One slow first batch", "startup", lambda: Sleeping(8, (8,), 0.05), 8, 8, epochs=8),
        case(
            "A slow worker_init_fn",
            "startup",
            lambda: Sleeping(32, (8,), 0.004),
            4,
            2,
            epochs=8,
            worker_init_fn=connect,
        ),
        case("One disk", "io", OneDisk, 4, 4, mend=stoker.cache),
        case(
            "Slow samples together", "stragglers", lambda: Sleeping(512, (8,), 0.002, 0.03), 16, 8
        ),
        case(
            "A big heap", "startup", lambda: Sleeping(16, (8,), 0.005), 2, 4, heap=2 << 30, epochs=6
        ),
        case("A slow comparison", "startup", pairs, 64, "auto", epochs=6, **KEPT),
        case("A slow copy", "startup", lambda: pairs(4000), 64, "auto", epochs=30),
        case("Data that needs no workers", "transport", lambda: Tiny(8000), 2, 2),
        case(
            "A million paths", "memory", Paths, 1000, 4, mend=shared, epochs=1, shuffle=True, **KEPT
        ),
    ]
)


def run(name, change=None):
    _, make, options, mend, step, heap, epochs = CASES[name]
    _held = b"x" * heap
    dataset = mend(make()) if mend and change is not None else make()
    before = memory(family())
    loader, times = stoker.DataLoader(dataset, **options | (change or {})), []
    for _ in range(epochs):
        started = time.perf_counter()
        for _ in loader:
            if step:
                time.sleep(step)
        times.append(1000 * (time.perf_counter() - started))
    stats = loader.stats()
    if name == "A million paths":
        return stats, (memory(family()) - before) / 1e6, "MB"
    return stats, sorted(times)[len(times) // 2], "ms an epoch"


def spelt(change):
    return ", ".join(f"`{key}={value!r}`" for key, value in change.items())


def main():
    rows, wrong = [], []
    for name, (expected, _, _, mend, *_) in CASES.items():
        stats, before, unit = apart(run, name)
        followed = spelt(stats.change)
        after = apart(run, name, stats.change)[1] if stats.change or mend else None
        if mend:
            followed = "`cache`" if mend is stoker.cache else "`share`"
        named = not mend or f"stoker.{followed.strip('`')}(" in stats.advice
        falls_short = after is not None and before / after - 1 <= ((stats.gain or 1) - 1) / 2
        if stats.verdict != expected or not named or falls_short:
            wrong.append(f"{name}: expected {expected}, and got:\n{stats}")
        gains = [f"{gain:.1f}x" if gain else "" for gain in (stats.gain, after and before / after)]
        rows.append([name, stats.verdict, followed or "none", f"{number(before)} {unit}", *gains])
    print(table(["Workload", "Verdict", "Advice", "Before", "Promised", "Got"], rows))
    if wrong:
        sys.exit("\n\n".join(wrong))


STEP_SHARE = 0.2
"""A recipe's simulated step, as a share of the time that torch takes for a batch."""


def trained(loader, step, options=None):
    """Return the seconds of a run, from its first three epochs. `options` are for `patch`."""
    times = []
    with contextlib.nullcontext() if options is None else stoker.patch(**options):
        for _ in range(3):
            started = time.perf_counter()
            for _ in loader:
                time.sleep(step)
            times.append(time.perf_counter() - started)
    return times[0] + (RUN_EPOCHS - 1) * statistics.mean(times[1:])


def follow_advice(name):
    """Return the doctor's and `stats()`'s advice on a recipe, with each promise and gain."""
    from gains import FOLDER, start

    make = start(name)
    started = time.perf_counter()
    batches = sum(1 for _ in make(FOLDER))
    step = STEP_SHARE * (time.perf_counter() - started) / batches
    report = examine([Patient(name, make(FOLDER), StepCost(step))], 10, setup=None)
    assert "advised" in report["doctor"], report["doctor"]["problems"]
    offer = report["doctor"]["advised"] or {"setting": "none", "options": None, "gain": None}
    gain = trained(make(FOLDER), step) / trained(make(FOLDER), step, offer["options"])
    before = trained(loader := make(FOLDER), step, {})
    stats = [*stoker.report().values()][-1]
    ours = {key: x for key, x in stats.change.items() if not hasattr(loader, key)}
    vars(loader).update({key: x for key, x in stats.change.items() if key not in ours})
    loader.prefetch_factor = 2 if loader.num_workers else None
    after = trained(loader, step, ours) if stats.change else before
    change = spelt(stats.change)
    return (offer["setting"], offer["gain"], gain), (change, stats.gain, before / after)


def on_recipes(names):
    from recipes import RECIPES

    rows, wrong = [], []
    for name in names or RECIPES:
        row = [RECIPES[name][0]]
        if (results := apart(follow_advice, name, seconds=600)) is None:
            wrong.append(f"{name} could not be measured")
        for advice, promised, got in results or ():
            row += [advice or "none", f"{promised:.1f}x" if promised else ""]
            row.append("" if advice in ("", "none") else f"{got:.1f}x")
            if promised and got < 2 / 3 * promised:
                wrong.append(f"{name}: {advice} promised {promised:.1f}x, and gave {got:.1f}x")
        rows.append(row)
    print(table(["Recipe", "The doctor", "Promised", "Got", "`stats()`", "Promised", "Got"], rows))
    if wrong:
        sys.exit("\n".join(wrong))


if __name__ == "__main__":
    if sys.argv[1:2] == ["recipes"]:
        on_recipes(sys.argv[2:])
    else:
        main()
