"""torch's loader is the oracle: the same batches, and the same random stream in the trainer."""

import collections
import random

import numpy as np
import pytest
import torch
from support import Calls, Shards, assert_parity, assert_same, big, first, noisy, seed_all
from torch.utils.data import (
    Subset,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
    default_collate,
    get_worker_info,
)
from torch.utils.data._utils.collate import default_collate_fn_map

import stoker
from stoker.engine.sampling import shuffles

Pair = collections.namedtuple("Pair", "left right")
BOTH = (stoker.DataLoader, torch.utils.data.DataLoader)


def generated_sample(shape_seed, depth=0):
    """A function from index to a sample of a random structure, with random contents."""
    rng = random.Random(shape_seed)
    shape = tuple(rng.choice([0, 1, 3, 40]) for _ in range(rng.randrange(4)))
    dtype = rng.choice([torch.float32, torch.bfloat16, torch.int16, torch.complex64, torch.bool])
    parts = [generated_sample(rng.random(), depth + 1) for _ in range(2 if depth < 2 else 0)]
    leaves = [
        lambda i: (torch.rand(shape) * 9).to(dtype),
        lambda i: torch.rand(3, 20, 30).permute(2, 0, 1),
        lambda i: np.random.random(shape),
        lambda i: np.float32(random.random()),
        lambda i: f"{i}:{random.random()}",
        lambda i: i,
    ]
    containers = [
        lambda i: {"a": parts[0](i), "b": parts[1](i)},
        lambda i: [part(i) for part in parts],
        lambda i: Pair(*(part(i) for part in parts)),
        lambda i: collections.OrderedDict(z=parts[0](i), a=parts[1](i)),
    ]
    return rng.choice(leaves + 2 * containers if parts else leaves)


def noisy_collate(samples):
    return default_collate(samples), torch.rand(1)


def burn_draws(worker):
    random.seed(worker + random.random())
    np.random.rand(worker + 1)


class LazySampler:
    """Draws from the trainer's generators at each step, so the moment of each pull shows."""

    def __init__(self, size):
        self.size = size

    def __iter__(self):
        np.random.rand()
        return (random.randrange(self.size) for _ in range(self.size))


def generated_loader(seed, loader_class):
    rng = random.Random(seed)
    workers, size = rng.choice([0, 1, 2, 3]), rng.randrange(1, 25)
    sample = generated_sample(seed)
    options = {"num_workers": workers, "batch_size": rng.choice([None, 1, 3, 8])}
    if options["batch_size"]:
        options["drop_last"] = rng.random() < 0.3
        options["collate_fn"] = rng.choice([None, None, noisy_collate, list])
    if rng.random() < 0.4:
        options["generator"] = torch.Generator().manual_seed(seed)
    if workers:
        options["multiprocessing_context"] = "fork"
        options["prefetch_factor"] = rng.choice([None, 1, 3])
        options["persistent_workers"] = rng.random() < 0.5
        options["worker_init_fn"] = rng.choice([None, burn_draws])
    if rng.random() < 0.3:
        return loader_class(Shards([rng.randrange(12) for _ in range(3)], sample), **options)
    order = rng.choice(["plain", "shuffle", "lazy", "weighted", "batches"])
    if order == "batches":
        options.update(batch_size=1, drop_last=False, batch_sampler=[[0], [size - 1, 0, 0], (0, 0)])
    options["shuffle"] = order == "shuffle"
    options["sampler"] = {
        "lazy": LazySampler(size),
        "weighted": WeightedRandomSampler([1.0] * size, 9),
    }.get(order)
    return loader_class(Calls(sample, size), **options)


@pytest.mark.parametrize("seed", range(80))
def test_generated_options_and_samples(seed):
    stream = isinstance(generated_loader(seed, stoker.DataLoader).dataset, Shards)
    # Under torch, how far a stream has run ahead at a break depends on timing.
    stop_after = 2 if seed % 4 == 0 and not stream else None
    assert_parity(lambda kind: generated_loader(seed, kind), 3, stop_after)


class Batched(Calls):
    def __getitems__(self, indices):
        return [(index, len(indices), random.random()) for index in indices]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("wrap", [False, True])
def test_getitems_gets_the_whole_list(workers, wrap):
    dataset = Subset(Batched(None, 10), [9, 2, 4, 4, 1]) if wrap else Batched(None, 10)
    assert_parity(lambda kind: kind(dataset, 4, num_workers=workers))


@pytest.mark.parametrize("workers", [0, 2])
def test_indices_need_not_be_integers(workers):
    keys = ["a", ("b", 1), 2.5, None]
    assert_parity(lambda kind: kind(Calls(repr), 2, sampler=keys, num_workers=workers))
    rows = SubsetRandomSampler(torch.arange(50_000)[:9])
    assert_parity(lambda kind: kind(Calls(int), 2, sampler=rows, num_workers=workers))


def test_a_batch_sampler_may_reuse_its_list():
    def batches():
        shared = [0, 0]
        for shared[0] in range(6):
            yield shared

    loader = stoker.DataLoader(Calls(int), batch_sampler=batches(), num_workers=2)
    assert [batch.tolist() for batch in loader] == [[i, 0] for i in range(6)]


def table():
    values = torch.arange(6000.0)
    return TensorDataset(
        values.view(10, 600),
        values.view(600, 10).t(),
        torch.arange(10),
        values.view(10, 3, 10, 20).to(torch.bfloat16),
    )


def test_a_table_with_an_empty_tensor_has_torchs_batches_and_errors():
    dataset = TensorDataset(torch.empty(10, 0), *table().tensors)
    assert_parity(lambda kind: kind(dataset, 4, True))
    with pytest.raises(IndexError, match="out of bounds"):
        list(stoker.DataLoader(TensorDataset(torch.empty(10, 0)), 2, sampler=[0, 10]))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    "sampler", [None, [-1, 3, -10, 0], np.array([4, 2, 2]), torch.tensor([[1], [2]])]
)
@pytest.mark.parametrize("wrap", [False, True])
def test_a_gathered_table_equals_a_stacked_one(workers, sampler, wrap):
    dataset = Subset(Subset(table(), range(10)), list(range(9, -1, -1))) if wrap else table()
    assert_parity(lambda kind: kind(dataset, 8, sampler=sampler, num_workers=workers), 1)


@pytest.mark.parametrize("size", [3, 5, 16])
@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("seeded", [False, True])
@pytest.mark.parametrize("stop_after", [None, 2])
def test_a_shuffled_table(size, drop_last, seeded, stop_after):
    def build(kind):
        generator = torch.Generator().manual_seed(1) if seeded else None
        return kind(table(), size, True, drop_last=drop_last, generator=generator)

    assert shuffles.applies(build(stoker.DataLoader).batch_sampler)
    assert_parity(build, 3, stop_after)


class Scratch(Calls):
    """Big samples, of which some are memory that the dataset goes on to change."""

    def __getitem__(self, index):
        kept = self.__dict__.setdefault("kept", [torch.zeros(40_000) for _ in range(2)])
        array = self.__dict__.setdefault("array", np.zeros(40_000, np.float32))
        kept[0] += 1
        kept[1] += 1
        array += 1
        fresh = torch.rand(40_000, dtype=torch.float64 if index == 5 else torch.float32)
        return self.function(fresh, kept[0], kept[1][:], torch.from_numpy(array))


@pytest.mark.parametrize(
    "form",
    [
        lambda *x: x,
        lambda *x: dict(enumerate(x)),
        lambda *x: x[0],
        lambda *x: x[1],
        lambda *x: [x[0], x[0], x[0].view(200, 200).t().clone()],
    ],
)
def test_big_samples_are_copied_early_only_where_nothing_else_holds_them(form):
    options = {"num_workers": 1, "multiprocessing_context": "fork"}
    assert_parity(lambda kind: kind(Scratch(form), 4, **options), 1)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_channels_last_table(workers):
    images = torch.rand(6, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    assert_parity(lambda kind: kind(TensorDataset(images), 4, num_workers=workers), 1)


def test_a_table_is_not_read_row_by_row(monkeypatch):
    monkeypatch.setattr(torch, "stack", None)
    assert len(list(stoker.DataLoader(Subset(table(), [1, -2, 3]), 2))) == 2


@pytest.mark.parametrize("index", [10, -11])
def test_a_row_outside_the_table_is_an_index_error(index):
    with pytest.raises(IndexError, match="out of bounds"):
        list(stoker.DataLoader(table(), 2, sampler=[0, index]))


def mixed(index):
    return torch.ones(5000, dtype=torch.float64 if index % 2 else torch.float32)


@pytest.mark.parametrize("workers", [0, 1])
def test_mixed_dtypes_promote_in_the_trainer_and_cast_in_a_worker(workers):
    assert_parity(lambda kind: kind(Calls(mixed), 2, num_workers=workers), 1)


@pytest.mark.parametrize("kind", BOTH)
@pytest.mark.parametrize(
    "sample", [lambda i: torch.ones(9000) if i else torch.ones(9000).long(), lambda i: big(i)[i:]]
)
def test_samples_that_do_not_stack_raise(kind, sample):
    with pytest.raises((RuntimeError, TypeError), match="Error in DataLoader worker process 0"):
        list(kind(Calls(sample, 2), 2, num_workers=1, multiprocessing_context="fork"))


def total(batch, *, collate_fn_map):
    return sum(batch)


@pytest.mark.parametrize("workers", [0, 1])
def test_the_users_registry_entry_is_used(workers, monkeypatch):
    monkeypatch.setitem(default_collate_fn_map, torch.Tensor, total)
    options = {"multiprocessing_context": "fork"} if workers else {}
    assert_parity(lambda kind: kind(table(), 4, num_workers=workers, **options), 1)


def describe_worker(_index):
    info = get_worker_info()
    return info.id, info.num_workers, info.seed, len(info.dataset), torch.get_num_threads()


def test_worker_info_and_turns():
    assert_parity(lambda kind: kind(Calls(describe_worker), num_workers=3, collate_fn=first))


def test_two_iterators_are_independent():
    runs = []
    for kind in BOTH:
        seed_all(1)
        loader = kind(Calls(noisy), 2, shuffle=True, num_workers=2)
        runs.append(list(zip(loader, loader, strict=True)))
    assert_same(*runs)


@pytest.mark.parametrize("workers", [0, 2])
def test_the_sampler_is_called_at_the_same_moments(workers):
    logs = []
    for kind in BOTH:
        log = []

        class Logged:
            def __iter__(self, log=log):
                log.append("iter")
                self.left = 7
                return self

            def __next__(self, log=log):
                log.append("next")
                self.left -= 1
                if self.left < 0:
                    raise StopIteration
                return self.left

        persistent = workers > 0
        loader = kind(
            Calls(int), None, sampler=Logged(), num_workers=workers, persistent_workers=persistent
        )
        for _ in range(2):
            log.append("epoch")
            for batch in loader:
                log.append(batch)
        logs.append(log)
    assert logs[0] == logs[1]


@pytest.mark.parametrize("workers", [0, 1])
def test_index_batches_need_not_be_sequences(workers):
    batches = [{1, 2}, frozenset({5}), range(3), {"a": 1, "b": 2}]
    assert_parity(lambda kind: kind(Calls(str), batch_sampler=batches, num_workers=workers))


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_batch_size_that_grows_in_mid_epoch(shuffle):
    for kind in BOTH:
        loader, sizes = kind(Calls(int, 12), 2, shuffle), []
        for batch in loader:
            sizes.append(len(batch))
            loader.batch_sampler.batch_size = 5
        assert sizes == [2, 5, 5]
