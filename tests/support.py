"""Datasets and checks that several test files use."""

import contextlib
import multiprocessing
import os
import random
import subprocess
import sys
import textwrap
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import psutil
import torch
from torch.utils.data import Dataset, IterableDataset, get_worker_info

import stoker
from stoker.pools.process import fork_server
from stoker.system import forks
from stoker.system.memory import File
from stoker.transport.channel import Channel

FORK = multiprocessing.get_context("fork") if hasattr(os, "fork") else None
SPAWN = multiprocessing.get_context("spawn")
PATIENCE = 240 if os.name == "nt" else 60  # under Wine, importing torch takes ten seconds


class Calls(Dataset):
    """Sample i is `function(i)`."""

    def __init__(self, function, size=8):
        self.function, self.size = function, size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return self.function(index)


def noisy(index):
    return index, random.random(), np.random.rand(2), torch.rand(3)


def big(index):
    return torch.full((64, 256), float(index))


def process_id(_index):
    return os.getpid()


def first(samples):
    return samples[0]


class Shards(IterableDataset):
    """Each worker's stream has its own length."""

    def __init__(self, lengths, function=noisy):
        self.lengths, self.function = lengths, function

    def __iter__(self):
        info = get_worker_info()
        worker = info.id if info else 0
        return (self.function(100 * worker + i) for i in range(self.lengths[worker]))


class Counting(IterableDataset):
    """A stream that keeps its own state, by torchdata's convention."""

    def __init__(self, length, function=int):
        self.length, self.function, self.start, self.place = length, function, 0, 0

    def __iter__(self):
        info = get_worker_info()
        self.place, self.start = self.start, 0
        while self.place < self.length:
            self.place += 1
            yield self.function(100 * (info.id if info else 0) + self.place - 1)

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.start = state["place"]


def seed_all(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def trainer_draws():
    return random.random(), np.random.rand(), torch.rand(()).item()


def assert_same(got, expected):
    """Equal in type, layout and every bit."""
    assert type(got) is type(expected)
    if isinstance(expected, torch.Tensor):
        assert_same_tensor(got, expected)
    elif isinstance(expected, np.ndarray):
        assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
        assert got.flags.writeable == expected.flags.writeable
        assert got.flags.f_contiguous == expected.flags.f_contiguous
        assert got.tolist() == expected.tolist()
    elif isinstance(expected, Mapping):
        assert_same(list(got.items()), list(expected.items()))
    elif isinstance(expected, (list, tuple)):
        assert len(got) == len(expected)
        for left, right in zip(got, expected, strict=True):
            assert_same(left, right)
    elif hasattr(expected, "__dict__"):
        assert_same(vars(got), vars(expected))
    else:
        assert got == expected


def assert_same_tensor(got, expected):
    for name in ("dtype", "layout", "requires_grad", "is_nested", "device"):
        assert getattr(got, name) == getattr(expected, name)
    if expected.is_nested:
        assert_same(got.unbind(), expected.unbind())
    elif expected.layout != torch.strided:
        assert torch.equal(got.to_dense(), expected.to_dense())
    else:
        assert (got.shape, got.stride()) == (expected.shape, expected.stride())
        assert expected.is_meta or torch.equal(got, expected)


def run_epochs(loader, epochs, stop_after=None):
    """Every batch, and a draw from the trainer's own generators after each."""
    seen = []
    for _ in range(epochs):
        for count, batch in enumerate(loader, 1):
            seen.append((batch, trainer_draws()))
            if count == stop_after:
                break
        seen.append(trainer_draws())
    return seen


def assert_parity(build, epochs=2, stop_after=None):
    """`build(loader_class)` gives the same run under stoker as under torch."""
    runs = []
    for loader_class in (stoker.DataLoader, torch.utils.data.DataLoader):
        seed_all(7)
        runs.append(run_epochs(build(loader_class), epochs, stop_after))
    assert_same(*runs)


def is_fork_server(process):
    return process.ppid() == os.getpid() and "fork_server_main" in " ".join(process.cmdline())


def own_processes():
    """The launchers and workers of this process, but for those that serve all loaders."""
    found, helpers = [], ("resource_tracker", "forkserver import", "shm_manager")
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            line = " ".join(process.cmdline())
            if not any(x in line for x in helpers) and not is_fork_server(process):
                found.append(process)
    return found


def own_descriptors():
    files = [x for x in list(forks._registered) if type(x) in (File, Channel)]
    files = [x for x in files if x is not getattr(fork_server._keeper._current, "requests", None)]
    return sum(not x.ended if type(x) is Channel else x.descriptor >= 0 for x in files)


def shared_bytes(process=None):
    """The resident size of a process's stoker buffers."""
    maps = (process or psutil.Process()).memory_maps(grouped=False)
    return sum(entry.rss for entry in maps if "memfd:stoker" in entry.path)


def script_command(folder, source, name="script.py"):
    path = Path(folder) / name
    path.write_text(textwrap.dedent(source), encoding="utf-8")
    return [sys.executable, str(path)]


def script_environment(**extra):
    paths = filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")])
    return os.environ | {"PYTHONPATH": os.pathsep.join(paths)} | extra


def run_script(folder, source, *arguments, prefix=(), **environment):
    """Run a program in a fresh interpreter. It must succeed; returns what it printed."""
    done = subprocess.run(
        [*prefix, *script_command(folder, source), *arguments],
        capture_output=True,
        text=True,
        timeout=PATIENCE + 30,
        env=script_environment(**environment),
        cwd=folder,
        check=False,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "Traceback" not in done.stderr, done.stderr
    return done.stdout


@contextlib.contextmanager
def started_script(folder, source, *arguments):
    """A running program, with pipes to talk to it."""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = [*script_command(folder, source), *arguments]
    with subprocess.Popen(command, **pipes, text=True, env=script_environment()) as program:
        try:
            yield program
        finally:
            program.kill()


def assert_gone(processes, seconds=PATIENCE):
    """An orphan stays a zombie until init gets to it, and holds nothing meanwhile."""
    _, left = psutil.wait_procs(processes, timeout=seconds)
    for process in left:
        with contextlib.suppress(psutil.NoSuchProcess):
            assert process.status() == psutil.STATUS_ZOMBIE
