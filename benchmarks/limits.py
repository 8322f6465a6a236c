"""Upper bounds on throughput: the dataset's own code, in bare loops on all cores at once."""

import ctypes
import multiprocessing
import time

import torch
from workloads import WORKLOADS

from stoker.system import host, limits

SECONDS = 0.7
ROOM = 128 << 20  # far bigger than the caches, as a worker's buffers are
MIN_WORK = {
    "digits": "the collate",
    "tokens": "the collate",
    "frames": "one copy",
    "ragged": "one copy",
    "jpegs": "one copy",
}
"""The work that any loader with workers must do besides reading the samples."""


def loop(name, extra, barrier, rates):
    torch.set_num_threads(1)
    host.keep_big_blocks()
    workload, offset = WORKLOADS[name], 0
    dataset, room = workload.dataset(), torch.zeros(ROOM, dtype=torch.uint8)
    order = torch.randperm(len(dataset)).view(-1, workload.batch_size).tolist()
    barrier.wait()
    started, batches = time.perf_counter(), 0
    while (seconds := time.perf_counter() - started) < SECONDS:
        indices, batches = order[batches % len(order)], batches + 1
        if extra == "the collate":
            workload.collate([dataset[index] for index in indices])
            continue
        for index in indices:
            sample = dataset[index]
            if extra:
                size = sample[0].nbytes
                offset = offset if offset + size < ROOM else 0
                ctypes.memmove(room.data_ptr() + offset, sample[0].data_ptr(), size)
                offset += size
    rates.put(batches * workload.batch_size / seconds)


def bare(name, extra):
    """Return the samples per second of `__getitem__`, with the extra work if there is any."""
    fork, cores = multiprocessing.get_context("fork"), round(limits.cores())
    barrier, rates = fork.Barrier(cores), fork.SimpleQueue()
    for _ in range(cores):
        fork.Process(target=loop, args=(name, extra, barrier, rates)).start()
    return sum(rates.get() for _ in range(cores))
