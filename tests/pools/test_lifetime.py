"""Errors arrive, nothing hangs, and no process is left."""

import ctypes
import gc
import multiprocessing.util
import os
import signal
import threading
import weakref
import zipfile

import numpy as np
import psutil
import pytest
import torch
from support import (
    FORK,
    PATIENCE,
    Calls,
    assert_gone,
    big,
    first,
    own_processes,
    process_id,
    run_script,
    started_script,
)
from torch.utils.data import IterableDataset

import stoker


class TwoArguments(Exception):
    def __init__(self, one, two):
        super().__init__(one, two)


def raising(error, at=2):
    def sample(index):
        if index == at:
            raise error
        return index

    return Calls(sample, 5)


@pytest.mark.parametrize("kind", [stoker.DataLoader, torch.utils.data.DataLoader])
@pytest.mark.parametrize(
    ("error", "raised"),
    [(ValueError("x"), ValueError), (KeyError("x"), KeyError), (TwoArguments(1, 2), RuntimeError)],
)
def test_an_error_comes_at_its_turn_and_the_epoch_goes_on(kind, error, raised):
    batches = iter(kind(raising(error), None, num_workers=2))
    assert [next(batches), next(batches)] == [0, 1]
    with pytest.raises(raised) as caught:
        next(batches)
    text = str(caught.value)
    assert f"Caught {type(error).__name__} in DataLoader worker process 0.\n" in text
    assert "in sample\n" in text
    assert list(batches) == [3, 4]


def test_an_error_of_a_local_class_keeps_its_type():
    class Local(Exception):
        pass

    with pytest.raises(Local):
        list(stoker.DataLoader(raising(Local()), num_workers=1))


def test_an_error_in_worker_init_fn_comes_with_that_workers_first_batch():
    loader = stoker.DataLoader(
        Calls(int), None, num_workers=2, worker_init_fn=lambda w: 1 / (1 - w)
    )
    batches = iter(loader)
    assert next(batches) == 0
    with pytest.raises(ZeroDivisionError, match="worker process 1"):
        next(batches)


class Dies:
    def __reduce__(self):
        os._exit(3)


class FailsToLoad:
    def __reduce__(self):
        return int, ("not a number",)


FAULTS = {
    "exit": (lambda _: os._exit(7), RuntimeError, "exit code 7.*exited unexpectedly"),
    "sys.exit": (lambda _: exit(0), RuntimeError, "exited unexpectedly"),
    "kill": (lambda _: os.kill(os.getpid(), signal.SIGKILL), RuntimeError, "SIGKILL"),
    "segfault": (lambda _: ctypes.string_at(0), RuntimeError, "(?s)SIGSEGV.*in string_at"),
    "death while pickling": (lambda _: Dies(), RuntimeError, "exit code 3"),
    "unpicklable": (lambda _: threading.Lock(), TypeError, "could not be pickled"),
    "not loadable": (lambda _: FailsToLoad(), ValueError, "not a number"),
    "graph": (lambda _: torch.ones(2, requires_grad=True) * 2, RuntimeError, "non-leaf"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_raises(fault):
    sample, raised, text = FAULTS[fault]
    with pytest.raises(raised, match=text):
        list(stoker.DataLoader(Calls(sample), num_workers=2, collate_fn=first))


def test_a_persistent_loader_works_again_after_a_death():
    loader = stoker.DataLoader(Calls(int, 50), None, num_workers=2, persistent_workers=True)
    batches = iter(loader)
    os.kill(batches._workers[0].pid, signal.SIGKILL)
    with pytest.raises(RuntimeError, match="exited unexpectedly"):
        list(batches)
    with pytest.raises(RuntimeError, match="earlier error"):
        next(batches)
    assert list(loader) == list(range(50))


def test_a_dead_launcher_raises_and_takes_its_workers_along():
    batches = iter(stoker.DataLoader(Calls(lambda _: signal.pause()), num_workers=2))
    workers = [psutil.Process(worker.pid) for worker in batches._workers]
    workers[0].parent().kill()
    with pytest.raises(RuntimeError, match="starts this loader's workers exited"):
        next(batches)
    assert_gone(workers)


def test_timeout_raises_and_the_batch_can_still_come():
    go = FORK.Event()
    batches = iter(stoker.DataLoader(Calls(lambda _: go.wait(), 1), num_workers=1, timeout=1))
    with pytest.raises(RuntimeError, match="timed out after 1 seconds"):
        next(batches)
    go.set()
    assert next(batches)


def test_out_of_order_batches_pass_a_slow_one():
    go = FORK.Event()
    dataset = Calls(lambda i: i if i or go.wait(PATIENCE) else None, 9)
    batches = iter(stoker.DataLoader(dataset, None, num_workers=2, in_order=False))
    early = [next(batches) for _ in range(7)]
    go.set()
    assert early == [1, 3, 4, 5, 6, 7, 8]
    assert list(batches) == [0, 2]


@pytest.mark.parametrize("persistent", [False, True])
def test_close_gives_everything_back_and_iter_starts_afresh(persistent):
    with stoker.DataLoader(Calls(big), num_workers=2, persistent_workers=persistent) as loader:
        batches = iter(loader)
        next(batches)
        loader.close()
        assert own_processes() == []
        with pytest.raises(RuntimeError, match="was closed"):
            next(batches)
        assert len(list(loader)) == 8
    assert own_processes() == []


def test_close_ends_a_worker_that_is_stuck_beyond_signals(monkeypatch):
    monkeypatch.setattr("stoker.pools.process.launcher.FINISH_SECONDS", 0.1)
    stuck = FORK.Event()

    def sample(_):
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        stuck.set()
        threading.Event().wait()

    with stoker.DataLoader(Calls(sample), num_workers=1) as loader:
        batches = iter(loader)
        assert stuck.wait(PATIENCE)
    assert batches._workers[0].exitcode == -signal.SIGKILL


def test_a_worker_that_is_ended_releases_its_locks(monkeypatch):
    monkeypatch.setattr("stoker.pools.process.launcher.UNWIND_SECONDS", PATIENCE)
    monkeypatch.setattr("stoker.pools.process.launcher.FINISH_SECONDS", 0.1)
    lock, holding = FORK.Lock(), FORK.Event()

    def sample(_):
        with lock:
            holding.set()
            threading.Event().wait()

    with stoker.DataLoader(Calls(sample), num_workers=1) as loader:
        _batches = iter(loader)
        assert holding.wait(PATIENCE)
    assert lock.acquire(block=False)


def test_the_next_iter_waits_for_the_sample_in_hand():
    begun, written = FORK.Event(), FORK.Value("b")

    def sample(_):
        begun.set()
        threading.Event().wait(1.5)  # a slow write, well within torch's five seconds
        written.value = True

    batches = iter(stoker.DataLoader(Calls(sample), num_workers=1))
    assert begun.wait(PATIENCE)
    del batches
    assert next(iter(stoker.DataLoader(Calls(lambda _: written.value))))


def test_exiting_workers_get_as_long_as_torch_waits_for_all(monkeypatch):
    monkeypatch.setattr("stoker.pools.process.launcher.FINISH_SECONDS", 0.5)
    saved = FORK.Value("b")

    def save():
        threading.Event().wait(0.8)
        saved.value = True

    def init(_):
        multiprocessing.util.Finalize(None, save, exitpriority=0)

    list(stoker.DataLoader(Calls(int), num_workers=8, worker_init_fn=init))
    assert saved.value


def test_the_loop_ends_after_its_workers():
    batches = iter(stoker.DataLoader(Calls(int), num_workers=2))
    assert len(list(batches)) == 8
    assert [worker.record.exitcode for worker in batches._workers] == [0, 0]


@pytest.mark.parametrize("persistent", [False, True])
def test_the_last_reference_ends_the_workers_without_the_collector(persistent):
    loader = stoker.DataLoader(Calls(process_id, 99), num_workers=2, persistent_workers=persistent)
    gc.disable()
    try:
        batches = iter(loader)
        workers = [psutil.Process(next(batches).item()) for _ in range(2)]
        del batches
        loader._iterator = None
        assert_gone(workers)
    finally:
        gc.enable()


def test_the_workers_can_be_joined_and_terminated(monkeypatch):
    monkeypatch.setattr("stoker.pools.process.launcher.FINISH_SECONDS", PATIENCE)
    batches = iter(stoker.DataLoader(Calls(int, 99), num_workers=2))
    ended, other = batches._workers
    ended.terminate()
    ended.join(PATIENCE)
    assert not ended.is_alive()
    assert other.is_alive()
    batches._shutdown_workers()
    other.join(PATIENCE)
    assert other.exitcode == 0


@pytest.mark.parametrize("ending", ["return", "kill"])
def test_no_process_outlives_the_trainer(tmp_path, ending):
    source = """
        import signal, stoker
        from support import Calls
        stoker.pools.process.launcher.FINISH_SECONDS = 0.1
        batches = iter(stoker.DataLoader(Calls(lambda _: signal.pause()), num_workers=2))
        print(len([worker.pid for worker in batches._workers]), flush=True)
        input()
    """
    with started_script(tmp_path, source) as trainer:
        assert trainer.stdout.readline() == "2\n"
        family = psutil.Process(trainer.pid).children(recursive=True)
        assert len(family) == 3
        if ending == "kill":
            trainer.kill()
        assert trainer.communicate("\n", PATIENCE) == ("", "")
        assert_gone(family, 2)


def test_output_is_printed_once(tmp_path):
    source = """
        import stoker
        from support import Calls
        print("before")
        with stoker.DataLoader(Calls(lambda i: print("sample") or i, 2), num_workers=2) as loader:
            list(loader)
    """
    assert run_script(tmp_path, source, PYTHONUNBUFFERED="") == "before\nsample\nsample\n"


def test_an_archive_opened_before_the_fork_reads_whole(tmp_path):
    contents = [np.random.default_rng(i).bytes(50_000) for i in range(200)]
    with zipfile.ZipFile(tmp_path / "data.zip", "w") as archive:
        for i, content in enumerate(contents):
            archive.writestr(str(i), content)
    with zipfile.ZipFile(tmp_path / "data.zip") as archive:
        dataset = Calls(lambda i: archive.read(str(i)), 200)
        assert list(stoker.DataLoader(dataset, None, num_workers=4)) == contents


def test_the_workers_of_a_stream_still_share_a_handle(tmp_path):
    (tmp_path / "bytes").write_bytes(bytes(range(200)))
    with open(tmp_path / "bytes", "rb", buffering=0) as file:

        class Stream(IterableDataset):
            def __iter__(self):
                return iter(lambda: file.read(1), b"")

        assert b"".join(sorted(stoker.DataLoader(Stream(), None, num_workers=2))) == bytes(
            range(200)
        )


def test_a_dropped_loader_lets_its_dataset_go():
    loader = stoker.DataLoader(Calls(int), num_workers=1)
    dataset = weakref.ref(loader.dataset)
    list(loader)
    del loader
    gc.collect()
    assert dataset() is None


def test_an_iterator_without_workers_holds_no_descriptor():
    before = psutil.Process().num_fds()
    iterators = [iter(stoker.DataLoader(Calls(int))) for _ in range(50)]
    assert [next(one) for one in iterators] == [0] * 50
    assert psutil.Process().num_fds() <= before
