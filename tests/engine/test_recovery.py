"""Dead workers, bad samples and hangs."""

import collections
import ctypes
import logging
import os
import signal
import threading
import warnings

import pytest
import torch
from support import FORK, PATIENCE, Calls, Counting, Shards, assert_same, big, noisy, seed_all

import stoker
from stoker.engine.supervision import hangs

pytestmark = pytest.mark.filterwarnings("ignore:.*(It was replaced|Skipped the sample)")

DEATHS = {
    "segfault": lambda: ctypes.string_at(0),
    "exit": lambda: os._exit(1),
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
}


def dying_once(at, death=DEATHS["kill"], read=noisy):
    """A function that kills its process the first time that it meets each index in `at`."""
    met = FORK.RawArray("b", 1000)

    def sample(index):
        if index in at and not met[index]:
            met[index] = 1
            death()
        return read(index)

    return sample


def forked(dataset, batch_size=4, workers=2, **options):
    context = "fork" if workers else None
    return stoker.DataLoader(
        dataset, batch_size, num_workers=workers, multiprocessing_context=context, **options
    )


def epoch(loader):
    seed_all(0)
    return list(loader)


@pytest.mark.parametrize("death", DEATHS)
def test_the_dynamic_epoch_equals_an_undisturbed_one(death):
    loader = forked(Calls(dying_once({0, 3, 41, 99}, DEATHS[death]), 100), schedule="dynamic")
    with pytest.warns(stoker.StokerWarning, match="index 41, of batch 10. It was replaced"):
        batches = epoch(loader)
    assert_same(batches, epoch(forked(Calls(noisy, 100), workers=0, schedule="dynamic")))
    assert loader.stats().restarts == 4


def test_the_static_schedule_restarts_on_request_with_fresh_draws():
    dataset = Calls(dying_once(range(20, 400, 40)), 400)
    indices, draws = (
        torch.cat(x) for x in [*zip(*forked(dataset, max_restarts=1), strict=True)][:2]
    )
    assert indices.tolist() == list(range(400))
    assert len(draws.unique()) == 400


def test_batches_that_a_worker_finished_outlast_it():
    loader = forked(Calls(dying_once({5}, read=big)), None, 1, max_restarts=1, prefetch_factor=8)
    batches = iter(loader)
    batches._workers[0].join(PATIENCE)
    assert [batch[0, 0].item() for batch in batches] == list(range(8))


def test_a_replacement_has_the_dataset_of_this_epoch():
    dataset = Calls(None)
    dataset.function, dataset.epoch = dying_once({7}, read=lambda _: dataset.epoch), 0
    options = {"persistent_workers": True, "max_restarts": 1, "prefetch_factor": 1}
    with forked(dataset, None, 1, **options) as loader:
        next(iter(loader))
        dataset.epoch = 5
        assert list(loader) == [5] * 8


class Whole(Calls):
    def __getitems__(self, indices):
        return [self.function(index) for index in indices]


def segfault_at_13(index):
    return ctypes.string_at(0) if index == 13 else index


@pytest.mark.parametrize(("kind", "threads"), [(Calls, 1), (Whole, 1), (Calls, 3)])
def test_a_sample_that_keeps_killing_is_named(kind, threads):
    # With one batch each, no thread reads ahead and has its crash laid to an earlier batch.
    options = {"threads": threads, "prefetch_factor": 1} if threads > 1 else {}
    loader = forked(kind(segfault_at_13, 16), schedule="dynamic", **options)
    with pytest.raises(RuntimeError) as caught:
        list(loader)
    for part in ("worker", "SIGSEGV", "sample at index 13", "killed a worker", "in segfault_at_13"):
        assert part in str(caught.value)


@pytest.mark.parametrize("kind", [Calls, Whole])
@pytest.mark.parametrize("schedule", ["static", "dynamic"])
def test_a_sample_that_keeps_killing_can_be_skipped(kind, schedule):
    loader = forked(kind(segfault_at_13, 16), schedule=schedule, on_error="skip", max_restarts=3)
    assert torch.cat(list(loader)).tolist() == [i for i in range(16) if i != 13]
    assert [skip.index for skip in loader.stats().skipped] == [13]


def test_sigkill_is_explained_with_the_memory_in_use():
    with pytest.raises(RuntimeError, match=r"(?s)SIGKILL.*index 2.*B of .*B are in use.*prefetch_"):
        list(forked(Calls(dying_once({2}))))


@pytest.mark.parametrize("how", ["terminate", "signal"])
def test_a_worker_that_the_user_ended_is_not_replaced(how):
    batches = iter(forked(Calls(int, 999), 1, max_restarts=3))
    next(batches)
    worker = batches._workers[0]
    worker.terminate() if how == "terminate" else os.kill(worker.pid, signal.SIGTERM)
    worker.join(PATIENCE)
    with pytest.raises(RuntimeError, match="ended on purpose"):
        list(batches)


def test_a_streams_worker_is_replaced_where_its_place_is_known():
    expected = list(forked(Counting(30)))
    assert_same(
        list(forked(Counting(30, dying_once({13, 122}, read=int)), max_restarts=3)), expected
    )
    with pytest.raises(RuntimeError, match="place in the stream is not known"):
        list(forked(Shards([30, 30], dying_once({13})), max_restarts=3))


def test_low_memory_is_announced_with_what_uses_it(monkeypatch):
    monkeypatch.setattr("stoker.system.limits.memory", lambda: (10**9, 10**7))
    monkeypatch.setattr("stoker.engine.supervision.memory.EVERY_SECONDS", 0)
    monkeypatch.setattr("stoker.worker.footprint.FIRST_SECONDS", 0)
    loader = forked(Calls(big, 80), prefetch_bytes="1GB")
    with pytest.warns(
        stoker.StokerWarning, match="running out.*in flight hold.*worker . by"
    ) as caught:
        list(loader)
    assert len(caught) == 1


def failing(bad, size=12, kind=Calls):
    return kind(lambda i: i if i not in bad else int("bad"), size)


WAYS = [
    {"workers": 0},
    {"workers": 2},
    {"workers": 3, "schedule": "dynamic"},
    {"workers": 1, "threads": 3},
]


@pytest.mark.parametrize("way", WAYS)
def test_a_bad_sample_raises_with_its_index(way):
    with pytest.raises(ValueError, match="invalid literal") as caught:
        list(forked(failing({6}), **way))
    assert "index 6" in " ".join([str(caught.value), *getattr(caught.value, "__notes__", [])])


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("kind", [Calls, Whole])
@pytest.mark.parametrize(
    ("bad", "drop_last", "expected", "filled"),
    [
        ({1}, False, [[0, 2], [3, 4, 5], [6, 7, 8]], []),
        ({1, 3, 4}, True, [[0, 2, 0], [5, 5, 5], [6, 7, 8]], [(0, [0]), (1, [5, 5])]),
        ({1, 3, 4, 5}, False, [[0, 2], [0, 2, 0], [6, 7, 8]], [(1, [0, 2, 0])]),
        (set(range(7)), True, [[7, 8, 7]] * 3, [(0, [7, 8, 7]), (1, [7, 8, 7]), (2, [7])]),
    ],
)
def test_skipping_keeps_the_number_of_batches(way, kind, bad, drop_last, expected, filled):
    loader = forked(failing(bad, 9, kind), 3, on_error="skip", drop_last=drop_last, **way)
    with pytest.warns(stoker.StokerWarning, match=f"index {min(bad)}: ValueError"):
        assert [batch.tolist() for batch in loader] == expected
    stats = loader.stats()
    assert [skip.index for skip in stats.skipped] == sorted(bad)
    assert "invalid literal" in stats.skipped[0].error
    assert stats.filled == filled


@pytest.mark.parametrize("workers", [0, 2])
def test_skipping_without_batching_uses_only_the_samplers_indices(workers):
    loader = forked(failing({8, 2}), None, workers, sampler=[8, 5, 2, 7], on_error="skip")
    assert list(loader) == [5, 5, 5, 7]


@pytest.mark.parametrize("workers", [0, 2])
def test_too_many_failures_raise(workers):
    half = forked(failing(range(0, 200, 2), 200), workers=workers, on_error="skip")
    assert len(list(half)) == 50
    with pytest.raises(RuntimeError, match="75 of this epoch's first 100 samples failed"):
        list(
            forked(failing({i for i in range(200) if i % 4}, 200), workers=workers, on_error="skip")
        )
    with pytest.raises(RuntimeError, match="Every sample of batch 0 failed"):
        list(forked(failing(range(12)), workers=workers, on_error="skip"))


Pair = collections.namedtuple("Pair", "x y")
WHOLE_BATCHES = {
    "mapping": lambda at: collections.UserDict(ids=torch.tensor(at), mask=torch.tensor(at)),
    "with text": lambda at: {"x": torch.tensor(at), "split": "train"},
    "two views": lambda at: [torch.tensor([index, view]) for index in at for view in (0, 1)],
    "one column": lambda at: (torch.tensor(at),),
    "named tuple": lambda at: Pair(torch.tensor(at), torch.tensor(at)),
}


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("form", WHOLE_BATCHES)
def test_skipping_keeps_the_form_that_getitems_gives(form, workers):
    class Whole(Calls):
        def __getitems__(self, indices):
            if 1 in indices:
                raise OSError("bad file")
            return self.function(indices)

    dataset = Whole(WHOLE_BATCHES[form], 4)
    (batch,) = forked(dataset, workers=workers, collate_fn=lambda batch: batch, on_error="skip")
    assert_same(batch, WHOLE_BATCHES[form]([0, 2, 3]))


def test_a_stream_refuses_to_skip():
    with pytest.raises(ValueError, match="Catch the error inside its __iter__"):
        stoker.DataLoader(Shards([1]), on_error="skip")


@pytest.fixture
def stacks_are_awaited(monkeypatch):
    monkeypatch.setattr("stoker.pools.process.handle._STACK_SECONDS", PATIENCE)


def stuck_at_5(go, **options):
    """An iterator whose second worker has got there."""
    stuck = FORK.Event()

    def waits_for_ever(index):
        if index == 5:
            stuck.set()
            go.wait()
        return index

    batches = iter(forked(Calls(waits_for_ever), **options))
    assert stuck.wait(PATIENCE)
    return batches


@pytest.mark.usefixtures("stacks_are_awaited")
def test_a_timeout_gives_the_stack_and_the_index():
    with pytest.raises(RuntimeError, match=r"(?s)timed out.*Worker 1.*index 5.*in waits_for_ever"):
        list(stuck_at_5(FORK.Event(), timeout=1.5))


@pytest.mark.usefixtures("stacks_are_awaited")
def test_a_long_wait_is_logged_once_and_goes_on(monkeypatch):
    monkeypatch.setattr(hangs, "MIN_SECONDS", 0.5)
    go, texts, handler = FORK.Event(), [], logging.Handler()
    handler.emit = lambda record: (texts.append(record.getMessage()), go.set())
    monkeypatch.setattr(hangs.log, "handlers", [handler])
    assert len(list(stuck_at_5(go))) == 2
    (text,) = texts
    assert "index 5" in text
    assert "in waits_for_ever" in text


@pytest.mark.usefixtures("stacks_are_awaited")
def test_a_lock_held_at_the_fork_is_named():
    lock, reading = threading.Lock(), FORK.Event()

    def read(index):
        if index == 0:
            reading.set()
        with lock:
            return index

    with lock:
        batches = iter(forked(Calls(read), timeout=1.5))
    assert reading.wait(PATIENCE)
    with pytest.raises(RuntimeError, match="A lock held at the fork"):
        next(batches)


def test_cuda_in_a_forked_worker_is_named():
    def read(_):
        torch.cuda._is_in_bad_fork = lambda: True
        torch.cuda.is_initialized = lambda: False
        torch.cuda.init()

    with pytest.raises(RuntimeError, match="CUDA cannot be used in a worker forked"):
        list(forked(Calls(read)))


def test_a_warning_raised_as_an_error_loses_no_batch():
    batches = iter(forked(failing({2}, 6), 2, 0, on_error="skip"))
    assert next(batches).tolist() == [0, 1]
    with warnings.catch_warnings(), pytest.raises(stoker.StokerWarning):
        warnings.simplefilter("error")
        next(batches)
    assert [batch.tolist() for batch in batches] == [[3], [4, 5]]
