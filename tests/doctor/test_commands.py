"""`stoker run` and `stoker doctor`, as programs."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import textwrap

import pytest
from support import PATIENCE, script_environment

from stoker.doctor import cli, output
from stoker.doctor.measuring import steady_rate

STOKER = [sys.executable, "-m", "stoker"]
TRAIN = """
    import os, random, sys, time
    os.environ["SET_FIRST"] = str("torch" in sys.modules)
    import torch
    from torch.utils.data import DataLoader

    class Noisy(torch.utils.data.Dataset):
        def __len__(self): return 40
        def __getitem__(self, i):
            return {"x": random.random(), "y": [i, os.urandom(4) if "odd" in sys.argv else b""]}

    def train(rank=0):
        torch.manual_seed(0)
        for batch in DataLoader(Noisy(), 4, shuffle=True, num_workers=2):
            print(batch["x"].sum().item(), flush=True)
            while "wait" in sys.argv:
                time.sleep(0.05)  # one call that blocks could begin just after the signal

    if __name__ == "__main__":
        if "spawn" in sys.argv:
            torch.multiprocessing.spawn(train, nprocs=2)
        else:
            print(sys.argv[1:], os.environ["SET_FIRST"], os.path.basename(__file__))
            train()
            list(DataLoader(torch.utils.data.datapipes.iter.IterableWrapper([1])))
            sys.exit(3 if "fail" in sys.argv else 0)
"""
NASTY = "<img src=x onerror=alert(1)>[bold]"
DATA = f"""
    import numpy, torch
    class Slow(torch.utils.data.Dataset):
        def __len__(self): return 16
        def __getitem__(self, i):
            rows = numpy.loadtxt("rows.txt")  # {NASTY}
            return torch.from_numpy(rows.mean(0))
    def dataset(): return Slow()
    def loader(): return torch.utils.data.DataLoader(Slow(), 4)
    def number(): return 3
    def broken(): return [object()]
"""


@pytest.fixture
def run(tmp_path):
    for name, source in ("train.py", TRAIN), ("data.py", DATA), ("plain.py", "print('hello')"):
        (tmp_path / name).write_text(textwrap.dedent(source))

    def command(*words, program=STOKER):
        options = {"capture_output": True, "text": True, "cwd": tmp_path, "timeout": 110}
        return subprocess.run([*program, *words], **options, env=script_environment(), check=False)

    return command


def test_run_keeps_the_scripts_arguments_output_and_exit_code(run, tmp_path):
    arguments = ["train.py", "fail", "--auto", "--json", "a b"]
    stock, ours = run(*arguments, program=[sys.executable]), run("run", "--json=r.json", *arguments)
    assert (ours.returncode, ours.stdout) == (stock.returncode, stock.stdout)
    assert stock.returncode == 3
    assert "DataLoader over Noisy, made at train.py:14" in ours.stderr
    assert "torch's own iterator runs for a DataPipe" in ours.stderr
    assert "\x1b" not in ours.stderr
    (loader,) = json.loads((tmp_path / "r.json").read_text())["loaders"]
    assert (loader["stats"]["batches"], loader["stats"]["workers"]) == (10, 2)


def test_run_reaches_the_children_of_mp_spawn_from_a_module(run):
    done = run("run", "--auto", "-m", "train", "spawn")
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("stoker: DataLoader over Noisy") == 2


def test_run_under_torchrun(run):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    done = run("-m", "stoker", "run", "train.py", program=[*torchrun, "--master-port=29731"])
    assert done.returncode == 0, done.stderr
    assert all(f"train.py:14, rank {rank}" in done.stderr for rank in (0, 1))


def test_run_says_when_it_saw_no_loader(run):
    done = run("run", "plain.py")
    assert (done.returncode, done.stdout) == (0, "hello\n")
    assert "saw no loader" in done.stderr


def test_run_reports_after_ctrl_c(run, tmp_path):
    pipes = dict.fromkeys(("stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(
        [*STOKER, "run", "train.py", "wait"],
        **pipes,
        text=True,
        cwd=tmp_path,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as script:
        script.stdout.readline(), script.stdout.readline()
        script.send_signal(signal.SIGINT)
        script.wait(PATIENCE)
        errors = script.stderr.read()
    assert errors.count("Traceback") == 1
    assert "DataLoader over Noisy" in errors
    assert script.returncode == -signal.SIGINT


@pytest.mark.parametrize(
    ("words", "code", "texts"),
    [
        (["train.py"], 0, ["first 5 batches are equal", "under torch at 2", "under stoker at 2"]),
        (["--auto", "train.py"], 0, ["are equal", "under stoker at 1 worker"]),
        (["train.py", "odd"], 1, ["Batch 0 differs at batch['y'][1][0]", "Two runs of torch"]),
    ],
)
def test_check(run, words, code, texts):
    done = run("run", "--check", "5", *words)
    assert done.returncode == code, done.stderr
    assert all(text in done.stdout for text in texts), done.stdout


@pytest.mark.parametrize(
    ("dataset", "code", "text"),
    [("range(9)", 0, "are equal"), ("IterableWrapper([1])", 1, "Nothing to compare")],
)
def test_check_stops_at_the_first_loader_of_a_script_that_patches(
    run, tmp_path, dataset, code, text
):
    source = f"""
        import stoker, torch
        from torch.utils.data.datapipes.iter import IterableWrapper
        stoker.patch().undo()
        stoker.patch()
        list(torch.utils.data.DataLoader({dataset}))
        print("trained")
    """
    (tmp_path / "patches.py").write_text(textwrap.dedent(source))
    done = run("run", "--check", "2", "patches.py")
    assert (done.returncode, text in done.stdout, "trained" in done.stdout) == (code, True, False)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_disk_gets_a_remedy(capsys):
    report = {"loaders": [], "not_taken_over": [], "checks": [], "left_out": 0}
    output.deliver(report, output.Destinations("/dev/full", "/dev/full"), sys.stdout)
    said = capsys.readouterr().out
    assert all(f"Free some space, or give {flag} a file" in said for flag in ("--json", "--html"))


@pytest.mark.parametrize("waves", [1, 2, 5])
def test_a_trial_cut_off_in_the_middle_of_a_wave_still_gets_the_rate(waves):
    times = [0.0] + [float(wave + 1) for wave in range(waves) for _ in range(8)] + [waves + 1.0]
    assert steady_rate(times, 8) == 8


def test_doctor_and_its_page(run, tmp_path):
    (tmp_path / "rows.txt").write_text("0.25 0.5 0.75\n" * 30_000)
    done = run("doctor", "data.py:loader", "--budget", "4", "--step-ms", "1", "--json", "--html")
    assert done.returncode == 0, done.stderr
    advice = json.loads(done.stdout)["doctor"]
    assert max(advice["explanation"]["lines"], key=lambda line: line["share"])["line"] == 6
    assert {trial["engine"] for trial in advice["trials"]} == {"torch", "stoker"}
    (call,) = advice["advised"]["edit"]
    assert call.startswith("stoker.DataLoader(dataset, batch_size=4, ") and '="auto"' in call
    assert NASTY in done.stderr
    assert "&lt;img src=x" in (tmp_path / "stoker-report.html").read_text(encoding="utf-8")

    if (browser := shutil.which("chromium")) is None:
        pytest.skip("the rest needs Chromium")
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-sync --dump-dom"
    flags += " --disable-background-networking --disable-component-update"
    flags += " --no-sandbox" * (os.geteuid() == 0)
    address = (tmp_path / "stoker-report.html").as_uri()
    page = run(
        *flags.split(), f"--user-data-dir={tmp_path}/profile", address, program=[browser]
    ).stdout
    assert page.count("<svg") == 3
    assert "&lt;img src=x onerror=alert(1)&gt;" in page
    assert not any(text in page for text in ("<img", "<script", "<link", "http:", "https:"))


@pytest.mark.parametrize(
    ("words", "text"),
    [
        (["doctor", "nowhere.py:f"], "no Python file nowhere.py"),
        (["doctor", "data.py:"], "is not FILE.py:FUNCTION"),
        (["doctor", "data.py:loader", "more"], "leave out more"),
        (["doctor", "nowhere.py"], "no script nowhere.py"),
        (["doctor", "data.py:nothing"], "no function nothing. It defines: Slow, dataset"),
        (["doctor", "data.py:number"], "returned a value of type int"),
        (["doctor", "data.py:broken"], "failed: TypeError: default_collate"),
        (["run", "nowhere.py"], "no script nowhere.py"),
        (["run", "--html", "no/such/r.html", "train.py"], "cannot write"),
    ],
)
def test_a_wrong_target_gets_one_line(run, tmp_path, monkeypatch, capsys, words, text):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["stoker", *words])
    monkeypatch.setattr(sys, "path", list(sys.path))
    with pytest.raises(SystemExit, match="2"):
        cli.main()
    sys.modules.pop("data", None)
    (line,) = capsys.readouterr().err.splitlines()
    assert text in line


LIBRARY = """
    import os, time, torch
    class Sharpen:
        def __call__(self, x):
            time.sleep(0.004)
            return x
    class Steps:
        transforms = [int, Sharpen()]
        def __call__(self, x):
            for step in self.transforms:
                x = step(x)
            return x
    class Data:
        def __init__(self, odd): self.odd, self.steps = odd, Steps()
        def __len__(self): return 16
        def __getitem__(self, i):
            return self.steps(i), os.urandom(4) * self.odd
    def make(odd):
        return torch.utils.data.DataLoader(Data(odd), 4, shuffle=not odd)
"""


def test_each_loader_is_checked_and_profiled_under_the_users_own_line(run, tmp_path):
    (packages := tmp_path / "site-packages").mkdir()
    (packages / "library.py").write_text(textwrap.dedent(LIBRARY))
    lines = "import sys; sys.path.append('site-packages'); import library"
    lines += "\ntrain = library.make(False)\nval = library.make(True)\nlist(train)"
    (tmp_path / "two.py").write_text(lines)
    done = run("run", "--check", "2", "--json", "two.py")
    checks = {one["name"]: one["equal"] for one in json.loads(done.stdout)["checks"]}
    name = "DataLoader over Data, made at two.py"
    assert checks == {f"{name}:2, shuffled": True, f"{name}:3, in order": False}
    assert done.returncode == 1
    report = run("run", "--profile", "two.py").stderr
    assert re.search(r"17 +return self.steps.*\n +\d+% eager +Sharpen", report), report
