"""Kill and stall a loader's own processes at random, and check every sample.

`python tests/chaos.py KILLS` is the long form, which also watches memory and descriptors.
"""

import contextlib
import os
import random
import signal
import sys
import threading
import time
import warnings

import psutil
import torch

import stoker
from stoker.system.connections import Connection

SIZE, BATCH = 240, 8
CLEAR_ERRORS = ("exited unexpectedly",)


class Tearing(torch.utils.data.Dataset):
    """Some of its workers die half way through writing a message."""

    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        time.sleep(0.001)
        return torch.full((40_000,), index), bytes([index]) * 2000, index


def tear_a_write(_worker):
    rng, write = random.Random(os.getpid()), Connection.write

    def torn(self, data, files, block):
        if rng.random() < 0.01:
            write(self, data[: len(data) // 2], files, block)
            os.kill(os.getpid(), signal.SIGKILL)
        return write(self, data, files, block)

    Connection.write = torn


class Monkey(threading.Thread):
    """Signals only the loader's workers, and their parent if it is this process's child."""

    def __init__(self, seed):
        super().__init__(daemon=True)
        self.rng, self.workers = random.Random(seed), []
        self.kills, self.done = 0, threading.Event()

    def run(self):
        while not self.done.wait(self.rng.uniform(0, 0.06)):
            pids = [worker.record.pid for worker in list(self.workers) if worker.record.pid]
            with contextlib.suppress(psutil.Error, IndexError):
                self.strike(psutil.Process(self.rng.choice(pids)))

    def strike(self, worker):
        launcher = worker.parent()
        if launcher is None or launcher.ppid() != os.getpid():
            return
        victim = launcher if self.rng.random() < 0.08 else worker
        if self.rng.random() < 0.3:
            victim.suspend()
            time.sleep(self.rng.uniform(0, 0.03))
            victim.resume()
        elif victim.status() != psutil.STATUS_ZOMBIE:
            victim.kill()
            self.kills += 1


def check_epoch(loader, monkey):
    """After a clear error, go on from the loader's state. Returns how often that happened."""
    seen, errors = [], 0
    while len(seen) < SIZE:
        try:
            batches = iter(loader)
            monkey.workers = batches._workers
            for pixels, texts, indices in batches:
                assert (pixels.numpy() == indices.numpy()[:, None]).all()
                assert list(texts) == [bytes([i]) * 2000 for i in indices.tolist()]
                seen += indices.tolist()
        except RuntimeError as error:
            assert any(text in str(error) for text in CLEAR_ERRORS), error
            errors += 1
            loader.load_state_dict(loader.state_dict())
    assert sorted(seen) == list(range(SIZE)), "samples were lost or repeated"
    return errors


def run(seed, kills, on_epoch=lambda _kills: None, **options):
    """Returns the number of epochs, replaced workers and clear errors."""
    torch.manual_seed(seed)
    options = {"num_workers": 3, "max_restarts": 10, "worker_init_fn": tear_a_write} | options
    monkey, epochs, errors = Monkey(seed), 0, 0
    monkey.start()
    with warnings.catch_warnings(), stoker.DataLoader(Tearing(), BATCH, True, **options) as loader:
        warnings.simplefilter("ignore", UserWarning)
        try:
            while monkey.kills < kills:
                errors += check_epoch(loader, monkey)
                epochs += 1
                on_epoch(monkey.kills)
        finally:
            monkey.done.set()
            monkey.join()
        return epochs, loader.stats().restarts, errors


def soak(kills):
    me, readings = psutil.Process(), []

    def measure(done):
        if done > kills // 10:
            readings.append((me.memory_info().rss, me.num_fds()))

    options = {"schedule": "dynamic", "persistent_workers": True}
    epochs, restarts, errors = run(0, kills, measure, **options)
    fifth = max(1, len(readings) // 5)
    early, late = (
        [min(x) for x in zip(*part, strict=True)] for part in (readings[:fifth], readings[-fifth:])
    )
    print(f"{kills} kills in {epochs} epochs: {restarts} workers replaced, {errors} clear errors")
    print(f"memory {early[0] >> 20} MB to {late[0] >> 20} MB, descriptors {early[1]} to {late[1]}")
    assert late[0] < early[0] + (20 << 20), "memory grew"
    assert late[1] <= early[1] + 2, "descriptors grew"
    assert not [child for child in me.children() if "resource_tracker" not in str(child.cmdline())]


if __name__ == "__main__":
    soak(int(sys.argv[1]))
