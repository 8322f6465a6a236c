"""Finds the files in which a batch runs code. `python tests/tracing.py` lists them."""

import os
import sys
import tempfile
from collections import Counter
from pathlib import Path
from unittest import mock

import torch
from compiling import dataset_of, untimed

import stoker

SOURCE = os.path.dirname(stoker.__file__) + os.sep
BATCH_SIZE, BATCHES, WARM_UP = 8, 60, 20


class Trace:
    """Collects the files of this process's calls, between one `cut()` and the next."""

    def __init__(self):
        self.files = set()

    def __call__(self, frame, event, _argument):
        if event == "call" and (name := frame.f_code.co_filename).startswith(SOURCE):
            self.files.add(name.removeprefix(SOURCE))

    def cut(self):
        files, self.files = self.files, set()
        return files


class Images(torch.utils.data.Dataset):
    """A dataset that logs a worker's trace at the start of each batch."""

    def __init__(self, log):
        self.log, self.reads = log, 0

    def __len__(self):
        return BATCH_SIZE * BATCHES

    def __getitem__(self, index):
        if torch.utils.data.get_worker_info() is not None and self.reads % BATCH_SIZE == 0:
            if not self.reads:
                sys.setprofile(Trace())
            with open(self.log, "a") as log:
                print(*sys.getprofile().cut(), file=log)
        self.reads += 1
        return torch.rand(3, 224, 224), index


def usual(traces):
    """Return the files of more than one batch in ten, which leaves out a rare look at memory."""
    counts = Counter(name for files in traces for name in files)
    return {name for name, count in counts.items() if 10 * count > len(traces)}


def traces_in_this_process(loader):
    batches, trace, traces = iter(loader), Trace(), []
    sys.setprofile(trace)
    try:
        for _ in batches:
            traces.append(trace.cut())
    finally:
        sys.setprofile(None)
    return traces[WARM_UP:]


def files_of_a_batch(workers):
    with tempfile.NamedTemporaryFile() as log:
        loader = stoker.DataLoader(Images(log.name), BATCH_SIZE, True, num_workers=workers)
        in_trainer = usual(traces_in_this_process(loader))
        in_worker = [line.split() for line in Path(log.name).read_text().splitlines()]
    return in_trainer | usual(in_worker[WARM_UP:])


def files_of_a_compiled_batch(dataset):
    """Return the files of a batch between the meter's reports, which tracing makes frequent."""
    with untimed(), mock.patch("stoker.metrics._REPORT_SECONDS", 1000):
        loader = stoker.DataLoader(dataset, BATCH_SIZE, shuffle=True)
        return usual(traces_in_this_process(loader))


if __name__ == "__main__":
    for count in 0, 1:
        found = files_of_a_batch(count)
        print(f"num_workers={count}: {len(found)} files", *sorted(found), sep="\n  ")
    found = files_of_a_compiled_batch(
        dataset_of("self.x[i] + torch.rand(1)", 320, x=torch.ones(320, 3))
    )
    print(f"compiled: {len(found)} files", *sorted(found), sep="\n  ")
