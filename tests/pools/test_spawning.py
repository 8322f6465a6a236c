"""Spawned workers are new processes, whatever was imported ahead for them."""

import errno
import os
import signal
import subprocess
import sys
import textwrap

import psutil
import pytest
from spawning import FRESH
from support import (
    PATIENCE,
    Calls,
    own_processes,
    run_script,
    script_environment,
)

import stoker
from stoker.pools.process import fork_server


@pytest.mark.parametrize("arguments", [[], ["torch"]], ids=["stoker", "torch"])
def test_each_worker_imports_the_script_and_ends_as_python_does(tmp_path, arguments):
    pids = run_script(tmp_path, FRESH, *arguments).split()
    assert len(set(pids)) == len(pids) > 0


def install(folder, **libraries):
    """Return the environment in which these modules count as installed."""
    (packages := folder / "site-packages").mkdir()
    for name, source in libraries.items():
        (packages / f"{name}.py").write_text(source)
    return {"PYTHONPATH": f"{packages}{os.pathsep}{script_environment()['PYTHONPATH']}"}


IMPORTS = {
    "x = [1]": "None",
    "np.ones((500, 500)) @ np.ones((500, 500))": "None",
    "open(__file__).close()": "None",
    "rng = random.Random()": "None",
    "rng = random.SystemRandom(); shuffle, rand = random.shuffle, np.random.rand": "None",
    "rng = random.Random(); rng.random()": "None",
    "rng = random.Random(os.getpid())": "generator",
    "class Augment: rng = np.random.RandomState()": "generator",
    "def draw(rng=np.random.default_rng()): pass": "generator",
    "held = {'a': (torch.Generator(),)}; held['a'][0].seed()": "generator",
    "x = np.random.rand()": "global random",
    "torch.manual_seed(0)": "global random",
    "ends = socket.socketpair()": "leaves socket",
    "file = open(__file__)": "open",
    "s = socket.socket(socket.AF_UNIX); s.connect_ex('nobody'); s.close()": "connection",
    "memory = mmap.mmap(-1, 8)": "shared memory",
    "folder = tempfile.mkdtemp(dir='.')": "folder",
    "child = subprocess.Popen(['tail', f'--pid={os.getpid()}', '-f', os.devnull])": "process",
    "threading.Thread(target=threading.Event().wait, daemon=True).start()": "a thread",
    "torch.set_num_threads(2); torch.ones(2000, 2000).sin()": "native threads",
    "me = os.getpid(); torch.cuda._is_in_bad_fork = lambda: os.getpid() != me": "GPU driver",
    "import settings": "your module settings",
    "raise ValueError": "ValueError",
}


def test_which_imports_may_be_made_ahead(tmp_path):
    head = "import mmap, os, random, socket, subprocess, tempfile, threading, torch, numpy as np\n"
    libraries = {f"library{at}": head + source for at, source in enumerate(IMPORTS)}
    (tmp_path / "settings.py").touch()
    source = """
        import os, sys
        from stoker.pools.process import fork_safety, preloading
        for name in sys.argv[1:]:
            if os.fork() == 0:
                preloader = preloading.Preloader(fork_safety.ForkSafety().obstacle)
                refusal = preloader.load([preloading.Library(name)])
                print(refusal and refusal.reason, flush=True)
                os._exit(0)
            os.wait()
    """
    said = run_script(tmp_path, source, *libraries, **install(tmp_path, **libraries)).splitlines()
    for (statement, expected), reason in zip(IMPORTS.items(), said, strict=True):
        assert expected in reason, statement


LIBRARIES = {
    "harmless": "import os, random\nPID, RNG = os.getpid(), random.Random()",
    "labels": "import os, pathlib\nPID, LABEL = os.getpid(), pathlib.Path('label').read_text()",
    "project": "import os\nPID = os.getpid()",
    "late": "import torch\nDTYPE = torch.get_default_dtype()",
}
AHEAD = """
    import os, pathlib, sys, torch, stoker
    import harmless, labels, project
    torch.set_default_dtype(torch.float64)
    import late

    class Data:
        def __len__(self):
            return 2

        def __getitem__(self, _):
            ahead = [one.PID != os.getpid() for one in (harmless, labels, project)]
            return [labels.LABEL, late.DTYPE, *ahead], harmless.RNG.random()

    def epoch(label):
        if label != pathlib.Path("label").read_text():
            pathlib.Path("label").write_text(label)
        return zip(*stoker.DataLoader(Data(), None, num_workers=2, multiprocessing_context="spawn"))
"""


def test_libraries_are_imported_ahead_until_what_they_read_changes(tmp_path):
    checks = """
    if __name__ == "__main__":
        stoker.introspect.libraries._LIBRARIES |= {"harmless", "labels", "late"}
        (before, draws), (after, more) = epoch("old"), epoch("new")
        assert before == (["old", torch.float64, True, True, False],) * 2, before
        assert after == (["new", torch.float64, True, False, False],) * 2, after
        assert len({*draws, *more}) == 4
    """
    (tmp_path / "label").write_text("old")
    run_script(tmp_path, AHEAD + checks, **install(tmp_path, **LIBRARIES))


def test_standbys_are_bounded_and_used_once_and_never_stale(tmp_path):
    checks = """
    if __name__ == "__main__":
        import threading, psutil
        stoker.introspect.libraries._LIBRARIES |= {"harmless", "labels", "late"}
        from stoker.pools.process import fork_server, standbys
        fork_server.can_fork_afresh, standbys.MAX_STANDBYS = bool, 1
        ready, note = threading.Semaphore(0), standbys.Standbys._note
        standbys.Standbys._note = lambda *arguments: (note(*arguments), ready.release())

        def await_standby():
            assert ready.acquire(timeout=60)
            (one,) = [x for x in psutil.Process().children() if "spawn_main" in str(x.cmdline())]
            return one.pid

        stoker.warm()
        first = await_standby()
        options = dict(num_workers=1, multiprocessing_context="spawn")
        batches = iter(stoker.DataLoader(Data(), None, **options))
        assert batches._workers[0].pid == first and len(list(batches)) == 2
        assert await_standby() != first
        assert [row[0] for row in next(epoch("new"))] == ["new"] * 2
        print(await_standby())
    """
    (tmp_path / "label").write_text("old")
    last = run_script(tmp_path, AHEAD + checks, **install(tmp_path, **LIBRARIES))
    assert not psutil.pid_exists(int(last))


@pytest.mark.parametrize("context", ["fork", "spawn"])
@pytest.mark.parametrize(("code", "remedy"), [(errno.EAGAIN, "ulimit -u"), (errno.ENOMEM, "Free")])
def test_a_refused_launcher_names_the_remedy(monkeypatch, context, code, remedy):
    def refuse(*_arguments, **_keywords):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "fork", refuse)
    monkeypatch.setattr(subprocess, "Popen", refuse)
    monkeypatch.setattr(fork_server, "_keeper", fork_server._Keeper())
    with pytest.raises(OSError, match=f"refused.*{os.strerror(code)}.*{remedy}") as caught:
        iter(stoker.DataLoader(Calls(int), num_workers=1, multiprocessing_context=context))
    assert caught.value.errno == code


@pytest.mark.parametrize(
    ("context", "owner", "name"), [("fork", os, "fork"), ("spawn", subprocess, "Popen")]
)
def test_ctrl_c_while_the_launcher_starts_leaves_no_process(monkeypatch, context, owner, name):
    real, started = getattr(owner, name), []

    def interrupted(*arguments, **keywords):
        if child := real(*arguments, **keywords):
            started.append(getattr(child, "pid", child))
            # As when another thread takes the signal, which no mask in this one prevents.
            signal.getsignal(signal.SIGINT)(signal.SIGINT, None)
        return child

    monkeypatch.setattr(owner, name, interrupted)
    monkeypatch.setattr(fork_server, "_keeper", fork_server._Keeper())
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            iter(stoker.DataLoader(Calls(int), num_workers=1, multiprocessing_context=context))
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, before)
    assert [psutil.pid_exists(pid) for pid in started] == [False]


def test_close_ends_a_launcher_that_only_a_traceback_holds(monkeypatch):
    def interrupt(*_arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr("stoker.pools.process.pool.ProcessPool.__init__", interrupt)
    loader = stoker.DataLoader(Calls(int), num_workers=1, multiprocessing_context="fork")
    with pytest.raises(KeyboardInterrupt) as _held:
        iter(loader)
    loader.close()
    assert own_processes() == []


def test_a_frozen_program_starts_no_fork_server(tmp_path):
    source = """
        import multiprocessing, os, sys, stoker
        from multiprocessing import resource_tracker, spawn
        from support import Calls
        resource_tracker.ensure_running()  # which a freezer's own hook starts
        sys.frozen, sys.executable = True, __file__
        spawn.freeze_support()
        if __name__ == "__main__":
            assert sys.argv[1:] == []
            parents = Calls(lambda _: os.getppid(), 2)
            options = dict(num_workers=1, multiprocessing_context="spawn")
            loader = stoker.DataLoader(parents, None, **options)
            spawn.set_executable(__file__)
            print(list(loader) == [os.getpid()] * 2)
    """
    (program := tmp_path / "program").write_text(f"#!{sys.executable}\n{textwrap.dedent(source)}")
    program.chmod(0o700)
    done = subprocess.run(
        [program], capture_output=True, env=script_environment(), timeout=PATIENCE
    )
    assert (done.stdout, done.stderr) == (b"True\n", b"")
