"""The strategy runner: what it decides, and that it keeps, shares and reports the decision."""

import copy
import gc
import itertools
import pickle
import weakref
from collections import Counter

import numpy as np
import pytest
import torch
from compiling import dataset_of, defined, untimed
from deferring import reading, write_photos
from support import FORK, assert_parity, assert_same

import stoker
from stoker import pipeline
from stoker.base import context_of
from stoker.compiler.batch import dry_run
from stoker.compiler.strategies.lazy import LazyStrategy
from stoker.compiler.strategies.vectorised import VectorisedStrategy
from stoker.fetch.decision import KEPT, Trial
from stoker.fetch.map_style import MapPipeline

WATCHED = {
    "dry runs": (dry_run, "try_once"),
    "crawls": (pipeline, "hints_of"),
    "verifications": (VectorisedStrategy, "verify"),
    "attempts": (VectorisedStrategy, "load"),
}


def rows(size=32, body="torch.from_numpy(self.x[i]) * 2", **attributes):
    return dataset_of(body, size, x=np.arange(size * 4.0).reshape(size, 4), **attributes)


def stateful(size=32):
    return rows(size, "self.last = i\nreturn self.x[i]")


@pytest.fixture
def calls(monkeypatch):
    """Count the costly calls of this process, and of its forks. Each reading resets the counts."""
    counts = {name: FORK.Value("i") for name in WATCHED}

    def counting(count, function):
        def call(*arguments):
            with count.get_lock():
                count.value += 1
            return function(*arguments)

        return call

    def take():
        taken = Counter({name: count.value for name, count in counts.items()})
        for count in counts.values():
            count.value = 0
        return +taken

    for name, (owner, attribute) in WATCHED.items():
        monkeypatch.setattr(owner, attribute, counting(counts[name], getattr(owner, attribute)))
    monkeypatch.setattr("stoker.pipeline._COLD_SECONDS", 0)
    return take


@pytest.fixture
def timings(monkeypatch):
    """Return a function that fixes what a strategy measures, where eager loading measures 1."""
    record = Trial.record

    def fix(seconds):
        def fixed(trial, _seconds, *, is_eager):
            trial.eager_estimate = 0.0
            return record(trial, 1.0 if is_eager else seconds, is_eager=is_eager)

        monkeypatch.setattr(Trial, "record", fixed)

    return fix


def verdict_of(own, eager=(1.0,), estimate=0.0):
    """Return a trial's verdict on those repeating timings, and how many eager ones it took."""
    trial, sources, eager_turns = Trial(), [itertools.cycle(own), itertools.cycle(eager)], 0
    trial.eager_estimate = estimate
    while True:
        is_eager = trial.is_eager_turn
        eager_turns += is_eager
        if (pays := trial.record(next(sources[is_eager]), is_eager=is_eager)) is not None:
            return pays, eager_turns


@pytest.mark.parametrize(
    ("seconds", "expected"),
    [(0.5, (True, 3)), (0.95, (True, 32)), (1.2, (False, 32)), (2.0, (False, 8))],
)
def test_a_trial_ends_early_only_on_a_clear_difference(seconds, expected):
    assert verdict_of([seconds]) == expected


def test_a_large_gain_is_accepted_without_an_eager_batch():
    assert verdict_of([0.1], estimate=1.0) == (True, 0)


def test_one_disturbed_timing_decides_nothing():
    assert verdict_of([100, *[0.5] * 50])[0]
    assert not verdict_of([2.0], eager=[100, *[1.0] * 50])[0]


@pytest.mark.parametrize("size", [8, 40])
def test_later_epochs_of_a_compiled_dataset_only_load(size, calls, timings):
    timings(0.5)
    loader = stoker.DataLoader(rows(size, "self.x[i] + random.random()"), 8, True)
    for _ in range(7):
        list(loader)
    assert calls()["verifications"] == 1
    for _ in range(20):
        list(loader)
    assert calls() == {"attempts": 20 * len(loader)}


@pytest.mark.parametrize("size", [8, 40])
def test_a_dataset_that_does_not_compile_is_retried_ever_more_rarely(size, calls):
    loader, busy = stoker.DataLoader(stateful(size), 8), []
    for epoch in range(1, 64):
        list(loader)
        busy += [epoch] * bool(calls())
    assert busy == ([1, 3, 8, 10] if size == 8 else [1, 8])


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("make", [rows, stateful])
def test_workers_keep_or_inherit_a_rejection(make, persistent, calls, timings):
    timings(2.0)
    options = {"multiprocessing_context": FORK, "persistent_workers": persistent}
    loader = stoker.DataLoader(make(160), 8, num_workers=1, **options)
    first = list(loader)
    assert calls()["verifications"]
    assert_same(list(loader), first)
    assert not calls()
    assert not loader.explain().compiled


def test_explain_follows_persistent_workers_that_are_not_told_of_a_change():
    data = rows(32, "self.transform(self.x[i])", transform=lambda row: row.__array__())
    options = {"multiprocessing_context": FORK, "persistent_workers": True, "track_changes": False}
    with untimed():
        list(loader := stoker.DataLoader(data, 8, num_workers=1, **options))
    data.transform = defined("def double(row): return row * 2")["double"]
    list(loader)
    assert not loader.explain().compiled


def test_new_workers_do_not_time_a_kept_strategy_again(timings, monkeypatch):
    timings(0.5)
    monkeypatch.setattr("stoker.pipeline._COLD_SECONDS", 0)
    loader = stoker.DataLoader(rows(80), 8, num_workers=1, multiprocessing_context=FORK)
    first = list(loader)
    monkeypatch.setattr(MapPipeline, "run", None)
    assert_same(list(loader), first)


def test_a_spawned_worker_is_sent_the_verdicts_and_nothing_of_this_process(timings):
    timings(0.5)
    list(loader := stoker.DataLoader(rows(80, "self.x[i] + random.random()"), 8))
    sent = pickle.loads(pickle.dumps(context_of(loader).profile.decision))
    assert (sent.verdicts, sent.trials) == ({"vectorised": KEPT}, {})


@pytest.mark.parametrize("size", [8, 160])
@pytest.mark.parametrize("seconds", [0.5, 2.0])
def test_explain_and_stats_report_what_runs(seconds, size, calls, timings):
    timings(seconds)
    loader = stoker.DataLoader(rows(size), 8)
    for _ in range(63 if size == 8 else 1):
        list(loader)
        explanation = loader.explain()
        assert loader.stats().compiled == explanation.summary
        if not explanation.compiled:
            break
    calls()
    list(loader)
    assert explanation.compiled == bool(calls()) == (seconds < 1)
    assert ("no quicker" in str(explanation)) == (seconds > 1)


def test_a_dataset_that_compiles_only_past_its_first_indices_is_reported_as_compiled(timings):
    timings(0.5)
    data = dataset_of("self.x[i]", x={i: i for i in range(2, 99)})
    loader = stoker.DataLoader(data, 8, sampler=range(2, 99))
    assert not loader.explain().compiled
    list(loader)
    assert loader.explain().compiled


@pytest.mark.parametrize(("seconds", "is_kept"), [(0.5, True), (2.0, False)])
def test_the_lazy_strategy_is_timed_by_samples(seconds, is_kept, timings, tmp_path, monkeypatch):
    timings(seconds)
    monkeypatch.setattr(LazyStrategy, "is_timed", True)  # even if the disk seems slow
    body = "np.array(Image.open(path).convert('RGB').resize((9, 9))), random.random()"
    data = reading(write_photos(tmp_path) * 4, body)
    assert_parity(lambda kind: kind(data, 5, shuffle=True))
    list(loader := stoker.DataLoader(data, 32))
    assert loader.explain().deferred == is_kept
    assert loader.stats().compiled == loader.explain().summary
    monkeypatch.setattr(MapPipeline if is_kept else LazyStrategy, "read", None)
    monkeypatch.setattr(Trial, "record", None)
    assert len(list(loader)) == 1


def test_a_new_transform_reopens_the_decision_at_once(calls):
    data = rows(32, "self.transform(self.x[i])", transform=lambda row: row.__array__())
    list(loader := stoker.DataLoader(data, 8))
    assert not loader.explain().compiled
    data.transform = defined("def double(row): return row * 2")["double"]
    assert loader.explain().compiled
    calls()
    list(loader)
    assert calls()["verifications"] == 1


def test_changes_between_epochs_are_seen_by_a_kept_strategy(timings):
    timings(0.5)
    body = "self.x[i] * self.scale + (self.rng.random() if self.rng else random.random())"
    runs = []
    for kind in stoker.DataLoader, torch.utils.data.DataLoader:
        loader = kind(data := rows(80, body, scale=1, rng=np.random.default_rng(0)), 8)
        old, seen = data.rng, list(loader)
        for name, value in ("scale", 2.5), ("rng", np.random.default_rng(1)), ("x", data.x > 9):
            setattr(data, name, value)
            seen += list(loader)
        runs.append([*seen, old.random(), data.rng.random()])
    assert_same(*runs)


def test_two_iterators_of_one_loader_do_not_share_their_draws():
    def interleaved(kind):
        loader = kind(copy.deepcopy(data), 8)
        return [*loader, *zip(loader, loader, strict=True), *loader]

    data = rows(32, "self.x[i] + self.rng.random()", rng=np.random.default_rng(0))
    assert_same(interleaved(stoker.DataLoader), interleaved(torch.utils.data.DataLoader))


def test_an_old_iterators_program_is_not_used_with_a_new_collate_function():
    with untimed():
        next(old := iter(loader := stoker.DataLoader(rows(), 8)))
        loader.collate_fn = len
        new = iter(loader)
        old.close()
        assert list(new) == [8] * 4


def test_the_kept_decision_does_not_keep_the_dataset_alive():
    loader = stoker.DataLoader(rows(32, "self.x[i] + random.random()"), 8)
    list(loader)
    decision, dataset = context_of(loader).profile.decision, weakref.ref(loader.dataset)
    del loader
    gc.collect()
    assert decision.trials and dataset() is None
