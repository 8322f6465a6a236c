"""Under "auto", quick and small batches are queued deeper than torch's default."""

import os
import signal

import pytest
import torch
from support import FORK, PATIENCE, Calls, assert_same, noisy, seed_all

import stoker

SIZE = 6000


def auto(dataset, **options):
    """The timeout keeps the loading out of the trainer."""
    options = {"num_workers": "auto", "multiprocessing_context": "fork", **options}
    return stoker.DataLoader(dataset, 2, timeout=PATIENCE, **options)


def most_in_flight(**options):
    """In batches for each worker."""
    loader = auto(Calls(lambda i: torch.full((1000,), i), SIZE), **options)
    batches, most, workers = iter(loader), 0, 0
    for _ in batches:
        if executor := getattr(batches._executor, "_workers", batches._executor):
            most, workers = (
                max(most, executor._scheduler.in_flight),
                max(workers, executor.group.count),
            )
    return most / workers


def test_the_queue_deepens_only_where_no_prefetch_factor_was_given():
    assert most_in_flight() > 2
    assert most_in_flight(prefetch_factor=2) <= 2
    assert most_in_flight(num_workers=2, schedule="dynamic") <= 2
    assert auto(Calls(int)).prefetch_factor == 2


@pytest.mark.filterwarnings("ignore:Batches of")
def test_a_deep_queue_keeps_within_prefetch_bytes():
    reads = FORK.Value("i")

    def read(index):
        with reads.get_lock():
            reads.value += 1
        return torch.full((1000,), index)

    batches = enumerate(auto(Calls(read, SIZE), prefetch_bytes=165_000), 1)
    assert max(reads.value / 2 - done for done, _ in batches) <= 10


def test_the_data_is_that_of_any_other_count_through_a_break_and_a_resume():
    def build(**options):
        seed_all(2)
        return auto(Calls(noisy, SIZE), shuffle=True, persistent_workers=True, **options)

    with build(num_workers=1, schedule="dynamic") as loader:
        expected = list(loader)
    with build() as loader:
        batches = iter(loader)
        seen = [next(batches) for _ in range(SIZE // 4)]
        loader.load_state_dict(loader.state_dict())
        assert_same([*seen, *loader], expected)


def test_a_worker_that_dies_with_a_deep_queue_loses_nothing():
    died = FORK.Event()

    def read(index):
        if index == SIZE // 2 and not died.is_set():
            died.set()
            os.kill(os.getpid(), signal.SIGKILL)
        return index

    with pytest.warns(stoker.StokerWarning, match="It was replaced"):
        assert torch.cat(list(auto(Calls(read, SIZE)))).tolist() == list(range(SIZE))


def test_an_error_inside_a_deep_queue_comes_at_its_turn():
    batches = iter(auto(Calls(lambda i: i // (i != 4001), SIZE)))
    assert torch.cat([next(batches) for _ in range(2000)]).tolist() == list(range(4000))
    with pytest.raises(ZeroDivisionError, match="index 4001"):
        next(batches)
    assert torch.cat(list(batches)).tolist() == list(range(4002, SIZE))
