"""The loader as an object: what frameworks and subclasses rely on."""

import copy
import inspect
import io
import itertools
import multiprocessing.context
import pickle
import threading

import numpy as np
import pytest
import torch
from support import Calls, Shards, big, own_processes
from torch.utils.data.datapipes.iter import IterableWrapper

import stoker
from stoker.engine.iterator import LoaderIterator

Stock = torch.utils.data.DataLoader


def test_torchs_arguments_come_first_with_their_defaults():
    ours, theirs = (
        [(p.name, p.kind, p.default) for p in inspect.signature(kind.__init__).parameters.values()]
        for kind in (stoker.DataLoader, Stock)
    )
    assert ours[: len(theirs)] == theirs


def test_public_attributes_are_torchs_and_the_options():
    options = set(inspect.signature(stoker.DataLoader.__init__).parameters)
    options -= set(inspect.signature(Stock.__init__).parameters)
    loader = stoker.DataLoader(Calls(int), 3)
    list(loader)
    ours, theirs = ({x for x in vars(one) if x[0] != "_"} for one in (loader, Stock(Calls(int))))
    assert ours == theirs | options
    assert isinstance(loader, Stock)
    assert len(loader) == len(iter(loader)) == 3


@pytest.mark.parametrize(
    "options",
    [
        {"num_workers": -1},
        {"timeout": -1},
        {"prefetch_factor": 2},
        {"persistent_workers": True},
        {"shuffle": True, "sampler": [0]},
        {"batch_size": None, "drop_last": True},
        {"multiprocessing_context": "fork"},
        {"timeout": 1},
    ],
)
def test_bad_arguments_raise_as_under_torch(options):
    with pytest.raises((ValueError, AssertionError)) as expected:
        iter(Stock(Calls(int), **options))
    with pytest.raises(expected.type):
        iter(stoker.DataLoader(Calls(int), **options))


def test_a_prefetch_factor_of_zero_is_refused():
    with pytest.raises(AssertionError, match="prefetch_factor must be greater than 0"):
        iter(stoker.DataLoader(Calls(int), num_workers=1, prefetch_factor=0))


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_a_copy_is_a_loader_of_its_own(clone):
    loader = stoker.DataLoader(Calls(int), None, num_workers=1)
    assert own_processes() == []
    batches = iter(loader)
    with clone(loader) as other:
        assert list(other) == list(range(8))
    assert list(batches) == list(range(8))


@pytest.mark.parametrize("count", [2, np.int64(2), "auto", stoker.AUTO])
@pytest.mark.parametrize("options", [{}, {"on_error": "skip", "device_transform": lambda x: x}])
def test_the_counts_are_plain_integers_that_a_checkpoint_can_hold(count, options):
    loader = stoker.DataLoader(Calls(int), num_workers=count, **options)
    counts = [loader.num_workers, loader.prefetch_factor]
    torch.save(counts, file := io.BytesIO())
    assert torch.load(io.BytesIO(file.getvalue()), weights_only=True) == counts
    assert counts == [stoker.AUTO if count == "auto" else count, 2]
    assert list(map(type, counts)) == [int, int]


def is_auto(loader):
    with loader:
        return iter(loader)._config.auto


def test_a_borrowed_count_brings_no_options():
    train = stoker.DataLoader(Calls(int), num_workers="auto", device_transform=str, on_error="skip")
    other = stoker.DataLoader(train.dataset, None, num_workers=train.num_workers)
    assert (list(other), other.on_error, is_auto(other)) == (list(range(8)), "raise", False)
    with stoker.patch():
        assert list(Stock(train.dataset, None, num_workers=train.num_workers)) == list(range(8))


def test_auto_is_an_input_and_survives_copying():
    loader = stoker.DataLoader(Calls(int), num_workers=pickle.loads(pickle.dumps(stoker.AUTO)))
    assert all(map(is_auto, (loader, copy.copy(loader), pickle.loads(pickle.dumps(loader)))))
    loader.num_workers = 1
    assert not is_auto(loader)
    loader.num_workers = "auto"
    assert is_auto(loader)
    stock = Stock(Calls(int), num_workers=stoker.AUTO)
    assert len(list(stock)) == 8
    with stoker.patch():
        assert iter(stock)._config.auto


def test_attributes_set_late_are_read_at_iter():
    loader = stoker.DataLoader(Calls(int), 4, num_workers=1)
    loader.collate_fn, loader.num_workers = sum, 2
    batches = iter(loader)
    assert len(batches._workers) == 2
    assert list(batches) == [6, 22]


def test_a_subclass_with_an_endless_sampler_and_one_iterator():
    class Endless(Stock):
        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **options)
            object.__setattr__(self, "batch_sampler", itertools.cycle(list(self.batch_sampler)))
            self.device = "the subclass's own business"
            self.iterator = super().__iter__()

        def __len__(self):
            return 2

        def __iter__(self):
            return itertools.islice(self.iterator, 2)

    class Both(Endless, stoker.DataLoader):
        pass

    loader = Both(Calls(int), 4, num_workers=2, collate_fn=sum)
    assert isinstance(loader.iterator, LoaderIterator)
    assert [list(loader) for _ in range(3)] == [[6, 22]] * 3


def test_datapipes_and_unknown_contexts_get_torchs_iterator():
    class Foreign(multiprocessing.context.ForkContext):
        pass

    for loader in (
        stoker.DataLoader(IterableWrapper(range(8)), None),
        stoker.DataLoader(Calls(int), None, num_workers=1, multiprocessing_context=Foreign()),
    ):
        batches = iter(loader)
        assert not isinstance(batches, LoaderIterator)
        assert list(batches) == list(range(8))


def test_a_stream_longer_than_its_length_warns():
    class Short(Shards):
        def __len__(self):
            return 2

    loader = stoker.DataLoader(Short([2, 2]), num_workers=2)
    assert len(loader) == 2
    with pytest.warns(UserWarning, match="was reported to be 2"):
        assert sum(1 for _ in loader) == 4


def test_the_profiler_sees_each_batch():
    with torch.autograd.profiler.profile() as profile:
        next(iter(stoker.DataLoader(Calls(int))))
    assert any("enumerate(DataLoader)" in event.name for event in profile.function_events)


class Pinnable:
    def __init__(self, samples):
        self.samples = samples

    def pin_memory(self):
        return self.samples, threading.current_thread().name


@pytest.mark.parametrize(("workers", "thread"), [(0, "MainThread"), (2, "stoker-pin_0")])
def test_pinning_honours_a_batchs_own_method(monkeypatch, workers, thread):
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: 0)
    monkeypatch.setattr(torch.accelerator, "set_device_index", lambda _: None)
    options = {"num_workers": workers, "collate_fn": Pinnable, "pin_memory": True}
    threads = torch.get_num_threads()
    assert list(stoker.DataLoader(Calls(int, 4), 2, **options)) == [
        ([0, 1], thread),
        ([2, 3], thread),
    ]
    assert torch.get_num_threads() == threads


@pytest.mark.skipif(torch.accelerator.is_available(), reason="has an accelerator")
def test_pinning_without_an_accelerator_warns():
    with pytest.warns(UserWarning, match="no accelerator is found"):
        assert len(list(stoker.DataLoader(Calls(big), num_workers=1, pin_memory=True))) == 8


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_batches_arrive_pinned():
    loader = stoker.DataLoader(Calls(big), num_workers=1, pin_memory=True)
    assert all(batch.is_pinned() and (batch == i).all() for i, batch in enumerate(loader))


def test_next_index_passes_over_batches():
    batches = iter(stoker.DataLoader(range(12), 3))
    assert [batches._next_index() for _ in range(2)] == [[0, 1, 2], [3, 4, 5]]
    assert torch.cat(list(batches)).tolist() == list(range(6, 12))
