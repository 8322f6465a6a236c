"""The store behind `cache_dir`: whatever happens to it costs a miss, never a wrong record."""

import errno
import os
import random
import shutil
import signal

import pytest
from support import FORK

from stoker.storage import folder as module
from stoker.storage.folder import Folder


def record_of(key):
    return random.Random(key).randbytes(key % 9000)


def files_of(folder):
    return sorted(folder.path.glob("??/*"))


def test_version_1_of_the_format_stays_readable(tmp_path):
    folder = Folder(tmp_path, None)
    (folder.path / "00").mkdir()
    header = b"stoker\0\1" + (7).to_bytes(16, "big") + (3).to_bytes(8, "little")
    digest = bytes.fromhex("06b05ab6733a618578af5f94892f3950")
    (folder.path / "00" / f"{7:030x}").write_bytes(header + digest + b"abc")
    assert folder.path.name == f"stoker-v1-{os.geteuid()}"
    assert bytes(folder.get(7)) == b"abc"


def test_it_is_private_to_the_user(tmp_path):
    folder = Folder(tmp_path, None)
    folder.put(1, [b"a"])
    assert {x.stat().st_mode & 0o077 for x in [folder.path, *folder.path.rglob("*")]} == {0}
    folder.path.chmod(0o777)
    with pytest.raises(PermissionError, match="nobody else"):
        Folder(tmp_path, None)


def fill(parent, keys, most=None):
    folder = Folder(parent, most)
    for key in keys:
        folder.put(key, [record_of(key)])


def test_processes_share_it_within_its_cap(tmp_path):
    processes = [
        FORK.Process(target=fill, args=(tmp_path, range(n, 300), 400_000)) for n in range(3)
    ]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    folder = Folder(tmp_path, 400_000)
    assert 100_000 < 4096 * len(files_of(folder)) <= 400_000
    assert all(folder.get(key) in (None, record_of(key)) for key in range(300))


@pytest.mark.parametrize("call", ["open", "pwrite", "mkdir", "replace"])
@pytest.mark.parametrize("turn", [2, 3, 5])
def test_a_kill_at_any_step_leaves_it_usable(tmp_path, call, turn):
    def die_there():
        real, turns = getattr(os, call), iter(range(turn))

        def step(*arguments, **keywords):
            if next(turns, None) is None:
                os.kill(os.getpid(), signal.SIGKILL)
            return real(*arguments, **keywords)

        setattr(os, call, step)
        fill(tmp_path, range(5000, 5020))

    (process := FORK.Process(target=die_there)).start()
    process.join()
    assert process.exitcode == -signal.SIGKILL
    folder = Folder(tmp_path, None)
    assert all(folder.get(key) in (None, record_of(key)) for key in range(5000, 5020))
    fill(tmp_path, range(5000, 5020))
    assert all(folder.get(key) == record_of(key) for key in range(5000, 5020))


def test_a_full_disk_leaves_nothing_behind(tmp_path, monkeypatch):
    def full(*_arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    folder = Folder(tmp_path, None)
    monkeypatch.setattr(module.os, "replace", full)
    assert not folder.put(1, [b"a"])
    assert (folder.get(1), files_of(folder), folder.used) == (None, [], 0)


def test_it_goes_on_after_it_was_deleted(tmp_path):
    folder = Folder(tmp_path / "cache", None)
    folder.put(1, [b"a"])
    shutil.rmtree(tmp_path / "cache")
    assert folder.get(1) is None
    assert folder.put(1, [b"a"])
    assert (folder.get(1), folder.used) == (b"a", 4096)


def test_room_from_deleted_records_is_found_by_the_next_run(tmp_path):
    fill(tmp_path, range(100), 40_000)
    for file in files_of(Folder(tmp_path, 40_000)):
        file.unlink()
    assert Folder(tmp_path, 40_000).put(1, [b"a"])


def test_any_damage_is_a_miss(tmp_path):
    folder, rng = Folder(tmp_path, None), random.Random(0)
    for _ in range(2000):
        assert folder.put(77, [record_of(77)])
        (file,) = files_of(folder)
        data = bytearray(whole := file.read_bytes())
        at = rng.randrange(len(data))
        data[at : at + rng.choice([0, 1, 8, 999])] = rng.randbytes(rng.choice([0, 1, 8]))
        file.write_bytes(data)
        assert folder.get(77) == (record_of(77) if data == whole else None)
