"""`stoker doctor` on an unchanged script: its step, its files, the estimate and the edit."""

import difflib
import itertools
import linecache
import random
import sys
import tempfile
import textwrap
import weakref

import pytest
import torch
from support import PATIENCE, script_environment

from stoker.doctor import cli, estimate, examine, loops, measuring
from stoker.doctor.check import fields_of
from stoker.doctor.edits import LoaderCall, edit_for
from stoker.doctor.estimate import AUTO, CACHE, SWAP, TORCH, LoaderResults, StepCost
from stoker.doctor.loops import TimedLoop
from stoker.doctor.measuring import EpochCost, Measurement
from stoker.doctor.script import examine_script
from stoker.doctor.sections import sections
from stoker.doctor.training import ScriptDoctor
from stoker.metrics import CacheUse

TRAIN = """
    import atexit, os, sys, numpy, torch
    from torch.utils.data import DataLoader

    class Slow:
        def __len__(self): return 32
        def __getitem__(self, i):
            rows = numpy.loadtxt("rows.txt", dtype="float32")
            return torch.from_numpy(rows.mean(0)) * torch.rand(3)

    assert sys.argv[1:] == ["--budget", "mine"]
    log, weight = open("log.txt", "w", buffering=1), torch.ones(3, requires_grad=True)
    atexit.register(os.system, "echo ended > ended.txt")
    train = DataLoader(Slow(), 4, shuffle=True)
    check = DataLoader(range(8), 4)
    next(iter(check))
    for step, batch in enumerate(train):
        (batch @ weight).sum().backward()
        torch.save(weight, "last.pt"), torch.save(weight, f"step{step}.pt")
        print(step, file=log)
    os.system("echo trained > trained.txt")
"""


@pytest.fixture(autouse=True)
def work(tmp_path, monkeypatch):
    """The script's folder. What the doctor sets aside goes beside it."""
    (folder := tmp_path / "work").mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    for name, value in script_environment().items():
        monkeypatch.setenv(name, value)
    return folder


def contents(folder):
    paths = folder.rglob("*")
    return {str(x.relative_to(folder)): x.read_bytes() if x.is_file() else None for x in paths}


def test_a_module_is_measured_and_loses_nothing(work, monkeypatch, capsys):
    (work / "train.py").write_text(textwrap.dedent(TRAIN))
    (work / "rows.txt").write_text("0.25 0.5 0.75\n" * 30_000)
    (work / "log.txt").write_text("a week of training")
    (work / "last.pt").write_text("its result")
    before = contents(work)
    words = "stoker doctor --budget 6 -m train --budget mine"
    monkeypatch.setattr(sys, "argv", words.split())
    cli.main()
    said = capsys.readouterr().out
    assert contents(work) == before
    assert said.index("over Slow, made at train.py:14") < said.index("over range")
    assert all(x in said for x in ("torch, 0 workers", "swapped import", "equal", "It takes"))
    assert '+train = stoker.DataLoader(Slow(), 4, shuffle=True, cache_bytes="auto")' in said


@pytest.mark.parametrize(
    ("source", "text"), [("print(1)", "made no torch DataLoader"), ("1 / 0", "exit code 1")]
)
def test_a_script_with_nothing_to_measure(source, text, tmp_path):
    report = examine_script([sys.executable, "-c", source], PATIENCE, None)
    assert text in str(sections(report))
    assert [path.name for path in tmp_path.iterdir()] == ["work"]


@pytest.mark.parametrize(
    "change",
    [
        "open('a', 'w').write('new')",
        "open('a', 'a').write('new')",
        "open('link', 'r+').write('new')",
        "os.truncate('a', 0)",
        "os.remove('a'), os.remove('link')",
        "shutil.rmtree('d'), os.makedirs('d/e'), open('d/b', 'w').write('new')",
        "open('t', 'w').write('new'), os.replace('t', 'a'), open('a', 'a').write('more')",
        "os.replace('a', 'd/b'), open('d/b', 'a').write('more'), open('a', 'w').write('new')",
        "os.rename('d', 'old'), os.mkdir('d'), open('old/b', 'w').write('new')",
        "os.mkdir('new'), shutil.move('a', 'new'), os.remove('new/a')",
        "shutil.copy('d/b', 'a')",
    ],
)
def test_changes_to_files_are_undone(work, change):
    (work / "d").mkdir()
    for name in "a", "d/b":
        (work / name).write_text(f"old {name}")
    (work / "link").symlink_to("a")
    before = contents(work)
    report = examine_script([sys.executable, "-c", f"import os, shutil; {change}"], PATIENCE, None)
    assert contents(work) == before
    assert "made no torch DataLoader" in str(report) and "put back" in str(report)


def test_a_download_stays(work):
    source = "import os; os.mkdir('d'); open('d/part', 'w').write('x'); os.rename('d/part', 'd/x')"
    examine_script([sys.executable, "-c", source], PATIENCE, None)
    assert contents(work) == {"d": None, "d/x": b"x"}


def test_torchrun_goes_inside_the_doctor(monkeypatch, capsys):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "1")
    monkeypatch.setattr(sys, "argv", ["stoker", "doctor", "-m", "train"])
    with pytest.raises(SystemExit, match="2"):
        cli.main()
    assert "stoker doctor -m torch.distributed.run" in capsys.readouterr().err


class LoopStopped(Exception):
    pass


def stop(_loop):
    raise LoopStopped


@pytest.mark.parametrize("batches", [2, 5, 100])
def test_a_loop_that_trains_never_gets_its_last_batch(batches):
    loader, seen = torch.utils.data.DataLoader(range(batches)), []
    loop = TimedLoop(loader, iter(loader), PATIENCE, stop)
    with pytest.raises(LoopStopped):
        for batch in loop:
            seen.append(batch.item())
            loop.on_backward()
    assert seen == list(range(min(batches - 1, 31)))
    assert loop.step is not None


def test_a_loop_that_does_not_train_gets_every_batch():
    loader = torch.utils.data.DataLoader(range(50))
    assert len(list(TimedLoop(loader, iter(loader), PATIENCE, stop))) == 50


def test_a_batch_may_refer_to_itself_weakly():
    batch = torch.nn.Identity()
    batch.parent, batch.x = weakref.ref(batch), torch.ones(2)
    assert "digest" in fields_of(batch)["batch.x"]


def measured(first, later=None, cache=None):
    """Return a measurement of 10 batches of 10 samples, read by workers."""
    costs = (EpochCost(0.0, each, 0.0, each) for each in (first, later or first))
    return Measurement(*costs, 10, False, {}, 0, cache, {}, {}, 2)


def results(step, room=10**9, **equal):
    cache = CacheUse(100, 100, 1000, room, 0, 0, False)
    found = {TORCH: measured(0.4), SWAP: measured(0.2), CACHE: measured(0.22, 0.05, cache)}
    found[AUTO] = measured(0.02)
    return [LoaderResults(step, 2, 10, 1001, 10_010, TORCH, found, {AUTO: False} | equal)]


@pytest.mark.parametrize(
    ("loaders", "setting", "gain"),
    [
        (results(StepCost()), CACHE, 6.0),
        (results(StepCost(0.2)), SWAP, 2.0),
        (results(StepCost(0.2, 0.3)), CACHE, 1.9),  # the workers take cores from the step
        (results(StepCost(), room=10_010), SWAP, 2.0),  # a tenth of the samples fit
        (results(StepCost(), cache=False), SWAP, 2.0),
        (results(StepCost(0.5)), None, 1.0),
    ],
)
def test_the_smallest_edit_that_pays_is_chosen(loaders, setting, gain):
    assert estimate.choose(loaders, keeps_batches=True) == setting
    assert estimate.gain(loaders, setting or SWAP, 10) == pytest.approx(gain, abs=0.15)


def test_a_setting_with_fewer_workers_is_not_charged_the_memory_of_more():
    (loader,) = results(StepCost())
    found = loader.measured
    found[SWAP] = found[SWAP]._replace(memory=1100, workers=10)
    found[AUTO] = found[CACHE]._replace(memory=0, workers=2)
    assert loader.memory(AUTO) == 300


def test_a_second_loader_of_unknown_length_promises_nothing():
    (training,), (stream,) = results(StepCost(0.5)), results(StepCost())
    assert estimate.choose([training, stream], keeps_batches=True) is not None
    stream.length = None
    assert estimate.choose([training, stream], keeps_batches=True) is None


def test_auto_is_offered_apart_if_its_draws_differ():
    assert estimate.choose(results(StepCost()), keeps_batches=False) == AUTO


@pytest.mark.parametrize(
    ("source", "last_line"),
    [
        ("f('é', data.DataLoader(x))", "f('é', stoker.DataLoader(x, num_workers=\"auto\"))"),
        ("DataLoader(x,\n  num_workers=args.j,\n)", 'num_workers="auto",'),
        ("DataLoader(x, 1, 0, None, None, 4)", 'stoker.DataLoader(x, 1, 0, None, None, "auto")'),
        ("DataLoader(x, **options)", 'stoker.patch(num_workers="auto")'),
        ("DataLoader(x), DataLoader(y)", 'stoker.patch(num_workers="auto")'),
        ("DataLoader((x if y else z))", 'stoker.patch(num_workers="auto")'),
        ("DataLoader(x, (4))", 'stoker.patch(num_workers="auto")'),
        ("Renamed(x)", 'stoker.patch(num_workers="auto")'),
    ],
)
def test_the_edit_is_exact_or_else_a_patch(work, source, last_line):
    (path := work / "train.py").write_text(source, encoding="utf-8")
    linecache.checkcache()
    options = {"num_workers": "auto"}
    edit = edit_for([(LoaderCall(str(path), 1), options)], options)
    assert [line[1:].strip() for line in edit if line.startswith("+")][-1] == last_line


@pytest.mark.parametrize(
    ("head", "body"),
    [
        ('"""Doc."""\nfrom __future__ import annotations\nfrom a import (\n    b,\n)\n', ""),
        ("", "@cached\ndef make():\n    from torch.utils.data import DataLoader\n"),
    ],
)
def test_the_edit_is_a_diff_that_places_its_import(work, head, body):
    calls = "if x:\n    a = {0}DataLoader(x)\n    b = {0}DataLoader(y)\nimport late\n"
    calls = textwrap.indent(calls, "    " * bool(body))
    old, new = head + body + calls.format(""), f"{head}import stoker\n{body}"
    (path := work / "train.py").write_text(old)
    linecache.checkcache()
    first = (head + body).count("\n") + 2
    edit = edit_for([(LoaderCall(str(path), line), {}) for line in (first + 1, first)], {})
    lines = old.splitlines(), (new + calls.format("stoker.")).splitlines()
    assert edit == [*difflib.unified_diff(*lines, "train.py", "train.py", n=1, lineterm="")]


def test_every_pass_of_an_epoch_counts():
    (training,), (validation,) = results(StepCost(0.5)), results(StepCost())
    once = estimate.run_seconds([training, validation], CACHE, 2)
    validation.passes = 3
    extra = estimate.run_seconds([training, validation], CACHE, 2) - once
    assert extra == pytest.approx(4 * validation.epochs(CACHE)[1])


def test_validation_in_mid_epoch_is_counted_in_its_own_mode(tmp_path):
    orders = {"folder": tmp_path, "budget": PATIENCE, "step": None}
    doctor = ScriptDoctor(orders)
    doctor.stop = stop
    training, looked_at, validation = (torch.utils.data.DataLoader(range(n)) for n in (20, 3, 4))
    for loader in training, looked_at, validation:
        doctor.on_made(loader)
    loop = doctor.on_iter(training, training.__iter__)
    for _ in range(5):
        next(loop)
        doctor.on_backward()
        next(doctor.on_iter(looked_at, looked_at.__iter__))
    with torch.inference_mode(), pytest.raises(LoopStopped):
        list(doctor.on_iter(validation, validation.__iter__))
    uses = {len(x.loader): (x.passes, x.is_inference) for x in doctor._patients(loop)}
    assert uses == {20: (1, False), 3: (1, False), 4: (4, True)}


def test_no_loader_is_left_out_or_tried_in_the_mode_of_another(monkeypatch):
    tried = []

    def trial(run, *_):
        loader, setting = run.args[:2]
        tried.append((len(loader), setting.engine, torch.is_inference_mode_enabled()))
        return measured(0.4 if setting.engine == "torch" else 0.1)

    monkeypatch.setattr(examine, "in_subprocess", trial)
    monkeypatch.setattr(examine, "SPAWN_SECONDS", 0)
    monkeypatch.setattr(examine, "_explanation", lambda *_: {})
    training, validation = (torch.utils.data.DataLoader(range(n)) for n in (20, 4))
    patients = [examine.Patient("a", training, StepCost())]
    patients.append(examine.Patient("b", validation, StepCost(), is_inference=True))
    with torch.inference_mode():
        advice = examine.examine(patients, 0.0, None)["doctor"]
    assert advice["advised"]["setting"] == SWAP
    assert {mode for size, _, mode in tried if size == 20} == {False}
    assert [x for x in tried if x[0] == 4] == [(4, "torch", True), (4, "stoker", True)]


def test_one_slow_trial_of_torch_promises_nothing(monkeypatch):
    trials = itertools.chain([measured(0.4)], itertools.repeat(measured(0.1)))
    monkeypatch.setattr(examine, "in_subprocess", lambda *_: next(trials))
    monkeypatch.setattr(examine, "_explanation", lambda *_: {})
    patient = examine.Patient("a", torch.utils.data.DataLoader(range(20)), StepCost())
    assert examine.examine([patient], PATIENCE, None)["doctor"]["advised"] is None


class Drawing:
    def __init__(self, is_seeded):
        self.rng = random.Random(0) if is_seeded else random.SystemRandom()

    def __len__(self):
        return 8

    def __getitem__(self, _index):
        return self.rng.random()


@pytest.mark.parametrize(("is_seeded", "equal"), [(True, True), (False, None)])
def test_trials_that_stop_at_different_batches_can_be_compared(is_seeded, equal, monkeypatch):
    def measure(loader, setting, _seconds, script, most):
        most = most or (3 if setting.engine == "torch" else 5)
        return measuring.measure(loader, setting, 0.0, script, most)

    monkeypatch.setattr(examine, "measure", measure)
    monkeypatch.setattr(examine, "_explanation", lambda *_: {})
    patient = examine.Patient("a", torch.utils.data.DataLoader(Drawing(is_seeded)), StepCost())
    trials = examine.examine([patient], PATIENCE, None)["doctor"]["trials"]
    assert [x["equal"] for x in trials if x["setting"] == SWAP] == [equal]


def test_trials_are_spawned_once_a_fork_has_hung(monkeypatch):
    def trial(run, _seconds, forks):
        if forks:
            raise examine.TrialHung
        return measured(0.4 if run.args[1].engine == "torch" else 0.1)

    monkeypatch.setattr(examine, "in_subprocess", trial)
    monkeypatch.setattr(examine, "SPAWN_SECONDS", 0)
    patient = examine.Patient("a", torch.utils.data.DataLoader(range(20)), StepCost())
    advice = examine.examine([patient], PATIENCE, None)["doctor"]
    assert advice["advised"]["setting"] == SWAP
    assert "the trials were spawned" in advice["notes"][-1]


def test_a_subclass_of_tensor_is_compared_by_its_bytes():
    class Picky(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, arguments=(), keywords=None):
            assert function is not torch.Tensor.__getitem__
            return super().__torch_function__(function, types, arguments, keywords)

    ones, again, zeros = (fields_of(torch.full((4,), x).as_subclass(Picky)) for x in (1, 1, 0))
    assert ones == again != zeros


def test_a_step_that_waits_for_a_core_is_noticed(monkeypatch):
    monkeypatch.setattr(loops.host, "seconds_queued", itertools.count(step=PATIENCE).__next__)
    loader = torch.utils.data.DataLoader(range(5))
    loop = TimedLoop(loader, iter(loader), PATIENCE, stop)
    with pytest.raises(LoopStopped):
        for _ in loop:
            loop.on_backward()
    assert loop.queued_share > 1
