"""Measures time and memory at ten times the size, and the costs of a batch and of stats()."""

import statistics
import time

import torch
from measuring import apart, family, memory, spread, table
from workloads import Digits, Numbered, Sleeping

import stoker
from stoker.metrics import Meter, clock
from stoker.system import host

ROUNDS = 3


class Filled(Numbered):
    def __init__(self, size, sample_bytes):
        super().__init__(size)
        self.sample_bytes = sample_bytes

    def read(self, index):
        return [torch.full((self.sample_bytes,), index % 256, dtype=torch.uint8)]


JOBS = {
    "million indices": ((1, 10), lambda n: (range(n * 10**6), 10_000, 2, {"shuffle": True})),
    "MB a batch": ((100, 1000), lambda n: (Filled(6 * n // 10, 10**7), n // 10, 2, {})),
    "workers, 8 batches each": ((6, 64), lambda n: (Sleeping(64 * n, (3, 32, 32), 0.01), 8, n, {})),
}


def epoch(name, scale):
    """Return an epoch's seconds, including start-up, and the growth in memory half way through."""
    dataset, size, workers, options = JOBS[name][1](scale)
    before, started, grown = memory(family()), time.perf_counter(), 0
    loader, total = stoker.DataLoader(dataset, size, num_workers=workers, **options), 0
    for count, batch in enumerate(loader):
        total += int((batch if torch.is_tensor(batch) else batch[-1]).sum())
        if count == len(loader) // 2:
            paused = time.perf_counter()
            grown = memory(family()) - before
            started += time.perf_counter() - paused
    assert total == sum(range(len(dataset))), "lost or repeated"
    return time.perf_counter() - started, grown


def trainer_cost(workers):
    """Return the trainer's CPU seconds for a batch of 64 small images."""
    options = {"persistent_workers": True, "timeout": 60}  # a timeout keeps "auto" in workers
    loader = stoker.DataLoader(Digits(), 64, True, num_workers=workers, **options)
    costs = []
    for _ in range(4):
        started = time.process_time()
        batches = sum(1 for _ in loader)
        costs.append((time.process_time() - started) / batches)
    return statistics.median(costs[1:])


def stats_share():
    """Return the cost of measuring a `digits` batch, as a share of the cost of loading it."""
    torch.set_num_threads(1)
    dataset, meter, indices = Digits(), Meter(host.seconds_queued, whole_process=True), range(64)
    started = clock()
    for start in range(0, 32_000, 64):
        torch.utils.data.default_collate([dataset[start + i] for i in indices])
    loading, started = clock() - started, clock()
    for batch in range(500):
        meter.resume()
        stamps = [clock()]
        for _ in indices:
            stamps.append(clock())
        meter.count_each(stamps, indices, 0)
        for _ in range(12):  # the clocks around collate, send, the wait and next()
            meter.send += clock() * 0
        if batch % 15 == 0:
            meter.report()
    return (clock() - started) / loading


def main():
    rows = []
    for name, (scales, _) in JOBS.items():
        rounds = [[apart(epoch, name, scale) for scale in scales] for _ in range(ROUNDS)]
        for scale, runs in zip(scales, zip(*rounds, strict=True), strict=True):
            seconds, grown = zip(*runs, strict=True)
            rows.append([f"{scale:,} {name}", spread(seconds), spread([x / 1e6 for x in grown])])
    print(table(["Job", "Seconds", "Growth, MB"], rows))
    rows = []
    for workers in (2, 64, "auto"):
        costs = [1e6 * apart(trainer_cost, workers) for _ in range(ROUNDS)]
        rows.append([workers, spread(costs), f"{1e6 / statistics.median(costs):,.0f}"])
    print(table(["`num_workers`", "The trainer's CPU a batch, µs", "Ceiling, batches/s"], rows))
    print(f"Measuring for stats(): {apart(stats_share):.2%} of loading a digits batch\n")


if __name__ == "__main__":
    main()
