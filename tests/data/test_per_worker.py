import copy
import functools
import os
import pickle
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor

import h5py
import lmdb
import pytest
import torch
from support import FORK, PATIENCE, Calls

import stoker


def hdf5_rows(folder):
    with h5py.File(folder / "rows.h5", "w") as file:
        file.create_dataset("rows", data=range(0, 80, 10), chunks=(2,), compression="gzip")
    handle = stoker.per_worker(functools.partial(h5py.File, folder / "rows.h5"))
    return handle, lambda index: int(handle()["rows"][index])


def lmdb_rows(folder):
    with lmdb.open(str(folder / "rows")) as store, store.begin(write=True) as writing:
        for index in range(8):
            writing.put(b"%d" % index, b"%d" % (10 * index))
    handle = stoker.per_worker(functools.partial(lmdb.open, str(folder / "rows"), readonly=True))
    return handle, lambda index: int(handle().begin().get(b"%d" % index))


def lmdb_transaction_rows(folder):
    hidden, _ = lmdb_rows(folder)
    handle = stoker.per_worker(lambda: {"reading": hidden._factory().begin()})
    return handle, lambda index: int(handle()["reading"].get(b"%d" % index))


def sqlite_rows(folder):
    handle = stoker.per_worker(functools.partial(sqlite3.connect, folder / "rows.db"))
    with handle() as database:
        database.execute("create table rows (value)")
        database.executemany("insert into rows values (?)", [(10 * i,) for i in range(8)])
    query = "select value from rows where rowid = ?"
    return handle, lambda index: handle().execute(query, (index + 1,)).fetchone()[0]


@pytest.mark.parametrize("loader_class", [stoker.DataLoader, torch.utils.data.DataLoader])
@pytest.mark.parametrize("build", [hdf5_rows, lmdb_rows, lmdb_transaction_rows, sqlite_rows])
def test_workers_read_real_files_that_the_trainer_has_open(build, loader_class, tmp_path):
    handle, read = build(tmp_path)
    assert read(3) == 30
    ours = id(handle())
    loader = loader_class(Calls(read), None, num_workers=2, multiprocessing_context=FORK)
    assert list(loader) == list(range(0, 80, 10))
    assert (read(4), id(handle())) == (40, ours)
    handle.close()


def test_each_process_opens_once_and_only_on_use():
    opens = FORK.Value("i", 0)

    def factory():
        with opens.get_lock():
            opens.value += 1
        return os.getpid()

    handle = stoker.per_worker(factory)
    assert opens.value == 0
    assert handle() == handle() == os.getpid()
    dataset = Calls(lambda _index: handle() == os.getpid())
    assert all(stoker.DataLoader(dataset, None, num_workers=2, multiprocessing_context=FORK))
    assert opens.value == 3


def test_a_worker_does_not_close_the_trainers_handle(tmp_path):
    handle = stoker.per_worker(lambda: open(tmp_path / "log", "a"))  # noqa: SIM115
    handle().write("once")
    dataset = Calls(lambda _index: handle().closed)
    assert not any(stoker.DataLoader(dataset, None, num_workers=2, multiprocessing_context=FORK))
    handle.close()
    assert (tmp_path / "log").read_text() == "once"


def test_threads_share_one_handle_and_a_fork_during_the_opening_is_not_stuck():
    trainer, opening, proceed = os.getpid(), threading.Event(), threading.Event()

    def factory():
        if os.getpid() == trainer:
            opening.set()
            proceed.wait(PATIENCE)
        return object()

    handle = stoker.per_worker(factory)
    with ThreadPoolExecutor(3) as pool:
        calls = [pool.submit(handle) for _ in range(3)]
        assert opening.wait(PATIENCE)
        child = FORK.Process(target=handle)
        child.start()
        child.join(PATIENCE)
        proceed.set()
    assert child.exitcode == 0
    assert len({call.result() for call in calls}) == 1


class Owner:
    def __init__(self):
        self.handle = stoker.per_worker(self.open)

    def open(self):
        return threading.Lock()


@stoker.per_worker
def decorated():
    return threading.Lock()


def test_only_the_factory_is_pickled_or_copied():
    for handle in Owner().handle, decorated:
        opened = handle()
        for other in pickle.loads(pickle.dumps(handle)), copy.deepcopy(handle), copy.copy(handle):
            assert other() is other() is not opened


def test_after_a_failure_or_a_close_it_opens_again(tmp_path):
    handle = stoker.per_worker((tmp_path / "late").open)
    with pytest.raises(FileNotFoundError):
        handle()
    (tmp_path / "late").touch()
    first = handle()
    handle.close()
    assert first.closed
    assert not handle().closed
    handle.close()
    handle.close()


def test_a_handle_in_place_of_a_factory_is_explained():
    with pytest.raises(TypeError, match="a function that opens the handle"):
        stoker.per_worker("data.h5")


@pytest.mark.parametrize("wrapped", [True, False])
def test_lmdb_open_can_be_sent_though_it_names_no_module(tmp_path, wrapped):
    with lmdb.open(str(tmp_path)) as store, store.begin(write=True) as writing:
        writing.put(b"key", b"value")
    factory = functools.partial(lmdb.open, str(tmp_path), readonly=True)
    if wrapped:  # through pickle, as under torch's loader
        factory = pickle.loads(pickle.dumps(stoker.per_worker(factory)))
    dataset = Calls(lambda _: factory().begin().get(b"key"), 1)
    loader = stoker.DataLoader(dataset, None, num_workers=1, multiprocessing_context="forkserver")
    assert list(loader) == [b"value"]
