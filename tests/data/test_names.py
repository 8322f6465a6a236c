"""Caches that unrelated processes share by name."""

import copy
import os
import pickle
import stat
import sys
import tempfile
import textwrap
import types

import pytest
from support import FORK, PATIENCE, Calls, started_script

import stoker
from stoker.system import host, limits, posix_names


@pytest.fixture(params=["proc", "file"])
def folder(request, tmp_path, monkeypatch):
    """Where names are kept. "file" is how a system without /proc does it."""
    if request.param == "file":
        monkeypatch.setattr(host, "descriptor_folder", lambda: None)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return tmp_path / f"stoker-{os.geteuid()}"


class Rank:
    """A process that attaches when told to, and then answers with what the cache holds."""

    def __init__(self):
        self.pipe, theirs = FORK.Pipe()
        self.process = FORK.Process(target=self.serve, args=(theirs,), daemon=True)
        self.process.start()
        theirs.close()

    def serve(self, pipe):
        key = pipe.recv()
        cached = stoker.cache(lambda _key: os.getpid(), "1MB", name="data")
        while key is not None:
            pipe.send(cached(key))
            key = pipe.recv()

    def answer(self):
        assert self.pipe.poll(PATIENCE)
        return self.pipe.recv()

    def ask(self, key):
        self.pipe.send(key)
        return self.answer()

    def end(self, kill=False):
        self.process.kill() if kill else self.pipe.send(None)
        self.process.join(PATIENCE)
        self.pipe.close()


def test_ranks_that_start_together_get_one_cache_and_leave_nothing(folder):
    ranks = [Rank() for _ in range(4)]
    for key, rank in enumerate(ranks):
        rank.pipe.send(key)
    pids = [rank.answer() for rank in ranks]
    for rank in ranks:
        assert [rank.ask(key) for key in range(4)] == pids
    for rank in ranks:
        rank.end()
    assert list(folder.iterdir()) == []


def test_the_cache_outlives_its_creator_but_not_its_last_user(folder):
    creator, second, late, next_job = (Rank() for _ in range(4))
    pid = creator.ask("key")
    assert second.ask("key") == pid
    creator.end(kill=True)
    assert late.ask("key") == pid
    second.end()
    late.end(kill=True)
    if host.descriptor_folder():
        assert sum(path.stat().st_size for path in folder.iterdir()) < 200
    assert next_job.ask("key") == next_job.process.pid
    next_job.end()
    assert list(folder.iterdir()) == []


def test_a_separate_program_attaches_and_cleans_up_at_exit(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", None)
    source = """
        import os, stoker, torch
        class Pids:
            words, weights = {"a", "b", "c", "d"}, torch.arange(3)
            def __getitem__(self, index):
                return os.getpid()
        cached = stoker.cache(Pids(), name="data")
        print(cached[0], flush=True)
        input()
    """
    with started_script(tmp_path, source) as program:
        assert int(program.stdout.readline()) == program.pid
        exec(textwrap.dedent(source).partition("print")[0], space := {"__name__": "__main__"})
        assert space.pop("cached")[0] == program.pid
        assert program.communicate("\n", PATIENCE) == ("", "")
    assert list((tmp_path / f"stoker-{os.geteuid()}").iterdir()) == []


def test_copies_attach_by_name_and_other_names_stay_apart(folder):
    cached = stoker.cache(["a"], name="../any/name")
    cached[0]
    for other in pickle.loads(pickle.dumps(cached)), copy.deepcopy(cached):
        assert other.info().samples == 1
    assert stoker.cache(["b"], name="other")[0] == "b"
    del cached, other
    assert list(folder.iterdir()) == []


def test_ranks_that_share_a_name_do_not_divide_the_memory(folder, monkeypatch):
    monkeypatch.setattr(limits, "free_memory", lambda: 8_000_000)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert stoker.cache([], name="data").info().max_bytes == 4_000_000


SOURCE = """
import functools, threading, numpy as np, torch, stoker
OFFSET = 0
def helper(x, power=1): return x ** power
def scaled(factor): return lambda x: x * factor
class Base:
    def finish(self, x): return x
class Features(Base):
    sign = 1
    def __init__(self):
        self.lock, self.me = threading.Lock(), self
        self.load = stoker.cache(self.compute, "1MB", name="sweep")
        self.scale, self.step, self.add = 1, scaled(1), functools.partial(np.add, 0)
        self.table, self.tensor = np.zeros(5000), torch.zeros(2)
        self.rows = [("a", 0)] * 5000 + [("b", 0)]
        self.shared, self.handle = stoker.share([0]), stoker.per_worker(lambda: 0.0)
    def compute(self, i):
        x = self.add(self.step(helper(i) * self.scale)) + OFFSET + self.table[2500]
        x += self.rows[-1][1] + self.tensor.sum().item() + self.shared[0] + self.handle()
        return self.finish(self.sign * x + config.shift)
"""
EDITS = {
    "OFFSET = 0": "OFFSET = 1",
    "power=1": "power=2",
    "x ** power": "x ** power + 1",
    "x): return x\n": "x): return -x\n",
    "sign = 1": "sign = -1",
    "= 1, scaled": "= 100, scaled",
    "scaled(1)": "scaled(2)",
    "np.add": "np.subtract",
    "np.zeros(5000)": "np.arange(5000.0) * (np.arange(5000) == 2500)",
    "torch.zeros": "torch.ones",
    '("b", 0)': '("b", 1)',
    "share([0])": "share([1])",
    "lambda: 0.0": "lambda: 1.0",
}


def features(source, shift=0):
    config = types.ModuleType("settings")
    config.shift = shift
    exec(source, space := {"__name__": "__main__", "config": config})
    return space["Features"]()


def test_only_sources_with_the_same_code_and_parameters_share_samples():
    first = features(SOURCE)
    assert first.load(3) == 3
    for other in [features(SOURCE, 1), *(features(SOURCE.replace(*x)) for x in EDITS.items())]:
        assert other.load(3) == other.compute(3) != 3
    assert first.load.info().hits == 0
    assert features("\n# moved\n" + SOURCE).load(3) == 3
    assert first.load.info().hits == 1


@pytest.mark.parametrize(
    "read",
    [
        "(lambda module: module.shift)(config)",
        "getattr(config, 'shift')",
        "os.environ['SHIFT']",
        "os.getenv('shift'.upper())",
        "sys.argv[0]",
        "0\n    import settings\n    x = settings.shift",
    ],
)
def test_a_parameter_that_is_read_indirectly_counts(monkeypatch, read):
    source = f"import os, sys\ndef load(_):\n    x = {read}\n    return x"
    caches = []
    for shift in "121":
        monkeypatch.setitem(sys.modules, "settings", config := types.ModuleType("settings"))
        monkeypatch.setenv("SHIFT", shift)
        monkeypatch.setattr(sys, "argv", [shift])
        config.shift = shift
        exec(source, space := {"__name__": "__main__", "config": config})
        caches.append(stoker.cache(space["load"], "1MB", name="sweep"))
        assert caches[-1](0) == shift
    assert caches[0].info().hits == 1


def test_a_source_counts_as_it_is_when_it_is_used():
    source = Calls(abs)
    first, second = (stoker.cache(x, name="data") for x in (Calls(abs), source))
    assert first[2] == second[2] == 2
    second.function = float
    assert type(second[2]) is float
    source.function = str
    second.clear()
    assert (second[2], first[2], copy.deepcopy(second)[2]) == ("2", 2, "2")


def test_a_source_that_cannot_be_compared_shares_nothing():
    def source(value):
        return Calls(lambda _, items=(x for x in [value]): next(items))

    first, second = (stoker.cache(source(x), name="data") for x in "ab")
    with pytest.warns(UserWarning, match="shares no samples.*generator"):
        assert (first[0], second[0], first[0], second[0]) == ("a", "b", "a", "b")


def test_one_name_for_two_sizes_is_reported(folder):
    _train = stoker.cache([1, 2, 3], "1MB", name="data")
    assert stoker.cache([4, 5], name="data")[0] == 4
    with pytest.warns(UserWarning, match=r"keeps its size of 1\.0 MB"):
        stoker.cache([1, 2, 3], "2MB", name="data")


def test_only_the_user_has_access(folder):
    cached = stoker.cache([], name="data")
    for file in folder, *folder.iterdir(), cached._home.store.block.descriptor:
        assert stat.S_IMODE(os.stat(file).st_mode) & 0o077 == 0


def test_a_folder_that_others_can_use_is_refused(folder):
    folder.mkdir()
    folder.chmod(0o777)
    with pytest.raises(PermissionError, match="TMPDIR"):
        stoker.cache([], name="data")


def test_a_holder_out_of_reach_is_reported(folder, monkeypatch):
    rank = Rank()
    rank.ask("key")
    monkeypatch.setattr(posix_names, "_leads_to_block", lambda _address: False)
    with pytest.warns(UserWarning, match="cannot reach it"):
        assert stoker.cache(len, name="data")("key") == 3
    rank.end()
