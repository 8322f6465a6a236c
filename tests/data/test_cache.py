import copy
import errno
import os
import pickle
import random
import signal
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from support import FORK, PATIENCE, Calls, Shards, assert_same, seed_all, trainer_draws
from test_share import assorted
from torch.utils.data import Subset

import stoker
from stoker.system import limits
from stoker.system.block import Block


class Counted(torch.utils.data.Dataset):
    """Counts how often each sample is read, over all processes."""

    def __init__(self, size=32, floats=1000):
        self.reads, self.floats = FORK.Array("i", size), floats

    def __len__(self):
        return len(self.reads)

    def __getitem__(self, index):
        with self.reads.get_lock():
            self.reads[index] += 1
        return torch.full((self.floats,), float(index)), index


class Batched(Counted):
    def __getitems__(self, indices):
        self.asked = indices
        return [self[index] for index in indices]


def assert_right(sample, index):
    assert sample[1] == index
    assert sample[0].eq(index).all()


def allocated(cached):
    return os.fstat(cached._home.store.block.descriptor).st_blocks * 512


def forked(function, *arguments):
    process = FORK.Process(target=function, args=arguments)
    process.start()
    return process


def exit_code(process):
    process.join(PATIENCE)
    return process.exitcode


@pytest.mark.parametrize("compress", [None, "lz4", "zstd"])
def test_a_hit_equals_the_sample(compress):
    items = [*assorted(), assorted()]
    cached = stoker.cache(items, compress=compress)
    for _ in range(2):
        assert_same(list(cached), items)
    assert cached.info()[:3] == (len(items),) * 3
    assert all(x.data_ptr() % 64 == 0 for x in cached[len(items) - 1] if type(x) is torch.Tensor)


@pytest.mark.parametrize("compress", ["lz4", "zstd"])
def test_compression_makes_room_and_never_costs_any(compress):
    def used(sample, method):
        cached = stoker.cache([sample], "1MB", method)
        assert cached[0] == cached[0] == sample
        return cached.info().used_bytes

    assert used(bytes(500_000), compress) < used(bytes(500_000), None) / 10
    noise = os.urandom(100_000)
    assert used(noise, compress) <= used(noise, None)


def test_changing_a_sample_changes_nothing_else():
    cached = stoker.cache(Calls(lambda _: [torch.zeros(3), np.zeros(3), [0]]))
    for _ in range(3):
        for part in cached[0]:
            assert part[0] == 0
            part[0] = 1


def test_the_transform_runs_on_every_read():
    source = Counted()
    cached = stoker.cache(source, transform=lambda sample: sample[0].add_(torch.rand(())))
    values = {cached[3][0].item() for _ in range(4)}
    assert len(values) == 4
    assert all(3 <= value <= 4 for value in values)
    assert source.reads[3] == 1


def test_a_full_cache_keeps_what_it_has():
    source = Counted(200, floats=4096)
    half = 100 * 4096 * 4
    cached = stoker.cache(source, half)
    loader = stoker.DataLoader(cached, 10, True, num_workers=3, multiprocessing_context=FORK)
    for _ in range(3):
        for values, indices in loader:
            assert values.eq(indices[:, None]).all()
    info = cached.info()
    assert 97 <= info.samples <= 100
    assert (info.hits, info.misses) == cached._stoker_counts()
    assert (info.hits, info.hits + info.misses) == (2 * info.samples, 600)
    assert sorted(source.reads) == [1] * info.samples + [3] * (200 - info.samples)
    assert info.used_bytes <= half
    assert allocated(cached) <= half


def test_one_huge_sample_does_not_shut_out_the_rest():
    cached = stoker.cache([bytes(20_000), b"small"], "10kB")
    assert list(cached) == list(cached) == [bytes(20_000), b"small"]
    assert cached.info()[:3] == (1, 3, 1)


def fill(cached):
    for index in range(len(cached)):
        assert_right(cached[index], index)
    return cached.info().samples


def test_caches_of_default_size_share_half_of_the_free_memory(monkeypatch):
    monkeypatch.setattr(limits, "free_memory", lambda: 2_100_000)
    first, second = (stoker.cache(Counted(8, floats=25_000)) for _ in range(2))
    assert first.info().max_bytes == second.info().max_bytes == 1_050_000
    assert exit_code(forked(fill, first)) == 0
    assert (first.info().samples, fill(second)) == (8, 2)
    assert fill(stoker.cache(Counted(8, floats=25_000), "1MB")) == 8
    del first
    assert fill(second) == 8


def test_ranks_share_the_budget_and_a_killed_one_frees_its_part(monkeypatch, tmp_path):
    monkeypatch.setattr(limits, "free_memory", lambda: 2_100_000)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    ours, theirs = FORK.Pipe()

    def other_rank():
        theirs.send(fill(_cached := stoker.cache(Counted(8, floats=25_000))))
        signal.pause()

    rank = forked(other_rank)
    with ours, theirs:
        assert ours.poll(PATIENCE) and ours.recv() == 8
    cached = stoker.cache(Counted(8, floats=25_000))
    held = fill(cached)
    rank.kill()
    assert (held, exit_code(rank)) == (2, -signal.SIGKILL)
    iter(stoker.DataLoader(cached))
    assert fill(cached) == 8


def test_memory_is_given_back_when_the_machine_runs_short(monkeypatch):
    monkeypatch.setattr(limits, "free_memory", lambda: 4_000_000)
    cached, fixed = (stoker.cache(Counted(16, floats=25_000), size) for size in (None, "2MB"))
    assert fill(cached) == fill(fixed) == 16
    before = allocated(cached)
    monkeypatch.setattr(limits, "free_memory", lambda: 450_000)
    iter(stoker.DataLoader(range(4)))
    assert (cached.info().samples, fixed.info().samples) == (10, 16)
    assert sys.platform != "linux" or allocated(cached) < before - 550_000
    monkeypatch.setattr(limits, "free_memory", lambda: 4_000_000)
    assert fill(cached) == 16
    assert list(cached.source.reads) == [1] * 10 + [2] * 6


def test_it_stops_growing_before_memory_runs_short(monkeypatch):
    monkeypatch.setattr(limits, "free_memory", lambda: 800_000_000)
    cached = stoker.cache(Counted(40, floats=250_000))
    cached[0]
    monkeypatch.setattr(limits, "free_memory", lambda: 150_000_000)
    assert 1 <= fill(cached) <= 17


def test_a_machine_without_room_only_costs_hits(monkeypatch):
    def no_space(*_arguments):
        raise OSError(errno.ENOSPC, "full")

    cached = stoker.cache(Counted())
    monkeypatch.setattr(os, "pwrite", no_space)
    assert_right(cached[1], 1)
    assert cached.info().samples == 0


def test_clear_empties_it_for_every_process_and_frees_the_memory():
    items = [bytes(1_000_000)]
    cached = stoker.cache(items, "8MB")
    assert cached[0] == items[0]
    items[0] = b"new"
    assert cached[0] != b"new"
    assert exit_code(forked(cached.clear)) == 0
    assert cached.info().samples == 0
    assert sys.platform != "linux" or allocated(cached) < 100_000
    assert cached[0] == cached[0] == b"new"


def test_a_sample_read_before_a_clear_is_not_kept():
    cached = stoker.cache(lambda _key: cached.clear())
    cached(0)
    assert cached.info().samples == 0


def test_a_record_overwritten_while_it_is_read_is_a_miss(monkeypatch):
    cached, read_into = stoker.cache(Counted()), Block.read_into

    def interrupted(*arguments):
        cached.clear()
        cached[2]
        read_into(*arguments)

    cached[1]
    monkeypatch.setattr(Block, "read_into", interrupted)
    assert_right(cached[1], 1)


def test_processes_and_threads_read_write_drop_and_clear_at_once():
    cached = stoker.cache(lambda key: bytes([key % 256]) * (key * 37 % 3000), "400kB")

    def churn(seed):
        for key in random.Random(seed).choices(range(400), k=1500):
            assert cached(key) == cached.source(key)
            if key == 0:
                cached.clear()
            if key == 1:
                cached._home.store.drop({*list(cached._home.store.keys())[seed % 5 :: 3]})

    def threads(seed):
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(churn, range(seed, seed + 3)))

    assert list(map(exit_code, [forked(threads, 10 * n) for n in range(3)])) == [0, 0, 0]
    assert sum(cached._stoker_counts()) == 9 * 1500


@pytest.mark.parametrize("writes", [0, 2, 4])
def test_a_worker_killed_in_a_write_blocks_nobody_and_leaves_nothing_wrong(writes):
    cached = stoker.cache(Counted())
    ours, theirs = FORK.Pipe()

    def stall_in_a_write():
        write, left = Block.write, iter(range(writes, -1, -1))

        def half_a_write(block, data, offset):
            if next(left):
                return write(block, data, offset)
            write(block, data[: len(data) // 2], offset)
            theirs.send("holding the lock")
            return signal.pause()

        Block.write = half_a_write
        cached[5]

    cached[4]
    victim = forked(stall_in_a_write)
    with ours, theirs:
        assert ours.poll(PATIENCE)
    assert_right(cached[4], 4)
    waiting = forked(cached.__getitem__, 6)
    victim.kill()
    assert (exit_code(victim), exit_code(waiting)) == (-signal.SIGKILL, 0)
    for index in (4, 5, 6, 5):
        assert_right(cached[index], index)
    assert cached.source.reads[4:7] == [1, 2, 1]


def test_a_function_is_cached_by_its_arguments():
    calls = []
    cached = stoker.cache(lambda *a, **k: calls.append((a, k)) or len(calls))
    keys = [1, "1", b"1", 1.0, True, None, (1,), [1], (1, 2), (12,), slice(1), np.arange(2), -1]
    for _ in range(2):
        assert [cached(key) for key in keys] == list(range(1, len(keys) + 1))
    assert cached(np.uint8(1)) == cached(torch.tensor(1)) == cached(1)
    assert cached(Path("1")) == cached("1")
    assert cached(1, a=2, b=3) == cached(1, b=3, a=2) != cached(1, 2) != cached((1, 2))
    with pytest.raises(TypeError, match="as a key"):
        cached(threading.Lock())


def test_many_keys_are_all_found_again():
    cached = stoker.cache(lambda key: -key, "600kB")
    for _ in range(2):
        assert [cached(key) for key in range(5000)] == [-key for key in range(5000)]
    assert cached.info()[:3] == (5000, 5000, 5000)


def test_an_error_of_the_source_is_raised_and_not_kept(tmp_path):
    cached = stoker.cache(Path.read_bytes)
    with pytest.raises(FileNotFoundError):
        cached(tmp_path / "late")
    (tmp_path / "late").write_bytes(b"here")
    assert cached(tmp_path / "late") == b"here"


def test_attributes_are_the_sources():
    source = Counted()
    cached = stoker.cache(source)
    assert (len(cached), cached.floats, cached.source) == (32, 1000, source)
    assert "floats" in dir(cached)
    cached.floats, cached.transform = 3, len
    assert (source.floats, cached[0], hasattr(source, "transform")) == (3, 2, False)
    with pytest.raises(AttributeError, match="missing"):
        _ = cached.missing
    assert all(name in vars(cached) for name in cached._stoker_parts())


def test_a_batched_source_is_asked_only_for_the_misses():
    source = Batched()
    cached = stoker.cache(source, transform=lambda sample: sample[1])
    assert cached.__getitems__([1, 3]) == [1, 3]
    assert next(iter(torch.utils.data.DataLoader(cached, 4))).tolist() == [0, 1, 2, 3]
    assert source.asked == [0, 2]
    assert cached._stoker_counts() == (2, 4)
    assert not hasattr(stoker.cache(Subset(Counted(), [1])), "__getitems__")
    source.__getitems__ = lambda indices: torch.zeros(len(indices))
    with pytest.raises(TypeError, match="one sample for each index"):
        cached.__getitems__([9])


def test_a_pickled_or_deep_copy_starts_empty():
    cached = stoker.cache(["a", "b"], "1MB", "lz4", str.upper)
    cached[0]
    for other in pickle.loads(pickle.dumps(cached)), copy.deepcopy(cached):
        assert (other.info().samples, other.info().max_bytes) == (0, 1_000_000)
        assert list(other) == ["A", "B"]
    assert copy.copy(cached).info().samples == cached.info().samples == 1


def own_generator():
    source = Calls(lambda _: source.rng.random())
    source.rng = np.random.default_rng(0)
    return source


@pytest.mark.parametrize(
    ("build", "name"),
    [
        (lambda: Calls(lambda _: random.random()), "random"),
        (lambda: Calls(lambda _: np.random.rand()), "numpy.random"),
        (lambda: Calls(lambda index: index > 2 and torch.rand(1)), "torch"),
        (own_generator, "its attribute rng"),
    ],
)
def test_a_random_source_is_warned_of_once(build, name):
    cached = stoker.cache(build())
    with pytest.warns(UserWarning, match=f"from {name}.*transform=") as caught:
        [cached[index] for index in range(8)]
    assert len(caught) == 1
    assert caught[0].filename == __file__


def test_in_threads_only_the_sources_own_draws_count():
    with ThreadPoolExecutor(1) as pool, ThreadPoolExecutor(1) as other:
        innocent = stoker.cache(lambda _: other.submit(trainer_draws).result())
        pool.submit(innocent, 0).result()
        for draw in (lambda _: random.choice("ab")), (lambda _: torch.rand(1)):
            with pytest.warns(UserWarning, match="drew random numbers"):
                pool.submit(stoker.cache(draw), 0).result()


@pytest.mark.parametrize("kind", [Counted, Batched])
def test_preload_reads_what_is_missing_and_leaves_the_random_stream(kind, capfd):
    seed_all(0)
    expected = trainer_draws()
    seed_all(0)
    source = kind(50)
    cached = stoker.cache(source, transform=pytest.fail)
    cached.preload([7], multiprocessing_context=FORK, progress=False)
    assert capfd.readouterr().err == ""
    assert cached.preload(multiprocessing_context=FORK, num_workers=2).preload() is cached
    assert "49/49" in capfd.readouterr().err
    assert list(source.reads) == [1] * 50
    assert cached.info()[:3] == (0, 0, 50)
    assert trainer_draws() == expected


def test_preload_stops_when_the_cache_is_full():
    source = Counted(5000)
    cached = stoker.cache(source, "100kB")
    cached.preload(num_workers=2, multiprocessing_context=FORK, progress=False)
    assert 20 <= cached.info().samples <= sum(source.reads) <= 30


def test_preload_of_a_function_takes_its_keys(tmp_path):
    cached = stoker.cache(Path.read_text)
    with pytest.raises(TypeError, match=r"preload\(paths\)"):
        cached.preload()
    path = tmp_path / "file"
    with pytest.raises(FileNotFoundError):
        cached.preload([path], multiprocessing_context=FORK, progress=False)
    path.write_text("kept")
    cached.preload([path], multiprocessing_context=FORK, progress=False)
    path.unlink()
    assert cached(path) == "kept"


@pytest.mark.parametrize(
    ("arguments", "kind", "message"),
    [
        ({"source": 3}, TypeError, "a dataset or a function"),
        ({"source": "folder"}, TypeError, "a dataset or a function"),
        ({"source": Counted}, TypeError, "a dataset or a function"),
        ({"source": Shards([1])}, TypeError, "Cache the function"),
        ({"max_bytes": "plenty"}, ValueError, "max_bytes"),
        ({"max_bytes": 8}, ValueError, "counts bytes"),
        ({"max_bytes": "900TB"}, ValueError, "between"),
        ({"compress": True}, ValueError, '"lz4", "zstd" or None'),
        ({"transform": "flip"}, TypeError, "transform"),
        ({"name": ""}, ValueError, "name"),
    ],
)
def test_bad_input_is_explained(arguments, kind, message):
    with pytest.raises(kind, match=message):
        stoker.cache(**{"source": []} | arguments)


def test_a_missing_codec_and_an_unpicklable_sample_are_explained(monkeypatch):
    monkeypatch.setitem(sys.modules, "zstandard", None)
    with pytest.raises(ImportError, match="pip install zstandard"):
        stoker.cache([], compress="zstd")
    with pytest.raises(TypeError, match="can be pickled"):
        stoker.cache([threading.Lock()])[0]
