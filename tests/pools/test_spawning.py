"""When the fork server must spawn, and what its kept interpreters carry."""

import errno
import functools
import itertools
import os
import signal
import subprocess
import sys
import textwrap
import types

import psutil
import pytest
from support import (
    PATIENCE,
    Calls,
    assert_gone,
    own_processes,
    run_script,
    script_environment,
    started_script,
)

import stoker
from stoker.pools.process import baseline, fork_safety, fork_server, imported

HOLDERS = {
    "global": "held = MAKE",
    "attribute": "held = types.SimpleNamespace(inner=types.SimpleNamespace(rng=MAKE))",
    "class": "class Base: rng = MAKE\nclass Held(Base): pass\ndel Base",
    "slot": "class Slotted: __slots__ = ['rng']\nheld = Slotted()\nheld.rng = MAKE",
    "closure": "held = (lambda rng: lambda: rng)(MAKE)",
    "default": "def held(rng=MAKE): pass",
    "keyword": "def held(*, rng=MAKE): pass",
    "long list": "held = [*range(1000), {(1, 2): (MAKE,)}]",
    "partial": "held = functools.partial(print, rng=MAKE)",
    "array": "held = np.array([None, MAKE])",
    "method": "held = MAKE.__reduce__",
}
MAKERS = [
    "np.random.default_rng(SEED)",
    "np.random.RandomState(SEED)",
    "np.random.PCG64(SEED)",
    "np.random.SeedSequence(SEED)",
    "random.Random(SEED)",
    "torch.Generator().manual_seed(SEED or random.getrandbits(60))",
]


@pytest.fixture
def verdicts(monkeypatch, tmp_path):
    """Import some source twice, and judge the first import's generators by the second's."""
    monkeypatch.setattr(imported, "user_modules", lambda: {"mine"})

    def load(source):
        module = types.ModuleType("mine")
        module.__file__ = str(tmp_path / "mine.py")
        monkeypatch.setitem(sys.modules, "mine", module)
        exec(f"import functools, random, types, torch, numpy as np\n{source}", vars(module))

    def judge(source, afterwards=""):
        load(source)
        found = imported.find_generators([])
        load(f"{source}\n{afterwards}")
        return set(imported.are_seeded(found).values())

    return judge


@pytest.mark.parametrize("holder", HOLDERS)
@pytest.mark.parametrize("maker", MAKERS)
def test_a_generator_is_found_wherever_a_module_holds_it(verdicts, holder, maker):
    source = HOLDERS[holder].replace("MAKE", maker)
    assert verdicts(source.replace("SEED", "None")) == {False}
    assert verdicts(source.replace("SEED", "7")) == {True}


def test_a_seed_counts_only_if_every_import_has_it(verdicts):
    assert verdicts("rng = np.random.default_rng(random.getrandbits(30))") == {False}
    assert verdicts("rng = random.Random()", "rng.seed(1)") == {False}
    assert verdicts("rng = np.random.default_rng(1)", "rng.random()") == {True}
    assert verdicts("rng = np.random.default_rng(1)", "del rng") == {False}


def test_idle_generators_of_libraries_do_not_count(verdicts):
    source = """
import logging, tempfile
from random import shuffle
from numpy.random import rand
from tempfile import TemporaryFile, mkdtemp
TemporaryFile().close()
log, system, default = logging.getLogger("mine"), random.SystemRandom(), torch.default_generator
"""
    assert verdicts(source) == set()


def test_which_threads_and_drivers_rule_out_a_fork(tmp_path):
    source = """
        import os, threading, numpy as np, torch
        from stoker.pools.process import fork_safety
        from stoker.pools.process import warm_up
        warm_up.warm_up()
        np.ones((500, 500)) @ np.ones((500, 500))
        print(fork_safety.obstacle())
        me, real = os.getpid(), torch.cuda._is_in_bad_fork
        torch.cuda._is_in_bad_fork = lambda: os.getpid() != me
        print(fork_safety.obstacle())
        torch.cuda._is_in_bad_fork = real
        torch.set_num_threads(2)
        torch.ones(2000, 2000).sin()
        print(threading.active_count(), fork_safety.obstacle())
    """
    safe, driver, native = run_script(tmp_path, source).splitlines()
    assert (safe, driver) == ("None", fork_safety._DRIVER)
    assert native.startswith("1 an import left native threads")


KEPT = """
    import os, signal, threading, warnings
    import numpy as np, psutil, pytest, torch, stoker
    from torch.utils.data._utils.collate import default_collate_fn_map
    from support import Calls, assert_gone

    torch.set_num_threads(2)
    TABLE = torch.ones(2000, 2000).sin()
    SEEDED, SEEN, CALLS = np.random.default_rng(3), [], 0

    class Augment:
        rng, uses = np.random.default_rng(), 0

    def read(index):
        global CALLS
        CALLS += 1
        Augment.uses += 1
        SEEN.append(torch.utils.data.get_worker_info().dataset)
        state = CALLS, Augment.uses, len(SEEN), SEEDED.random(), "MARK" in os.environ
        state += complex in default_collate_fn_map, callable(signal.getsignal(signal.SIGUSR1))
        os.environ["MARK"], default_collate_fn_map[complex] = "", sum
        signal.signal(signal.SIGUSR1, print)
        return os.getpid(), Augment.rng.random(), state, hasattr(np, "patched")

    def init(_):
        torch.set_num_threads(2)
        TABLE.cos()
        np.patched = True

    def leave_thread(_):
        threading.Thread(target=threading.Event().wait, daemon=True).start()
        return os.getpid()

    def load(function=read, workers=2, **options):
        options |= dict(num_workers=workers, multiprocessing_context="spawn", timeout=60)
        return stoker.DataLoader(Calls(function, 2 * workers), None, **options)

    def epoch(*arguments, **options):
        with load(*arguments, **options) as loader:
            return list(zip(*loader))
"""


def test_interpreters_are_kept_and_start_each_epoch_afresh(tmp_path):
    checks = """
    if __name__ == "__main__":
        warnings.simplefilter("error", stoker.StokerWarning)
        with pytest.raises(stoker.StokerWarning, match="native threads"):
            epoch()
        (launcher,) = [x for x in psutil.Process().children() if "fork_server" in str(x.cmdline())]
        assert launcher.children() == []

        epochs = [epoch(), epoch(), *(list(zip(*load())) for _ in range(3))]
        pids = {pid for one in epochs for pid in one[0]}
        assert pids == {x.pid for x in launcher.children()} and len(pids) == 2
        assert len({draw for one in epochs for draw in one[1]}) == 20
        first = 1, 1, 1, SEEDED.random(), False, False, False
        second = 2, 2, 2, SEEDED.random(), True, True, True
        assert all(one[2] == ([*first], [*first], [*second], [*second]) for one in epochs)
        epoch(lambda index, big=np.ones(1 << 20): (torch.ones(1 << 18), index), threads=2)
        for child in launcher.children():
            assert not [x for x in child.memory_maps() if "memfd:stoker" in x.path]

        for _ in range(2):
            used, _, _, patched = epoch(workers=1, worker_init_fn=init)
            assert pids > set(used) and all(patched)
        assert not any(epoch(workers=1)[3])
        assert pids == {x.pid for x in launcher.children()}
        print(launcher.pid, *pids)
    """
    assert not any(map(psutil.pid_exists, map(int, run_script(tmp_path, KEPT + checks).split())))


def test_a_spoilt_interpreter_is_replaced_and_none_outlives_the_trainer(tmp_path):
    checks = """
    if __name__ == "__main__":
        warnings.simplefilter("ignore")
        dead, stopped, sound = epoch(workers=3)[0][:3]
        os.kill(dead, signal.SIGKILL)
        os.kill(stopped, signal.SIGSTOP)
        assert set(epoch(workers=1)[0]) == {sound}
        assert set(load(leave_thread, 1)) == {sound}
        assert_gone([psutil.Process(x) for x in (dead, stopped, sound) if psutil.pid_exists(x)])
        print(epoch(workers=1)[0][0], flush=True)
        input()
    """
    with started_script(tmp_path, KEPT + checks) as trainer:
        idle = psutil.Process(int(trainer.stdout.readline() or trainer.stderr.read()))
        family = [idle, idle.parent()]
        trainer.kill()
        assert_gone(family, PATIENCE)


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


def test_an_init_function_is_known_by_what_it_holds():
    class Init:
        def __init__(self, value):
            self.options = {"mode": value}

        def __call__(self, _worker):
            pass

    makers = Init, lambda x: functools.partial(print, x), lambda x: lambda _worker: x
    for make in makers:
        specs = (types.SimpleNamespace(worker_init_fn=make(x), dynamic=False) for x in "aab")
        one, same, other = map(fork_server._setup, specs)
        assert one == same != other


@pytest.mark.parametrize("iterator", [itertools.count(), iter(range(5)), (x for x in "ab")])
def test_an_iterator_that_has_moved_cannot_be_restored(iterator):
    (undo,) = baseline._contents(iterator)
    next(iterator)
    with pytest.raises(RuntimeError, match="rewound"):
        undo()
