"""A file is never taken for another, or for its older self, whatever `stat` says of it."""

import os

import numpy as np
import pytest
import xxhash
from deferring import reading
from mounting import mounted

import stoker
from stoker.compiler.graph import sources
from stoker.compiler.lazy import files
from stoker.storage.folder import Folder
from stoker.storage.read_ahead import ReadAhead
from stoker.system.file_systems import trusted_mount


@pytest.fixture
def bucket(tmp_path):
    """A folder, and a place to mount it."""
    for name in "source", "mount":
        (tmp_path / name).mkdir()
    return tmp_path / "source", tmp_path / "mount"


def values(loader):
    return [int(x) for batch in loader for x in batch]


@pytest.mark.usefixtures("keeps_all")
def test_a_mount_that_numbers_its_files_anew_gives_each_its_own_sample(bucket, tmp_path):
    source, mount = bucket
    for at in range(8):
        np.save(source / f"{at}.npy", at)
    dataset, order = reading([mount / f"{at}.npy" for at in range(8)], "np.load(path)"), [*range(8)]
    places = {"cache_bytes": "1MB"}, {"cache_dir": tmp_path / "cache"}
    loaders = [stoker.DataLoader(dataset, 4, sampler=order, **place) for place in places]
    for _ in range(2):
        order.reverse()
        with mounted(source, mount):
            assert [values(loader) for loader in loaders] == [order, order]
    assert [loader.stats().cache_hits for loader in loaders] == [8, 8]
    with mounted(source, mount):
        for value in 20, 30:  # with the same path, inode, size and times
            np.save(source / "0.npy", value)
            assert [values(loader)[0] for loader in loaders] == [value, value]


@pytest.mark.parametrize("is_linked", [False, True])
def test_reading_ahead_sees_a_file_that_the_dataset_has_replaced(
    bucket, tmp_path, monkeypatch, is_linked
):
    source, mount = bucket

    def replace(at):
        np.save(source / "draft.npy", np.ones(1 + at % 2))
        os.replace(source / "draft.npy", source / f"{at}.npy")

    def begin(self, path, begin=ReadAhead.begin):
        (fetch := begin(self, path)).result()
        return fetch

    monkeypatch.setattr(files, "SLOW_SECONDS", -1)
    monkeypatch.setattr(ReadAhead, "begin", begin)
    for at in range(16):
        np.save(source / f"{at}.npy", np.zeros(1))
        (tmp_path / f"{at}.npy").symlink_to(mount / f"{at}.npy")
    paths = [(tmp_path if is_linked else mount) / f"{at}.npy" for at in range(16)]
    dataset = reading(paths, "x = np.load(path)\nself.put(i + 1)\nreturn x[-1]", put=replace)
    with mounted(source, mount):
        assert values(stoker.DataLoader(dataset, 16)) == [0] + [1] * 15


def test_a_dataset_that_only_reads_is_read_ahead_on_any_mount(bucket, monkeypatch):
    source, mount = bucket
    taken, take = [], ReadAhead.take
    monkeypatch.setattr(files, "SLOW_SECONDS", -1)
    monkeypatch.setattr(ReadAhead, "take", lambda *x: taken.append(take(*x)) or taken[-1])
    for at in range(16):
        np.save(source / f"{at}.npy", at)
    dataset = reading([mount / f"{at}.npy" for at in range(16)], "np.load(path)")
    with mounted(source, mount):
        assert values(stoker.DataLoader(dataset, 16)) == [*range(16)]
    assert len(taken) >= 12 and None not in taken


@pytest.mark.parametrize("parent", ["/dev/shm", "/proc"])
def test_file_systems_in_memory_are_not_trusted(parent):
    if not os.path.isdir(parent):
        pytest.skip(f"needs {parent}")
    assert trusted_mount(parent, os.stat(parent)) is None


def test_a_link_of_the_first_release_is_not_believed(tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "SETTLED_NS", 1)
    paths = [tmp_path / f"{at}.npy" for at in range(2)]
    for at, path in enumerate(paths):
        np.save(path, at)
    cache_dir = tmp_path / "cache"
    loader = stoker.DataLoader(reading(paths[:1], "np.load(path)"), cache_dir=cache_dir)
    assert values(loader) == [0]
    x = paths[1].stat()
    identity = x.st_dev, x.st_ino, x.st_size, x.st_mtime_ns, x.st_ctime_ns
    link = xxhash.xxh3_128_intdigest(f"link np.load {np.__version__} {identity}".encode())
    Folder(cache_dir, None).put(link, [xxhash.xxh3_128_digest(paths[0].read_bytes())])
    loader = stoker.DataLoader(reading(paths, "np.load(path)"), cache_dir=cache_dir)
    assert values(loader) == [0, 1]
