"""Caches that unrelated processes share by name."""

import copy
import os
import pickle
import stat
import tempfile

import pytest
from support import FORK, PATIENCE, started_script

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
        import stoker
        cached = stoker.cache(["theirs"], name="data")
        print(cached[0], flush=True)
        input()
    """
    with started_script(tmp_path, source) as program:
        assert program.stdout.readline() == "theirs\n"
        assert stoker.cache(["ours"], name="data")[0] == "theirs"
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


def test_one_name_for_two_sources_or_sizes_is_reported(folder):
    _train = stoker.cache([1, 2, 3], "1MB", name="data")
    with pytest.raises(ValueError, match="a name of its own"):
        stoker.cache([1, 2], name="data")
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
