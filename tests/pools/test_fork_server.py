"""Workers under spawn and forkserver."""

import collections
import os
import sqlite3
import sys
import threading
import types
from multiprocessing import resource_tracker, shared_memory

import numpy as np
import psutil
import pytest
import torch
from support import (
    PATIENCE,
    SPAWN,
    Calls,
    Shards,
    assert_gone,
    assert_parity,
    first,
    noisy,
    own_processes,
    run_script,
    started_script,
)
from torch.utils.data._utils.collate import default_collate_fn_map

import stoker


def spawned(dataset, workers=1, **options):
    options = {"collate_fn": first, "multiprocessing_context": "spawn"} | options
    return stoker.DataLoader(dataset, num_workers=workers, **options)


def launcher_id():
    return next(iter(spawned(Calls(lambda _: os.getppid(), 1))))


@pytest.mark.parametrize(
    ("context", "dataset"), [("spawn", Calls(noisy)), ("forkserver", Shards([5, 3]))]
)
def test_batches_equal_torchs(context, dataset):
    options = {"num_workers": 2, "multiprocessing_context": context, "persistent_workers": True}
    assert_parity(lambda kind: kind(dataset, 2, **options))


def test_one_launcher_serves_all_and_comes_back():
    pid = launcher_id()
    assert pid == launcher_id() != os.getpid()
    launcher = psutil.Process(pid)
    launcher.kill()
    assert launcher_id() != pid


def test_a_changed_environment_gets_a_new_launcher_and_old_workers_go_on(monkeypatch):
    dataset = Calls(lambda _: os.environ.get("STOKER_TEST"), 20)
    earlier = iter(spawned(dataset))
    monkeypatch.setenv("STOKER_TEST", "set")
    assert set(spawned(dataset)) == {"set"}
    assert list(earlier) == [None] * 20


def test_a_later_umask_reaches_the_workers():
    launcher_id()
    before = os.umask(0o77)
    try:
        assert list(spawned(Calls(lambda _: os.umask(0), 1))) == [0o77]
    finally:
        os.umask(before)


def test_local_classes_come_back_as_the_trainers_own():
    Key = collections.namedtuple("Key", "row")

    class Sample:
        marker = "the trainer's"

    class Oops(Exception):
        pass

    def read(key):
        Sample.marker = "a worker's"
        if key.row:
            raise Oops
        return Sample(), key

    batches = iter(spawned(Calls(read), sampler=[Key(0), Key(1)]))
    sample, key = next(batches)
    assert (type(sample), type(key), Sample.marker) == (Sample, Key, "the trainer's")
    with pytest.raises(Oops):
        next(batches)


def test_what_is_shared_stays_shared():
    tensor, private = torch.zeros(2).share_memory_(), torch.zeros(10_000)
    value, lock, queue = SPAWN.Value("i"), SPAWN.Lock(), SPAWN.Queue()
    block = shared_memory.SharedMemory(create=True, size=8)

    def read(index):
        with lock:
            tensor[0] += 1
            value.value += 1
            block.buf[0] += 1
        private[0] += 1
        queue.put(index)

    for _ in range(2):
        assert len(list(spawned(Calls(read, 4), 2))) == 4
    assert (tensor[0], value.value, block.buf[0], private[0]) == (8, 8, 8, 0)
    assert not private.is_shared()
    assert sorted(queue.get(timeout=PATIENCE) for _ in range(8)) == [0, 0, 1, 1, 2, 2, 3, 3]
    block.close()
    block.unlink()


def test_a_forked_worker_has_the_trainers_resource_tracker():
    """With a tracker of its own, it would unlink any SharedMemory that it has opened by name."""

    def tracker(_index=None):
        return os.fstat(resource_tracker.getfd()).st_ino

    expected = tracker()
    options = {"num_workers": 1, "multiprocessing_context": "fork"}
    assert list(stoker.DataLoader(Calls(tracker, 1), None, **options)) == [expected]


def test_more_shared_tensors_than_one_message_carries():
    tensors = [torch.full((1,), i).share_memory_() for i in range(300)]
    assert list(spawned(Calls(lambda _: sum(tensors).item(), 1))) == [sum(range(300))]


@pytest.mark.skipif(not psutil.LINUX, reason="reads private memory from /proc")
def test_a_big_array_is_not_held_once_for_each_worker():
    array, tensor = np.ones(200 << 20, np.uint8), torch.ones(200 << 20, dtype=torch.uint8)

    def read(_):
        total = int(array[::4096].sum()) + int(tensor[::4096].sum())
        array[0] = 0
        mappings = psutil.Process().memory_maps(grouped=False)
        return total, sum(mapping.anonymous for mapping in mappings if mapping.size > 150 << 20)

    for total, copied in spawned(Calls(read, 2), 2):
        assert total == 2 * (200 << 20) // 4096
        assert copied < 1 << 20
    assert array[0] == 1


def test_a_memmap_goes_as_its_path(tmp_path):
    np.save(tmp_path / "data.npy", np.arange(20.0).reshape(4, 5))
    whole = np.load(tmp_path / "data.npy", mmap_mode="r+")
    part, plain = whole[1:, ::-2], np.asarray(whole)[2]

    def read(_):
        plain[0] = -1
        return type(part), os.fspath(part.filename), part.tolist()

    assert list(spawned(Calls(read, 1))) == [(np.memmap, os.fspath(whole.filename), part.tolist())]
    assert whole[2, 0] == -1


def test_path_folder_dtype_and_registry_follow_the_trainers(tmp_path, monkeypatch):
    launcher_id()
    (tmp_path / "only_here.py").write_text("NAME = 'found'")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(default_collate_fn_map, complex, lambda batch, **_: sum(batch))
    dataset = Calls(lambda _: (__import__("only_here").NAME, os.getcwd(), torch.ones(1), 1j), 2)
    torch.set_default_dtype(torch.float64)
    try:
        ((names, folders, ones, total),) = spawned(dataset, batch_size=2, collate_fn=None)
    finally:
        torch.set_default_dtype(torch.float32)
    assert (names[0], folders[0], ones.dtype, total) == ("found", str(tmp_path), torch.float64, 2j)


@pytest.mark.parametrize("kind", ["lock", "connection", "file"])
def test_what_cannot_be_sent_is_named(kind):
    with open(__file__) as file:
        handle = {"lock": threading.Lock(), "connection": sqlite3.connect(""), "file": file}
        dataset = Calls(int)
        dataset.reader = types.SimpleNamespace(parent=dataset, handle=handle[kind])
        with pytest.raises(TypeError, match=r"^dataset.reader.handle cannot.*exclude=.*'fork'"):
            iter(spawned(dataset))
        assert list(spawned(dataset, exclude=["reader.handle"])) == list(range(8))
        assert dataset.reader.handle is handle[kind]
        handle["connection"].close()


def test_something_captured_by_a_function_is_named():
    lock = threading.Lock()
    with pytest.raises(TypeError, match=r"^collate_fn\.lock cannot be sent"):
        iter(spawned(Calls(int), collate_fn=lambda samples: lock and samples))


@pytest.mark.parametrize("context", ["fork", "spawn"])
@pytest.mark.parametrize("use", [len, bool, lambda x: x.items(), lambda x: x[0], lambda x: 1 + x])
def test_an_excluded_attribute_raises_on_use(context, use):
    class Uses(Calls):
        def __getitem__(self, index):
            return use(self.table)

    dataset = Uses(None)
    dataset.table = {}
    subset = torch.utils.data.Subset(dataset, [0])
    with pytest.raises(RuntimeError, match=r"dataset\.table was excluded"):
        list(spawned(subset, exclude="table", multiprocessing_context=context))
    assert dataset.table == {}


def test_excluding_a_missing_name_is_an_error_at_construction():
    with pytest.raises(ValueError, match=r"no instance attribute 'sise'\. It has: size"):
        stoker.DataLoader(Calls(int), exclude=["sise"])


def test_a_slow_fork_warns_once(monkeypatch):
    monkeypatch.setattr("stoker.engine.executors.group.SLOW_FORK_SECONDS", 0)
    loader = spawned(Calls(int), multiprocessing_context="fork")
    with pytest.warns(stoker.StokerWarning, match="forkserver") as caught:
        list(loader), list(loader)
    # Python 3.12 and later add their own warning to a fork in a process with threads.
    assert [one.filename for one in caught if one.category is stoker.StokerWarning] == [__file__]


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_fifty_idle_loaders_hold_no_process(context):
    loaders = [spawned(Calls(int, 2), multiprocessing_context=context) for _ in range(50)]
    assert all(list(loader) == [0, 1] for loader in loaders)
    assert_gone([process for process in own_processes() if process.ppid() != os.getpid()])
    assert len(own_processes()) <= 5  # launchers that wait to be reaped by the next iter()


def test_a_guarded_scripts_top_level_runs_in_each_worker(tmp_path):
    source = """
        import multiprocessing, sys, torch, stoker
        from PIL import ImageFile
        ImageFile.LOAD_TRUNCATED_IMAGES = True
        sys.stdout.write("top level\\n")
        stoker.warm()

        class Flags(torch.utils.data.Dataset):
            def __len__(self): return 4
            def __getitem__(self, i): return self, ImageFile.LOAD_TRUNCATED_IMAGES

        if __name__ == "__main__":
            assert multiprocessing.get_start_method(allow_none=True) is None
            multiprocessing.set_start_method("spawn")
            def guarded(samples): return samples[0]
            for _ in range(2):
                loader = stoker.DataLoader(Flags(), num_workers=2, collate_fn=guarded)
                print([type(x) is Flags and flag for x, flag in loader])
    """
    assert (
        run_script(tmp_path, source) == "top level\n" + f"top level\ntop level\n{[True] * 4}\n" * 2
    )


def test_a_script_without_a_guard_is_not_run_again(tmp_path):
    source = """
        import functools, stoker
        print("top level")
        SCALE = 3
        @functools.lru_cache
        def scaled(i): return SCALE * i
        class Numbers:
            def __len__(self): return 3
            def __getitem__(self, i): return scaled(i)
        options = dict(num_workers=1, multiprocessing_context="spawn")
        print(list(stoker.DataLoader(Numbers(), None, **options)))
    """
    assert run_script(tmp_path, source) == "top level\n[0, 3, 6]\n"


def test_loading_above_the_guard_is_an_error_and_no_fork_bomb(tmp_path):
    source = """
        import stoker
        list(stoker.DataLoader(range(3), num_workers=1, multiprocessing_context="spawn"))
        if __name__ == "__main__":
            pass
    """
    with started_script(tmp_path, source) as trainer:
        assert "Move that code under the guard" in trainer.communicate(timeout=PATIENCE)[1]


def test_an_import_that_starts_a_thread_is_each_workers_own(tmp_path):
    (tmp_path / "ticking.py").write_text(
        "import threading\n"
        "thread = threading.Thread(target=threading.Event().wait, daemon=True)\n"
        "thread.start()\n"
        "def read(_): return thread.is_alive()\n"
    )
    source = """
        import stoker, ticking, torch
        from support import Calls
        shared = torch.ones(1).share_memory_()
        dataset = Calls(lambda i: ticking.read(i) and shared.add_(1).item(), 2)
        options = dict(num_workers=1, multiprocessing_context="spawn")
        print(list(stoker.DataLoader(dataset, None, **options)))
    """
    assert run_script(tmp_path, source) == "[2.0, 3.0]\n"


@pytest.mark.skipif(sys.version_info < (3, 14), reason="fork is the default")
def test_the_default_start_method_gets_the_fork_server():
    assert (
        next(iter(stoker.DataLoader(Calls(lambda _: os.getppid()), num_workers=1))) == launcher_id()
    )


def test_files_and_generators_that_an_import_made_are_each_workers_own(tmp_path):
    (tmp_path / "bytes").write_bytes(bytes(range(200)))
    source = """
        import time, numpy as np, stoker
        FILE = open("bytes", "rb", buffering=0)
        LOOSE = np.random.default_rng()
        SEEDED = np.random.default_rng(0)
        class Data:
            def __len__(self): return 200
            def __getitem__(self, i):
                FILE.seek(i)
                time.sleep(0.001)
                return FILE.read(1)[0], LOOSE.random(), SEEDED.random()
        if __name__ == "__main__":
            rows = stoker.DataLoader(Data(), None, num_workers=2, multiprocessing_context="spawn")
            read, loose, seeded = zip(*rows)
            print(read == tuple(range(200)), len(set(loose)), len(set(seeded)))
    """
    assert run_script(tmp_path, source) == "True 200 100\n"


def test_excluding_does_not_finalize_the_trainers_dataset():
    class Closing(Calls):
        def __del__(self):
            self.closed.append(os.getpid())

    dataset = Closing(int)
    dataset.closed, dataset.lock = [], threading.Lock()
    assert list(spawned(dataset, exclude=["lock"])) == list(range(8))
    assert dataset.closed == []
