"""Work in flight is bounded by prefetch_factor and by prefetch_bytes."""

import functools

import pytest
import torch
from support import FORK, Calls, assert_parity, noisy

import stoker

SCHEDULES = ["static", "dynamic"]
SAMPLE_BYTES = 200_000


def most_ahead(workers=3, batch_size=16, size=640, **options):
    """The most samples that were ever read and not yet delivered."""
    reads = FORK.Value("i")

    def read(index):
        with reads.get_lock():
            reads.value += 1
        return torch.full((SAMPLE_BYTES,), index % 256, dtype=torch.uint8)

    options |= {"num_workers": workers, "multiprocessing_context": "fork"}
    delivered = most = 0
    for batch in stoker.DataLoader(Calls(read, size), batch_size, **options):
        assert batch[0, 0] == delivered % 256
        delivered += len(batch)
        sum(range(200_000))  # a trainer that is slower than its workers
        most = max(most, reads.value - delivered)
    assert delivered == reads.value == size
    return most


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_prefetch_factor(schedule):
    assert most_ahead(prefetch_factor=2, schedule=schedule) <= 2 * 3 * 16


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize(("cap", "batches"), [("10MB", 3), (1, 1)])
def test_prefetch_bytes_holds_from_the_first_batch_and_says_so_once(schedule, cap, batches):
    with pytest.warns(stoker.StokerWarning, match="held back") as caught:
        most = most_ahead(prefetch_factor=500, prefetch_bytes=cap, schedule=schedule)
    assert [one.category for one in caught].count(stoker.StokerWarning) == 1
    # Until a batch's size is known, each worker reads one piece of a batch.
    assert most <= batches * 16 + 3 * 2


@pytest.mark.filterwarnings("ignore:Batches of")
@pytest.mark.parametrize(
    "options",
    [
        {"num_workers": 2, "prefetch_factor": 40},
        {"num_workers": 2, "prefetch_factor": 40, "schedule": "dynamic"},
        {"num_workers": "auto", "worker_init_fn": int},
    ],
    ids=[*SCHEDULES, "auto"],
)
def test_prefetch_bytes_holds_when_batches_grow_in_mid_epoch(options):
    small, reads, readers = 2000, FORK.Value("i"), FORK.Value("i")

    @functools.cache
    def count_this_worker():
        readers.value += 1

    def read(index):
        if index < small:
            return torch.zeros(4)
        with reads.get_lock():
            count_this_worker()
            reads.value += 1
        return torch.zeros(1_000_000, dtype=torch.uint8)

    options = options | {"prefetch_bytes": "4.5MB", "multiprocessing_context": "fork"}
    for done, _ in enumerate(stoker.DataLoader(Calls(read, small + 100), **options), 1 - small):
        if done >= 0:
            sum(range(200_000))  # a trainer that is slower than its workers
            assert reads.value - done <= 4 + readers.value
    assert done == reads.value == 100


def test_the_default_cap_follows_the_free_memory(monkeypatch):
    monkeypatch.setattr("stoker.system.limits.free_memory", lambda: 40_000_000)
    with pytest.warns(stoker.StokerWarning, match="within 10.0 MB"):
        assert most_ahead(prefetch_factor=500) <= 3 * 16 + 3


@pytest.mark.filterwarnings("ignore:Batches of")
def test_a_bound_that_bites_leaves_torchs_batches_as_they_are():
    def build(kind):
        cap = {"prefetch_bytes": 1} if kind is stoker.DataLoader else {}
        return kind(Calls(noisy, 40), 2, True, num_workers=2, persistent_workers=True, **cap)

    assert_parity(build, 3, stop_after=3)


def test_a_batch_that_cannot_fit_is_refused_before_it_is_built():
    dataset = Calls(lambda _: torch.zeros(1, dtype=torch.uint8).expand(10**13), 4)
    with pytest.raises(MemoryError, match=r"needs 40\.0 TB.*Lower the batch size"):
        list(stoker.DataLoader(dataset, 4, num_workers=1))


@pytest.mark.parametrize("workers", [0, 1, "auto"])
def test_a_shuffle_that_cannot_fit_is_refused_and_the_remedy_works(workers):
    dataset = range(10**13)
    with pytest.raises(MemoryError, match=r"takes 80\.0 TB.*ChunkSampler"):
        next(iter(stoker.DataLoader(dataset, 4, shuffle=True, num_workers=workers)))
    sampler = torch.utils.data.RandomSampler(dataset, replacement=True)
    assert len(next(iter(stoker.DataLoader(dataset, 4, sampler=sampler, num_workers=workers)))) == 4


def test_more_workers_than_descriptors_allow_are_refused():
    with pytest.raises(ValueError, match="ulimit -n"):
        iter(stoker.DataLoader(Calls(int), num_workers=10**12))
