"""stats(): the verdict as pure logic, and the figures from real loaders."""

import dataclasses
import json
import threading
import time

import psutil
import pytest
import torch
from support import Calls, big
from torch.utils.data import DistributedSampler

import stoker
from stoker import metrics
from stoker.base import context_of
from stoker.engine.observations import observe
from stoker.metrics import Circumstances, Metrics, Totals
from stoker.stats.figures import Figures, figures_of
from stoker.stats.verdict import judge, notes_on

USUAL = Figures(
    epochs=4,
    batches=400,
    samples=400 * 32,
    workers=2,
    seconds=40.0,
    waiting_share=0.8,
    startup_seconds=0.01,
    first_batch_seconds=0.2,
    computing_seconds=0.006,
    collate_seconds=0.002,
    transport_seconds=0.0005,
    slowest=[(7, 0.009)],
)
IO = {"computing_seconds": 0.0001, "io_seconds": 0.006}
QUICK = {"computing_seconds": 1e-6, "collate_seconds": 1e-5, "seconds": 0.2}
FORKS = QUICK | {"workers": 6, "seconds": 3.0, "waiting_share": 0.99, "fork_seconds": 0.1}
FORKS |= {"startup_seconds": 0.1, "first_batch_seconds": 0.1, "transport_seconds": 0.003}
SHORT = {"workers": 0, "epochs": 100, "computing_seconds": 1e-4, "seconds": 2.6}
CASES = {
    "keeping up": ({"waiting_share": 0.02}, {}, "model", "training step"),
    "too few": ({}, {"cores": 8}, "cpu", "num_workers=8"),
    "cores taken": ({"workers": 0, "core_wait_seconds": 0.006}, {}, "cpu", "stoker doctor"),
    "short epochs": (SHORT, {}, "cpu", "stoker doctor"),
    "all cores busy": ({}, {}, "cpu", "stoker doctor"),
    "too many": ({"workers": 16, "core_wait_seconds": 0.04}, {"ranks": 4}, "cpu", "num_workers=2 "),
    "a library's threads": (
        {"workers": 0},
        {"cores_beside": 1.0},
        "cpu",
        'num_workers=2, schedule="dynamic"',
    ),
    "few reads": (IO, {}, "io", "num_workers=13"),
    "a stream": (IO, {"stream": True}, "io", "its own share"),
    "full disk": (IO, {"saturated": True}, "io", "stoker.cache"),
    "one queue": (IO | {"workers": 4}, {"fastest_sample": 0.0015}, "io", "stoker.cache"),
    "no workers": (QUICK | {"first_batch_seconds": 0.001}, {}, "transport", "num_workers=0"),
    "big heap": ({"first_batch_seconds": 6, "fork_seconds": 0.4}, {}, "startup", "forkserver"),
    "many forks": (FORKS, {}, "startup", "num_workers=0"),
    "crowded forks": (FORKS | {"core_wait_seconds": 1e-4}, {}, "startup", "num_workers=0"),
    "forks and work": (FORKS | {"computing_seconds": 3e-4}, {}, "startup", "forkserver"),
    "slow start": ({"first_batch_seconds": 6}, {}, "startup", "persistent_workers=True"),
    "slow copy": ({"workers": 0}, {"auto": True, "scan_seconds": 6}, "startup", "num_workers=0"),
    "slow comparison": ({}, {"scan_seconds": 6}, "startup", "track_changes"),
    "one slow sample": (
        {"workers": 8, "slowest": [(3, 0.06)]},
        {"cores": 8, "dynamic": True},
        "stragglers",
        "Pass in_order=False to the loader",
    ),
    "slow batch": ({"workers": 8, "slowest": [(3, 0.06)]}, {"cores": 8}, "stragglers", '"dynamic"'),
    "big batch": ({"transport_seconds": 0.3}, {}, "transport", "uint8"),
    "copies": (
        {},
        {"worker_growth": 300 << 20, "big_list": ("dataset.files", 200 << 20)},
        "memory",
        "dataset.files = stoker.share(dataset.files)",
    ),
    "few batches": ({"batches": 3}, {}, None, "Ask again"),
    "prefetcher": ({}, {"other_thread": True}, None, "training loop itself"),
}


@pytest.mark.parametrize("name", CASES)
def test_verdict(name):
    figures, around, cause, advice = CASES[name]
    verdict = judge(dataclasses.replace(USUAL, **figures), Circumstances(**{"cores": 2} | around))
    assert verdict.verdict == cause
    assert advice in verdict.advice


@pytest.mark.parametrize(
    ("name", "builder", "advice"),
    [
        ("too few", "transformers", "Pass dataloader_num_workers=8 to TrainingArguments."),
        ("too few", "ultralytics", "Pass workers=8 to train()."),
        ("too few", "torch", 'pass num_workers="auto" to stoker.patch()'),
        ("slow start", "timm", "Pass persistent_workers=True to create_loader()."),
        ("slow batch", "torch", 'Pass schedule="dynamic" to stoker.patch()'),
        ("big heap", "timm", "would help, but timm cannot set it"),
    ],
)
def test_advice_names_the_option_of_whatever_builds_the_loader(name, builder, advice):
    figures, around, *_ = CASES[name]
    circumstances = Circumstances(**{"cores": 2, "builder": builder} | around)
    verdict = judge(dataclasses.replace(USUAL, **figures), circumstances)
    assert advice in verdict.advice
    assert verdict.change or verdict.gain is None


def test_a_patched_loader_is_not_told_to_take_stokers_options():
    with stoker.patch():
        list(loader := torch.utils.data.DataLoader(range(8)))
    assert observe(context_of(loader))[1].builder == "torch"


@pytest.mark.parametrize("tracks", [False, True])
def test_only_a_comparison_that_is_made_is_timed(tracks):
    options = {"num_workers": 1, "persistent_workers": True, "track_changes": tracks}
    with stoker.DataLoader(range(8), **options) as loader:
        list(loader), list(loader)
        assert (observe(context_of(loader))[1].scan_seconds > 0) == tracks


def test_the_notes_say_what_is_measured():
    assert "host's waiting" in notes_on(Circumstances())[0]
    assert "another rank" in notes_on(Circumstances(world=2))[1]


def test_before_any_batch_there_is_no_verdict():
    stats = stoker.DataLoader(Calls(int)).stats()
    assert stats.verdict is None
    assert "Too little evidence" in str(stats)


@pytest.mark.parametrize("workers", [0, 2])
def test_sleeping_counts_as_io_and_the_slowest_index_is_found(workers):
    def read(index):
        time.sleep(0.5 if index == 33 else 0.005)
        until = time.thread_time() + 0.002
        while time.thread_time() < until:
            pass
        return big(index)

    dataset = Calls(read, 48)
    with stoker.DataLoader(
        dataset, 4, num_workers=workers, persistent_workers=workers > 0
    ) as loader:
        list(loader)
        stats = loader.stats()
    assert (stats.epochs, stats.batches, stats.samples, stats.workers) == (1, 12, 48, workers)
    assert stats.io_seconds > stats.computing_seconds > 0
    assert stats.slowest[0][0] == 33
    assert len(stats.worker_memory) == workers
    assert json.loads(json.dumps(stats.as_dict()))["slowest"][0]["index"] == 33


def test_a_worker_with_little_to_do_still_reports(monkeypatch):
    now = [1.0]
    monkeypatch.setattr(metrics, "clock", lambda: now[0])
    one, reported = metrics.Meter(float, whole_process=True), 0
    for _ in range(1000):
        one.resume()
        one.count(1e-6, 1)
        now[0] += 0.01
        if one.due:
            reported += one.report().samples
    assert 970 < reported <= 1000
    assert one.reports < 50


def test_a_collate_that_waited_for_a_core_takes_nothing_from_the_samples():
    times = {"read": 10.0, "collate": 3.0, "busy": 13.0, "cpu": 2.0, "queued": 4.0}
    figures = figures_of(Metrics(work=Totals(samples=1, batches=1, **times)), Circumstances())
    assert (figures.computing_seconds, figures.core_wait_seconds, figures.io_seconds) == (1, 2, 7)


@pytest.mark.skipif(not psutil.LINUX, reason="reads private memory from /proc")
def test_the_list_that_workers_copy_is_named():
    dataset = Calls(None, 600)
    dataset.files = [f"{i:0200}" for i in range(600_000)]
    dataset.function = lambda i: sum(map(len, dataset.files[i::600]))
    options = {"num_workers": 3, "persistent_workers": True, "multiprocessing_context": "fork"}
    with stoker.DataLoader(dataset, 1, **options) as loader:
        list(loader)
        assert "stoker.share(dataset.files)" in loader.stats().advice


@pytest.mark.parametrize("forgotten", [True, False])
def test_a_forgotten_set_epoch_is_noted(forgotten):
    loader = stoker.DataLoader(range(64), 4, sampler=DistributedSampler(range(64), 2, 0))
    for epoch in range(2):
        loader.sampler.set_epoch(0 if forgotten else epoch)
        list(loader)
    assert ("set_epoch" in str(loader.stats())) == forgotten


def test_a_prefetching_thread_gives_no_verdict():
    loader = stoker.DataLoader(range(64))
    thread = threading.Thread(target=list, args=(loader,))
    thread.start()
    thread.join()
    assert loader.stats().verdict is None


def test_cache_hits_are_counted():
    loader = stoker.DataLoader(torch.utils.data.Subset(stoker.cache(Calls(big), "9MB"), range(8)))
    list(loader), list(loader)
    assert (loader.stats().cache_hits, loader.stats().cache_misses) == (8, 8)


@pytest.mark.filterwarnings("ignore:Skipped")
def test_the_users_text_stays_text():
    def read(index):
        if index == 1:
            raise ValueError("<script>\x1b[2J")

    loader = stoker.DataLoader(Calls(read), 4, collate_fn=len, on_error="skip")
    list(loader)
    assert "&lt;script&gt;" in loader.stats()._repr_html_()
    assert "<script>\\x1b[2J" in str(loader.stats())


def test_the_samples_of_many_short_epochs_are_all_counted():
    loader = stoker.DataLoader(list(range(6)), 3, compile=False)
    for _ in range(30):
        list(loader)
    assert observe(context_of(loader))[0].work.samples == 180
