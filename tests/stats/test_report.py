import gc
import inspect
import json
import weakref

import pytest
import torch
from support import Calls

import stoker
from stoker import registry
from stoker.metrics import Circumstances
from stoker.sizes import format_seconds
from stoker.stats.figures import Figures
from stoker.stats.verdict import judge


@pytest.fixture(autouse=True)
def no_earlier_loaders():
    gc.collect()
    registry._registry.disown()


def test_it_covers_patched_loaders_and_those_that_have_gone():
    assert "no loader" in repr(stoker.report())
    kept, dataset = stoker.DataLoader(Calls(int), 2, shuffle=True), Calls(int, 20)
    line, gone = inspect.currentframe().f_lineno + 1, weakref.ref(dataset)
    list(kept)
    with stoker.patch():
        for _ in range(2):
            list(torch.utils.data.DataLoader(dataset, 2, num_workers=1))
    del dataset
    gc.collect()
    report = stoker.report()
    assert gone() is None
    assert [(x.batches, x.workers) for x in report.values()] == [(4, 0), (10, 1), (10, 1)]
    first, second, third = report
    assert first == f"DataLoader over Calls, first read at test_report.py:{line}, shuffled"
    assert second.endswith("in order") and third == f"{second} (loader 3)"
    assert repr(report).count("verdict") == report._repr_html_().count("<h4>") == 3
    assert json.loads(json.dumps(report.as_dict()))[first]["batches"] == 4


@pytest.mark.parametrize(
    ("seconds", "text"),
    [(1.26e-18, "0 ms"), (-1e-12, "0 ms"), (2.5e-7, "250 ns"), (9.999e-7, "1 µs"), (0.02, "20 ms")],
)
def test_times_have_sensible_units(seconds, text):
    assert format_seconds(seconds) == text


@pytest.mark.parametrize(
    ("warning", "around", "advised"),
    [
        ("same stream", {"stream": True}, "num_workers"),
        ("memory", {}, "num_workers"),
        ("copied generator", {}, "num_workers"),
        ("changing", {"auto": True}, "threads"),
    ],
)
def test_advice_never_goes_against_a_warning(warning, around, advised):
    times = {"seconds": 10.0, "waiting_share": 0.9, "io_seconds": 0.02, "computing_seconds": 1e-4}
    figures = Figures(epochs=1, batches=100, samples=1000, workers=2, **times)
    assert advised in judge(figures, Circumstances(cores=4, **around)).change
    verdict = judge(figures, Circumstances(cores=4, warnings=frozenset([warning]), **around))
    assert (verdict.change, verdict.gain) == ({}, None) and "warning" in verdict.advice
