"""Shared buffers are recycled, and never under a batch that someone still holds."""

import math
import os
import shutil
import subprocess

import psutil
import pytest
import torch
from support import FORK, PATIENCE, Calls, big, first, run_script, shared_bytes
from torch.utils.data import default_collate

import stoker
from stoker.pools.process.session import finish_stopped
from stoker.transport import buffers
from stoker.transport.buffers import BufferPool, DroppedBuffer, NewBuffer
from stoker.transport.codec import buffers_of, serialize

linux_only = pytest.mark.skipif(not psutil.LINUX, reason="reads /proc")

VIEWS = {
    "whole": lambda batch: batch,
    "slice": lambda batch: batch[0, 3:5],
    "numpy": lambda batch: batch.numpy()[0],
    "dlpack": torch.from_dlpack,
    "storage": lambda batch: torch.empty(0).set_(batch.untyped_storage()),
    "autograd": lambda batch: (torch.ones((), requires_grad=True) * batch).grad_fn,
}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("collate", [None, first])
def test_a_kept_view_never_changes(view, collate):
    loader = stoker.DataLoader(Calls(big, 60), num_workers=2, collate_fn=collate)
    kept = {i: VIEWS[view](batch) for i, batch in enumerate(loader) if i % 7 == 0}
    loader.close()
    for i, held in kept.items():
        assert (getattr(held, "_saved_other", held) == i).all()


def test_a_kept_array_never_changes():
    loader = stoker.DataLoader(Calls(lambda i: big(i).numpy(), 40), num_workers=1, collate_fn=first)
    kept = {i: batch[1:] for i, batch in enumerate(loader) if i % 7 == 0}
    assert all((held == i).all() for i, held in kept.items())


def test_buffers_are_recycled():
    loader = stoker.DataLoader(Calls(big, 200), 2, num_workers=1)
    assert len({batch.data_ptr() for batch in loader}) <= 6


def test_samples_of_many_sizes_share_one_size_of_buffer():
    made = []
    pool = BufferPool(made.append)
    for sizes in [4000, 2100, 2700, 3300], [3900] * 4:
        held = [pool.empty((size << 10,), torch.uint8) for size in sizes]
        assert [len(tensor) >> 10 for tensor in held] == sizes
        held.clear()
    assert [new.size for new in made] == [4 << 20] * 4


@pytest.mark.parametrize(("seconds", "dropped"), [(0, 3), (math.inf, 0)])
def test_spare_buffers_go_once_they_have_been_idle_for_long(monkeypatch, seconds, dropped):
    monkeypatch.setattr(buffers, "_IDLE_SECONDS", seconds)
    told = []
    pool = BufferPool(told.append)
    held = [pool.empty((1 << 16,), torch.uint8) for _ in range(4)]
    held.clear()
    for _ in range(200):
        batch = pool.lend(serialize([pool.empty((1 << 16,), torch.uint8)]))
        pool.take_back(buffers_of(batch), [])
    assert [type(one) for one in told] == [NewBuffer] * 4 + [DroppedBuffer] * dropped


def test_a_collate_that_keeps_and_rewrites_its_result():
    previous = []

    def collate(samples):
        for old in previous:
            old.fill_(-1)
        previous[:] = [default_collate(samples)]
        return previous[0]

    batches = list(stoker.DataLoader(Calls(big, 9), num_workers=1, collate_fn=collate))
    assert [batch.unique().item() for batch in batches] == list(range(9))


def test_a_batch_held_during_a_fork_stays_whole_in_the_child():
    batches = iter(stoker.DataLoader(Calls(big, 40), num_workers=1))
    held, go = [next(batches)], FORK.Event()

    def check():
        go.wait(PATIENCE)
        os._exit(0 if (held[0].numpy() == 0).all() else 1)

    child = FORK.Process(target=check)
    child.start()
    held.clear()
    assert sum(1 for _ in batches) == 39
    go.set()
    child.join(PATIENCE)
    assert child.exitcode == 0


def test_past_the_limit_on_mappings_batches_are_copied(monkeypatch):
    monkeypatch.setattr(buffers, "MAX_LEASES", 5)
    batches = list(stoker.DataLoader(Calls(big, 50), num_workers=2))
    assert len(buffers._leased) == 5
    assert [batch.unique().item() for batch in batches] == list(range(50))


def test_ten_thousand_batches_under_a_low_descriptor_limit(tmp_path):
    source = """
        import resource, torch, stoker
        from support import Calls
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        dataset = Calls(lambda i: (torch.full((4096,), i, dtype=torch.int32), i), 10_000)
        kept = list(stoker.DataLoader(dataset, num_workers=2))
        print(sum(x[0, -1] == i == y for i, (x, y) in enumerate(kept)).item())
    """
    assert run_script(tmp_path, source) == "10000\n"


def test_a_small_dev_shm_does_not_matter(tmp_path):
    mount = 'mount -t tmpfs -o size=64m tmpfs /dev/shm && exec "$@"'
    prefix = ["unshare", "--mount", "sh", "-c", mount, "sh"]
    if not shutil.which("unshare") or subprocess.run([*prefix, "true"], check=False).returncode:
        pytest.skip("needs the right to mount in a namespace of its own")
    source = """
        import torch, stoker
        from support import Calls
        loader = stoker.DataLoader(Calls(lambda i: torch.ones(10_000_000), 6), 2, num_workers=2)
        print(sum(batch.numel() for batch in loader))
    """
    assert run_script(tmp_path, source, prefix=prefix) == "60000000\n"


@linux_only
@pytest.mark.parametrize("persistent", [False, True])
def test_memory_and_descriptors_stay_flat_over_fifty_epochs(persistent):
    loader = stoker.DataLoader(Calls(big, 64), 8, num_workers=2, persistent_workers=persistent)
    me, readings = psutil.Process(), []
    for epoch in range(50):
        assert sum(len(batch) for batch in loader) == 64
        if epoch in (9, 49):
            finish_stopped(wait=lambda _session: True)
            tree = [me, *me.children(recursive=True)] if persistent else [me]
            memory = sum(process.memory_info().rss for process in tree)
            readings.append((memory, sum(process.num_fds() for process in tree)))
    (memory, descriptors), (later_memory, later_descriptors) = readings
    assert later_memory < memory + (30 << 20)  # a leak of every batch would be 160 MB
    assert later_descriptors == descriptors


@linux_only
def test_dropping_kept_batches_frees_them_while_the_loader_is_idle():
    with stoker.DataLoader(Calls(big, 400), 4, num_workers=1, persistent_workers=True) as loader:
        kept = list(loader)
        worker = psutil.Process(loader._iterator._workers[0].pid)
        assert shared_bytes(worker) >= 400 * big(0).nbytes
        del kept
        assert shared_bytes(worker) < 40 * big(0).nbytes
        assert [batch[0, 0, 0].item() for batch in loader] == list(range(0, 400, 4))
