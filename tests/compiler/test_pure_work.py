"""The cache of pure work: equal results, whatever changes, and only useful records."""

import copy
import gc
import os
import random
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from compiling import dataset_of, defined, described
from deferring import lazy_runs, outcomes, reading
from support import FORK

import stoker
from stoker.base import context_of
from stoker.compiler.graph import sources
from stoker.compiler.memo import cuts, execution, records
from stoker.compiler.strategies import lazy

pytestmark = pytest.mark.usefixtures("keeps_all")
COUNT = 6
LOAD = "x = np.loadtxt(path)\n"


@pytest.fixture
def paths(tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "SETTLED_NS", 1)
    for at in range(COUNT):
        np.savetxt(tmp_path / f"{at}.txt", np.random.default_rng(at).normal(size=(12, 12)))
    return sorted(map(str, tmp_path.glob("*.txt")))


def compare(dataset, epochs=4, between=lambda *_: None, collate_fn=list, **options):
    """Assert that a cached loader gives what torch's does, and return that loader."""
    ours, theirs = copy.deepcopy(dataset), copy.deepcopy(dataset)
    common = {"batch_size": 2, "shuffle": True, "collate_fn": collate_fn}
    common |= {
        x: options.pop(x) for x in ("num_workers", "multiprocessing_context") if x in options
    }
    cached = stoker.DataLoader(ours, **common, **{"cache_bytes": "20MB"} | options)
    eager = torch.utils.data.DataLoader(theirs, **common)
    for epoch in range(epochs):
        between(epoch, ours, theirs)
        got, expected = outcomes(cached, seed=epoch), outcomes(eager, seed=epoch)
        for left, right in zip(got, expected, strict=True):
            if left != right:  # pytest would take minutes over the difference
                raise AssertionError(f"epoch {epoch}:\n{str(left)[:400]}\n{str(right)[:400]}")
        assert getattr(ours, "log", None) == getattr(theirs, "log", None)
    return cached


def hits_in_an_epoch(loader):
    before = loader.stats().cache_hits
    list(loader)
    return loader.stats().cache_hits - before


@pytest.mark.parametrize(
    "body",
    [
        "return (x - x.mean(0)) / x.std()",
        "y = x.T[::-1]\ny[0] = 5\nx *= 2\nreturn x, y, np.shares_memory(x, y)",
        "y = x[2:]\nself.edit(x)\nreturn y, y.base is x",
        "y = x + 1\nself.edit(x)\nreturn y",
        "t = torch.from_numpy(x)\nt.mul_(3)\nx[x > 1] = 0\nreturn t.float().T",
        "t = torch.tensor(x)\nu = t.double()\nreturn t is u, u.numpy().T",
        "x[1:] += x[:-1]\nx[x < 0] *= -1\nreturn x @ x.T",
        "return x if x.max() > 2.5 else -x, len(x), x.shape, x.dtype.str, type(x)",
        "a, b = np.nonzero(x > 0)\nself.edit(a)\nreturn a, b",
        "x = x * 2\nx.resize((4, 40))\nreturn x",
        "parts = {k: np.sort(x, k) for k in (0, 1)}\nreturn np.stack([parts[k] for k in parts])",
        "y = np.zeros(x.shape, 'i4')\nfor k in range(3):\n  y[x > k] = k\nreturn y",
        "y = np.sqrt(np.abs(x))\nself.log.append(i)\nreturn y * random.random()",
        "np.sqrt(np.abs(x), out=x)\nreturn x",
        "y = x - self.mean\nself.mean += 0\nreturn y, self.mean",
        "sample = {'index': i}\nsample['x'] = x * 2\nreturn sample",
        "pair = [None] * 2\npair[0] = x\nself.mean[:] = x[i]\nreturn pair, self.mean.copy()",
        "rows = x.tolist()\nfirst = rows[:2]\nfirst[0][0] = 7\nreturn rows",
        "t = torch.from_numpy(x * 2)\nreturn torch.from_numpy(x).to_sparse() @ t",
        "return np.where(x > 0, 'a', '')[0, i], x",
        "[x, self.log][1:][0].append(i)\nreturn x",
        "inner = [self.log]\n(x.tolist() + inner)[-1].append(i)\nreturn x",
        "np.array([{'log': self.log}])[0]['log'].append(i)\nreturn x",
        "y = np.tile(x, (16, 16))\nreturn (y.T * 2 + y).strides, (y + y.T * 2).sum(0), x",
        "return '%s' % x[0, :2], f'{x.sum():.3f}'",
    ],
)
@pytest.mark.parametrize("loses_values", [False, True])
def test_code_cannot_tell_a_hit_or_a_replay(paths, monkeypatch, body, loses_values):
    if loses_values:
        monkeypatch.setattr(records, "load", lambda *_: records.MISSING)
    dataset = reading(paths, LOAD + body, edit=lambda x: x.fill(7), log=[], mean=np.ones(12))
    loader = compare(dataset, 3)
    assert loses_values or "out=" in body or hits_in_an_epoch(loader) == COUNT


STEPS = [
    "{a} = {b} * self.scale",
    "{a} = {b} + {c}",
    "{a} = {b}.T",
    "{a} = {b}[::-1]",
    "{a} = {b}.copy()",
    "{a} = np.asarray({b})",
    "{a} = np.sort({b}, 0) - self.mean",
    "{a} = {b} - {c}.mean(0)",
    "{a} = torch.tanh(torch.from_numpy({b}.copy())).numpy()",
    "{a} = {b} * random.choice([1, 2])",
    "{a} = np.loadtxt(self.paths[i - 1])",
    "{a} = np.log({b})",
    "{a} += {b}",
    "{a}[2:5] = {b}[:3]",
    "{a}[{b} > 0] = self.scale",
    "{a}[0, 0] += 1",
    "if random.random() < 0.5: {a} = {b}[:, ::-1]",
    "if {b}.max() > 3: {a} = {b} / 2",
    "if random.random() < 0.3: self.edit({a})",
    "if random.random() < 0.1: self.scale += 1",
    "if random.random() < 0.1: self.mean[0] += 1",
    "with np.errstate(all='ignore'): {a} = {b} / ({c} > 0)",
    "self.log.append(float({a}[1, 1] > 0))",
]


@pytest.mark.parametrize("seed", range(40))
def test_random_programs_with_changes_between_and_within_epochs(paths, monkeypatch, seed):
    rng = random.Random(seed)
    lines = [x.format(**{k: rng.choice("xyz") for k in "abc"}) for x in rng.choices(STEPS, k=7)]
    body = "\n".join(
        [LOAD + "y = x * 2\nz = y[::-1]", *lines, "return " + rng.choice(["x, y, z", "z"])]
    )
    load = records.load
    monkeypatch.setattr(
        records, "load", lambda *x: load(*x) if rng.random() < 0.7 else records.MISSING
    )

    def change(_epoch, *datasets):
        if (kind := rng.randrange(6)) == 0:
            np.savetxt(rng.choice(paths), np.full((12, 12), rng.random()))
        for dataset in datasets:
            dataset.scale += kind == 1
            dataset.mean[3] += kind == 2

    attributes = {"edit": lambda x: x.fill(7), "log": [], "mean": np.ones(12), "scale": 2}
    compare(reading(paths, body, **attributes), 4, change)


@pytest.mark.parametrize(
    "setting",
    [
        lambda: np.errstate(all="raise"),
        lambda: torch.autocast("cpu"),
        lambda: torch.inference_mode(),
        lambda: torch.device("cpu"),
    ],
)
def test_a_changed_setting_is_seen(paths, setting):
    body = "t = torch.tensor(x).float()\nt = t @ t\nreturn x * 1e-320, t.float(), t.is_inference()"
    dataset = reading(paths, LOAD + body)
    loader = compare(dataset, 2)
    with setting():
        assert outcomes(loader) == outcomes(
            torch.utils.data.DataLoader(dataset, 2, True, collate_fn=list)
        )


def test_a_deferred_call_runs_under_the_settings_of_its_line(paths, monkeypatch):
    monkeypatch.setattr(records, "load", lambda *_: records.MISSING)
    body = "t = torch.tensor(x).long() / 3\ntorch.set_default_dtype(torch.float64)\n"
    body += "with torch.inference_mode():\n  self.edit(t)\n"
    body += "torch.set_default_dtype(torch.float32)\nreturn t, t.is_inference()"
    compare(reading(paths, LOAD + body, edit=lambda t: t.sum()), 2)


@pytest.mark.parametrize("change", ["os.unlink(link)", "os.replace(other, link)"])
def test_a_file_may_go_before_its_deferred_read(paths, tmp_path, monkeypatch, change):
    monkeypatch.setattr(records, "load", lambda *_: records.MISSING)
    body = "link, other = path + '.now', path + '.new'\nself.link(path, link, other)\n"
    body += f"x = np.loadtxt(link) * 2\n{change}\nreturn x"

    def link(path, name, other):
        for source, target in (path, name), (paths[0], other):
            if os.path.lexists(target):
                os.unlink(target)
            os.symlink(source, target)

    dataset = reading(paths, body, link=link)
    type(dataset).__getitem__.__globals__["os"] = os
    compare(dataset, 3)


def test_a_warning_comes_in_every_epoch_from_its_line(paths):
    dataset = reading(paths, LOAD + "return np.log(x)")
    loader = compare(dataset)
    for run in lambda: list(loader), lambda: dataset[0]:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            run()
        assert {x.lineno for x in caught} == {6}


def test_a_warning_that_python_left_out_as_a_repeat_is_not_lost(paths):
    dataset = reading(paths, LOAD + "return np.log(x) if i % 2 else np.log(x - 1)")
    loader = stoker.DataLoader(dataset, collate_fn=list, cache_bytes="1MB")
    with warnings.catch_warnings(record=True):
        warnings.simplefilter("default")
        list(loader)
    assert [len(caught) for _, caught, _ in outcomes(loader)] == [1] * COUNT


@pytest.mark.parametrize("workers", [0, 2])
def test_big_tensors_go_from_their_records_into_the_batch(paths, workers):
    body = (
        "y = np.tile(x, (20, 10))\nt = torch.from_numpy(y)\nreturn {'a': t[40:], 'b': t.float().T}"
    )
    options = {"num_workers": workers, "multiprocessing_context": FORK if workers else None}
    loader = compare(reading(paths, LOAD + body), collate_fn=None, **options)
    assert hits_in_an_epoch(loader) == COUNT


def record_sizes(loader):
    cache = context_of(loader).caching._cache
    sizes = [len(cache.get(key)) for key in cache.home.store.keys()]  # noqa: SIM118
    return [x // 100 * 100 for x in sizes if x > 1150]


@pytest.mark.parametrize(
    "body",
    [
        "return np.tile(x * random.random(), 9)",
        "k = random.randrange(3)\nreturn np.tile(np.roll(x, k), 9)",
        "if random.random() < 0.5:\n  x = np.flip(x).copy()\nreturn np.tile(x, 9)",
    ],
)
def test_only_the_value_before_a_draw_is_kept(paths, body):
    loader = compare(reading(paths * 4, LOAD + body), 5)
    assert record_sizes(loader).count(1200) >= COUNT
    assert len(record_sizes(loader)) < 2 * COUNT  # some are stored before a branch varies
    assert "depends on a random draw" in loader.explain().cache


@pytest.mark.parametrize("helper", ["x[:9] / 2", "x if x.ndim == 2 else x[None]"])
def test_a_helper_without_a_call_is_followed_for_a_whole_epoch(paths, helper):
    body = f"def helper(x): return {helper}\n{LOAD}return np.tile(helper(x + i), 9)"
    sizes = record_sizes(compare(reading(paths * 6, body), 2))
    assert (len(sizes), len(set(sizes))) == (6 * COUNT, 1)


def test_a_step_that_changes_each_epoch_stops_being_kept(paths):
    dataset = reading(paths * 4, LOAD + "return np.tile(x * (self.epoch + i / 99), 9)")
    loader = compare(dataset, 6, lambda epoch, *both: [vars(x).update(epoch=epoch) for x in both])
    assert record_sizes(loader) == [1200] * COUNT


def test_a_small_budget_keeps_the_earlier_and_smaller_value(tmp_path, monkeypatch):
    for at in range(40):
        np.savetxt(tmp_path / f"{at}.txt", np.full((12, 12), at))
    dataset = reading(sorted(tmp_path.iterdir()), LOAD + "return np.tile(x, 30)")
    loader = compare(dataset, 3, cache_bytes="400kB")
    assert hits_in_an_epoch(loader) == 40
    assert "saves too little time" in loader.explain().cache


@pytest.mark.parametrize(
    "body",
    [
        "for k in range(9):\n  x = x + k\nreturn x",
        "return [x[k][0] - x[k][1] for k in range(9)]",
        "y = np.loadtxt(path, usecols=0)\nfor k in range(9):\n  x[k] -= y.max()\nreturn x",
    ],
)
def test_steps_that_are_quicker_to_run_than_to_skip_come_after_the_record(paths, monkeypatch, body):
    now, load = [0.0], execution.Attempt.run

    def run(attempt):
        now[0] += attempt._op.reads_file
        return load(attempt)

    monkeypatch.setattr(execution, "cpu_clock", lambda: now[0])
    monkeypatch.setattr(execution.Attempt, "run", run)
    loader = compare(reading(paths, LOAD + body))
    assert hits_in_an_epoch(loader) == COUNT * (LOAD + body).count("loadtxt")
    assert "saves too little time" in loader.explain().cache


def test_an_array_that_another_thread_edits_during_a_call_leaves_no_record(paths, monkeypatch):
    dataset = reading(paths, LOAD + "return x - self.mean", mean=np.ones(12))
    expected, run = [dataset[i] for i in range(COUNT)], execution.Attempt.run

    def run_during_an_edit(attempt):
        if attempt._call.site.runs == COUNT and attempt._inputs.copied:
            dataset.mean[:] = 5
        return run(attempt)

    loader = stoker.DataLoader(dataset, COUNT, collate_fn=list, cache_bytes="20MB")
    with monkeypatch.context() as patch:
        patch.setattr(execution.Attempt, "run", run_during_an_edit)
        list(loader)
    assert dataset.mean[0] == 5
    dataset.mean[:] = 1
    np.testing.assert_array_equal(*loader, expected)


def test_a_value_that_is_quicker_to_compute_is_not_kept(paths, monkeypatch):
    monkeypatch.setattr(cuts, "FETCH_SECONDS", 100)
    loader = compare(reading(paths, LOAD + "return x * 2"))
    assert (loader.stats().cache_hits, record_sizes(loader)) == (0, [])


@pytest.mark.parametrize(("eager_seconds", "hits"), [(5, 0), (50, 30 * COUNT)])
def test_a_cache_whose_hits_save_little_is_timed(paths, monkeypatch, eager_seconds, hits):
    now, defer = [0.0], lazy.LazyStrategy._defer

    def slowly(*arguments, **keywords):
        now[0] += 10 - eager_seconds
        return defer(*arguments, **keywords)

    monkeypatch.setattr(lazy, "cpu_clock", lambda: now[0])
    monkeypatch.setattr(lazy.LazyStrategy, "_defer", slowly)
    dataset = reading(paths * 30, "self.work()\n" + LOAD + "return x")
    dataset.work = lambda: now.append(now.pop() + eager_seconds)
    assert hits_in_an_epoch(compare(dataset, 2)) == hits


@pytest.mark.parametrize(("miss_seconds", "hits"), [(2, 30 * COUNT), (20, 0)])
def test_a_cache_whose_misses_cost_far_more_than_hits_will_save_is_timed_while_it_fills(
    tmp_path, monkeypatch, miss_seconds, hits
):
    now, defer = [0.0], lazy.LazyStrategy._defer

    def slowly(strategy, *arguments, **keywords):
        before = strategy._work()
        sample = defer(strategy, *arguments, **keywords)
        now[0] += miss_seconds * (strategy._work().since(before).stored_seconds > 0)
        return sample

    for at in range(30 * COUNT):
        np.savetxt(tmp_path / f"{at}.txt", np.full((6, 6), at))
    monkeypatch.setattr(lazy, "cpu_clock", lambda: now[0])
    monkeypatch.setattr(lazy.LazyStrategy, "_defer", slowly)
    loader = compare(reading(sorted(tmp_path.iterdir()), LOAD + "return x"), 1)
    assert hits_in_an_epoch(loader) == hits
    assert loader.explain().cache.endswith("no quicker than eager loading.") == (not hits)


def test_work_on_arrays_from_an_unknown_source_is_found_by_their_contents():
    rows = np.random.default_rng(0).normal(size=(COUNT, 200))
    dataset = dataset_of("return np.sort(self.read(self.rows, i))", COUNT, rows=rows)
    dataset.read = lambda rows, i: np.array(memoryview(rows[i]))
    loader = compare(dataset, 3, lambda _, *both: [x.rows[0].__iadd__(1) for x in both])
    assert hits_in_an_epoch(loader) == COUNT


def test_a_later_run_hits_and_a_damaged_record_costs_a_miss(paths, tmp_path):
    dataset, folder = reading(paths, LOAD + "return np.sort(x) * 2"), tmp_path / "cache"
    compare(dataset, 1, cache_dir=folder).close()
    assert compare(dataset, 1, cache_dir=folder).stats().cache_hits == COUNT
    for record in list(folder.glob("*/??/*"))[::2]:
        record.write_bytes(record.read_bytes()[:-3] + b"bad")
    compare(dataset, 2, cache_dir=folder)


def test_explain_names_the_line_the_reason_and_the_size(paths):
    loader = compare(reading(paths, LOAD + "x = np.sort(x)\nreturn self.edit(x)", edit=np.sinc))
    text = loader.explain().cache
    assert "x = np.sort(x)\n  That is 1.2 kB a sample, or 6.9 kB in all. A hit saves" in text
    assert text.endswith("return self.edit(x)")


def test_cache_bytes_auto_keeps_torchs_draws(paths):
    dataset = reading(paths, LOAD + "return x * random.random()")
    loader = compare(dataset, cache_bytes="auto", num_workers=2, multiprocessing_context=FORK)
    assert hits_in_an_epoch(loader) == COUNT


def test_a_generator_on_another_thread_does_not_share_the_operands(paths):
    def running_code():
        return sys._getframe(1).f_code

    work = defined("def work(k):\n return running_code()", running_code=running_code)["work"]
    body = "codes = self.elsewhere(self.work(k) for k in (1, 2))\n"
    body += "return x, [code is self.work.__code__ for code in codes]"

    def elsewhere(items):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(list, items).result()

    compare(reading(paths, LOAD + body, work=work, elsewhere=elsewhere), 1)


def test_no_file_stays_open_without_the_garbage_collector(paths):
    loader = compare(reading(paths, LOAD + "x += 1\nreturn x.T[1:]"), 2)
    gc.disable()
    try:
        before = len(os.listdir("/dev/fd"))
        list(loader)
        assert len(os.listdir("/dev/fd")) == before
    finally:
        gc.enable()


GRID = np.arange(24.0).reshape(4, 6)


@pytest.mark.parametrize(
    "value",
    [
        [
            GRID.copy(),
            GRID.T.copy("K"),
            GRID.copy()[::-1, 1::2],
            np.broadcast_to(np.ones(3), (2, 3)),
        ],
        [np.array(3), np.empty((0, 2)), np.array(["ab", "c"]), GRID.astype(">i2"), np.float16(2)],
        [torch.ones(2, 3).T, torch.arange(9)[2:5], torch.ones(2).bfloat16(), torch.empty(0)],
        {1: (None, True, -0.0, float("inf"), b"\n"), (2, 3): "\ud83d\ude00", "": torch.Size([1])},
    ],
)
def test_a_record_gives_back_types_strides_and_flags(value):
    assert described(records.decode(b"".join(records.encode(value)))) == described(value)


@pytest.mark.parametrize(
    "value", [[GRID, GRID[1:]], [[]] * 2, np.array([{}]), np.ones(1, np.longlong), print]
)
def test_a_value_that_would_come_back_otherwise_has_no_record(value):
    with pytest.raises(ValueError, match=r"parts|unusual|cannot be stored"):
        records.encode(value)


def test_a_small_result_that_differs_among_files_is_not_taken_for_a_draw(paths):
    body = "x = torch.from_numpy(x)\nreturn np.sort((x - x.mean()).numpy() / x.numpy().max())"
    with lazy_runs() as runs:
        compare(reading(paths, f"random.random()\n{LOAD}{body}"), 6)
    sites = next(x.tracer for x in runs if x.tracer).sites.values()
    assert [x.name for x in sites if x.closed_because or not x.uses] == []
    assert any(x.name.startswith("numpy.sort") for x in sites)
