"""Extreme arguments and a system without room give the right result, or name the remedy."""

import asyncio
import contextlib
import enum
import errno
import itertools
import math
import os
import resource
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from support import PATIENCE, Calls, assert_parity, big, first, noisy, run_script

import stoker
from stoker.system import host


@contextlib.contextmanager
def ulimit(kind, value):
    before = resource.getrlimit(kind)
    resource.setrlimit(kind, (value, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(kind, before)


def file_limit(room):
    return ulimit(resource.RLIMIT_FSIZE, room)


def address_limit(room):
    return ulimit(resource.RLIMIT_AS, psutil.Process().memory_info().vms + room)


def file_behind(tensor):
    return next(x.name for x in host.regions() if x.start <= tensor.data_ptr() < x.end)


def test_a_python_without_memfd_create_gets_memory_files(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    (batch,) = stoker.DataLoader(Calls(big, 2), 2, num_workers=1)
    assert file_behind(batch).startswith("/memfd:stoker")


def test_a_system_without_memory_files_uses_unlinked_ones(monkeypatch, tmp_path):
    monkeypatch.setattr(host, "memory_file", lambda: -1)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    (batch,) = stoker.DataLoader(Calls(big, 2), 2, num_workers=1)
    assert file_behind(batch).startswith(str(tmp_path))
    assert batch.mean((1, 2)).tolist() == [0, 1]
    assert stoker.share([bytes(1 << 20), 5])[1] == stoker.cache([4, 5], "1MB")[1] == 5
    assert not list(tmp_path.iterdir())


def test_a_full_disk_names_tmpdir(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    mount = f'mount -t tmpfs -o size=1m tmpfs {disk} && exec "$@"'
    prefix = ["unshare", "-rm", "sh", "-c", mount, "sh"]
    if subprocess.run(["env", *prefix, "true"], capture_output=True).returncode:
        pytest.skip("needs a mount namespace")
    source = f"""
        import contextlib, tempfile, pytest, torch, stoker
        from stoker.system import host
        host.memory_file = lambda: -1
        tempfile.tempdir = {str(disk)!r}
        def load():
            list(stoker.DataLoader([torch.ones(1 << 20)], num_workers=1))
        def refused(attempt):
            with pytest.raises(OSError, match="No space left.*TMPDIR"):
                attempt()
        refused(load)
        refused(lambda: stoker.share([bytes(2 << 20)]))
        cached = stoker.cache([bytes(2 << 20)], "10MB")
        print(len(cached[0]), cached.info().samples)
        with contextlib.suppress(OSError), open(tempfile.tempdir + "/rest", "wb") as rest:
            rest.write(bytes(2 << 20))
        refused(load)
        refused(lambda: stoker.cache([1]))
        refused(lambda: stoker.cache([1], name="full"))
    """
    assert run_script(tmp_path, source, prefix=prefix) == f"{2 << 20} 0\n"


@pytest.mark.parametrize(("limit", "name"), [(file_limit, "-f"), (address_limit, "-v")])
def test_a_cache_under_a_ulimit(limit, name):
    with limit(10**9):
        caches = [stoker.cache([1, 2]) for _ in range(3)]
        assert [(cached[1], cached.info().samples) for cached in caches] == [(2, 1)] * 3
        with pytest.raises(OSError, match=f"ulimit {name}.*max_bytes"):
            stoker.cache([1, 2], "2GB")


def test_a_file_size_limit_is_named():
    batches = stoker.DataLoader([torch.ones(1 << 22)], num_workers=1)
    with file_limit(8 << 20):
        with pytest.raises(OSError, match=r"for a batch.*ulimit -f.*batch size"):
            list(batches)
        with pytest.raises(OSError, match=r"share\(\).*ulimit -f") as caught:
            stoker.share([bytes(9 << 20)])
    assert caught.value.errno == errno.EFBIG
    with file_limit(100_000), pytest.raises(OSError, match="ulimit -f"):
        list(batches)


@pytest.mark.parametrize("seconds", [math.inf, math.nan, 1e7, 1e300, 10**400], ids="abcde")
def test_an_endless_timeout(seconds):
    assert len(list(stoker.DataLoader(Calls(big, 4), num_workers=1, timeout=seconds))) == 4


@pytest.mark.parametrize("seconds", [math.inf, math.nan, 1e7, 1e300])
def test_an_endless_join(seconds):
    batches = iter(stoker.DataLoader(Calls(big, 4), num_workers=1))
    (worker,) = batches._workers
    worker.terminate()
    worker.join(seconds)
    assert not worker.is_alive()


@pytest.mark.parametrize("factor", [0.5, 2.5, math.inf, math.nan])
@pytest.mark.parametrize("workers", [1, "auto"])
def test_a_fractional_prefetch_factor_is_refused(workers, factor):
    with pytest.raises(TypeError, match="prefetch_factor must be a whole number"):
        iter(stoker.DataLoader(range(6), num_workers=workers, prefetch_factor=factor))


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return map(noisy, range(5))


@pytest.mark.parametrize("dataset", [Calls(noisy, 9), Stream()])
def test_a_huge_prefetch_factor_gives_torchs_batches(dataset):
    def build(loader):
        factor = 10**9 if loader is stoker.DataLoader else 20
        return loader(dataset, 2, num_workers=2, prefetch_factor=factor)

    assert_parity(build)


def test_a_huge_prefetch_factor_on_an_endless_sampler():
    options = {"sampler": itertools.repeat(1), "num_workers": 1, "prefetch_factor": 10**9}
    assert next(iter(stoker.DataLoader(range(4), schedule="dynamic", **options))) == 1
    with pytest.raises(ValueError, match=r"prefetch_factor.*at most 65536"):
        iter(stoker.DataLoader(range(4), **options))


class Abort(BaseException):
    pass


class Raising:
    def __init__(self, error):
        self.error = error

    def __len__(self):
        return 8

    def __getitem__(self, index):
        if index == 3:
            raise self.error
        return index


class RaisingAsync(Raising):
    async def __getitem__(self, index):
        return super().__getitem__(index)


class RaisingInTask(RaisingAsync):
    async def __getitem__(self, index):
        return await asyncio.create_task(super().__getitem__(index))


@pytest.mark.parametrize("error", [SystemExit, KeyboardInterrupt, GeneratorExit, Abort])
@pytest.mark.parametrize("kind", [Raising, RaisingAsync, RaisingInTask])
def test_any_exception_ends_a_concurrent_read(kind, error):
    with pytest.raises(error):
        list(stoker.DataLoader(kind(error), 2, threads=4))
    with pytest.raises(RuntimeError, match="exited unexpectedly"):
        list(stoker.DataLoader(kind(error), 2, threads=4, num_workers=1, timeout=PATIENCE))
    assert len(list(stoker.DataLoader(kind(error), sampler=[0, 1], threads=4))) == 2


def test_cache_keys_of_equal_values_that_mean_different_things():
    keys = [1, True, 1.0, torch.tensor(1.0), torch.tensor(1.0).double(), torch.tensor(True), "a"]
    keys += [np.timedelta64(1, unit) for unit in ("ns", "s", "Y")]
    keys += [enum.IntEnum(name, "A").A for name in ("Colour", "Shape")]
    keys += [enum.Enum(name, {"A": "a"}, type=str).A for name in ("Colour", "Shape")]
    cached = stoker.cache(repr, "1MB")
    assert list(map(cached, keys)) == list(map(repr, keys))
    assert {cached(one) for one in (np.uint8(1), torch.tensor(1))} == {"1"}


class Scaled:
    def __init__(self, factor):
        self.factor = factor
        self.load = stoker.cache(self.load, "1MB")

    def load(self, index):
        return self.factor * index

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return self.load(index)


def test_a_cached_method_is_refused_and_the_remedy_works():
    class Decorated:
        @stoker.cache
        def load(self, index=0):
            return index

        @staticmethod
        @stoker.cache
        def double(index):
            return 2 * index

        borrowed = stoker.cache(Path.with_suffix)

    with pytest.raises(TypeError, match=r"method load.*self\.load = stoker\.cache\(self\.load\)"):
        Decorated().load(1)
    assert Decorated().double(2) == 4
    assert Decorated().borrowed(Path("a"), ".b") == Path("a.b")
    parts = Scaled(2), Scaled(3)
    options = {"num_workers": 1, "collate_fn": first, "multiprocessing_context": "forkserver"}
    assert list(stoker.DataLoader(torch.utils.data.ConcatDataset(parts), **options)) == [0, 2, 0, 3]
    assert [part.load.info().samples for part in parts] == [2, 2]
