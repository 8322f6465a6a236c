import gc
import itertools
import math
import multiprocessing
import os

import psutil
import pytest
from support import own_descriptors, own_processes

from stoker.engine.executors import group
from stoker.pools.process.session import finish_stopped
from stoker.system.memory import SharedMemory

# Where forkserver is the default, each of torch's own workers would otherwise import torch.
if "forkserver" in multiprocessing.get_all_start_methods():
    multiprocessing.set_forkserver_preload(["torch"])


@pytest.fixture(scope="session", autouse=True)
def quick_collections():
    """Keep the imported modules out of each collection that the leak check makes."""
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def no_fork_is_slow():
    """Warnings are errors here, and a busy machine can stall any fork."""
    group.SLOW_FORK_SECONDS = math.inf


@pytest.fixture(autouse=True)
def nothing_left_behind():
    """After each test, no process, descriptor or shared buffer of a loader remains."""
    before = own_descriptors()
    yield
    gc.collect()
    finish_stopped(wait=lambda session: session.stopped)
    _, alive = psutil.wait_procs(own_processes(), timeout=10)
    assert not alive
    assert own_descriptors() <= before
    assert not SharedMemory.addresses
    gc.freeze()  # what has survived need not be searched again after every later test
    if os.path.exists("/proc/self/maps"):
        with open("/proc/self/maps") as maps:
            assert [line for line in maps if "memfd:stoker" in line] == []


@pytest.fixture
def keeps_all(monkeypatch):
    """Keep the clock from deciding what the cache stores: each call counts as taking a second."""
    for module in "execution", "configured":
        ticks = itertools.count(0.0).__next__
        monkeypatch.setattr(f"stoker.compiler.memo.{module}.cpu_clock", ticks)


@pytest.fixture
def small_arrays_count(monkeypatch):
    """Have bytes become floats in one pass, however few they are."""
    monkeypatch.setattr("stoker.compiler.lazy.scope.MIN_BYTES", 1)
    monkeypatch.setattr("stoker.compiler.lowerings.mapped.MIN_SAVING", 0)
