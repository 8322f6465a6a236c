"""Each library's loaders over a map-style dataset, in order, with workers kept between epochs.

Each builder returns a function that gives one shuffled epoch.
"""

import functools
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import torch

import stoker

_job = {}


def load(indices):
    """Load a batch. Forked processes inherit the dataset, so no peer pays for pickling it."""
    dataset = _job["dataset"]
    return _job["collate"]([dataset[index] for index in indices])


def prepare(dataset, workload):
    _job.update(dataset=dataset, collate=workload.collate)
    torch.set_num_threads(1)
    shuffled = torch.utils.data.RandomSampler(dataset)
    return torch.utils.data.BatchSampler(shuffled, workload.batch_size, False)


def like_torch(kind, dataset, workload, workers):
    options = {"collate_fn": workload.collate, "persistent_workers": bool(workers)}
    loader = kind(dataset, workload.batch_size, True, num_workers=workers, **options)
    return loader.__iter__


def nodes(method, dataset, workload, workers):
    from torchdata.nodes import IterableWrapper, Loader, ParallelMapper

    order = prepare(dataset, workload)

    def for_ever():  # the end of its source would stop the workers
        while True:
            yield from order

    source = IterableWrapper(for_ever())
    batches = iter(
        Loader(ParallelMapper(source, load, workers, method=method, snapshot_frequency=0))
    )
    return lambda: (next(batches) for _ in order)


def spdl(method, dataset, workload, workers):
    from spdl.pipeline import PipelineBuilder

    order, stage = prepare(dataset, workload), {"concurrency": workers}
    if method == "process":
        pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"))
        pool.submit(bool).result()  # forks now, before the pipeline has threads
        stage = {"concurrency": 2 * workers, "executor": pool}
    steps = PipelineBuilder().add_source(order, continuous=True)
    steps = steps.pipe(load, output_order="input", **stage).add_sink(4)
    pipeline = steps.build(num_threads=workers, max_failures=0, use_thread_output_queue=True)
    pipeline.start()
    return pipeline.get_iterator


def grain_threads(dataset, workload, workers):
    import grain

    batches = grain.MapDataset.source(list(prepare(dataset, workload))).map(load)
    return batches.to_iter_dataset(grain.ReadOptions(workers, 2 * workers)).__iter__


class Load:
    """Loads a batch. Grain spawns its processes, so they get the dataset by pickle, once."""

    def __init__(self, dataset, collate):
        self.dataset, self.collate = dataset, collate

    def __call__(self, indices):
        torch.set_num_threads(1)
        batch = self.collate([self.dataset[index] for index in indices])
        return convert(batch, torch.Tensor.numpy)  # only arrays go through its shared memory


def convert(batch, function):
    if isinstance(batch, dict):
        return {key: function(value) for key, value in batch.items()}
    return [function(value) for value in batch]


def grain_processes(dataset, workload, workers):
    import grain
    from absl import flags

    flags.FLAGS.mark_as_parsed()
    order = list(prepare(dataset, workload))
    endless = grain.MapDataset.source(order).repeat().map(Load(dataset, workload.collate))
    stream = endless.to_iter_dataset(grain.ReadOptions(0, 0))
    batches = iter(stream.mp_prefetch(grain.MultiprocessingOptions(workers, 2)))
    return lambda: (convert(next(batches), torch.from_numpy) for _ in order)


LIBRARIES = {
    "stoker auto": {"": functools.partial(like_torch, stoker.DataLoader)},
    "stoker static": {"workers": functools.partial(like_torch, stoker.DataLoader)},
    "torch": {"workers": functools.partial(like_torch, torch.utils.data.DataLoader)},
    "torchdata.nodes": {
        "threads": functools.partial(nodes, "thread"),
        "processes": functools.partial(nodes, "process"),
    },
    "SPDL": {
        "threads": functools.partial(spdl, "thread"),
        "processes": functools.partial(spdl, "process"),
    },
    "Grain": {"threads": grain_threads, "processes": grain_processes},
}


def settings(library, workload, cores):
    """Return every (kind of worker, count) that a user would try."""
    if library == "stoker auto":
        return [("", "auto")]
    counts = [count * max(1, cores // 2) if count <= 4 else count for count in workload.counts]
    found = []
    for kind in LIBRARIES[library]:
        if kind == "workers":
            tried = {count for count in counts if count <= max(128, 2 * cores)}
        elif kind == "threads":
            tried = {max(1, count) for count in counts}
        elif library == "Grain":
            tried = {cores}  # each imports torch for itself, which takes seconds and 200 MB
        else:
            tried = {count for count in counts if 1 < count <= max(64, 2 * cores)}
        found += [(kind, count) for count in sorted(tried)]
    return found
