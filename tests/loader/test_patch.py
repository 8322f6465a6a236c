import pickle

import pytest
from support import Calls, Shards, assert_same, noisy, run_epochs, seed_all
from torch.utils.data import DataLoader
from torch.utils.data.datapipes.iter import IterableWrapper

import stoker
from stoker.engine.iterator import LoaderIterator


class Subclass(DataLoader):
    pass


def is_ours(loader):
    return isinstance(iter(loader), LoaderIterator)


def test_it_reaches_earlier_imports_and_subclasses_and_can_be_undone():
    loaders = [DataLoader(Calls(int)), Subclass(Calls(int), num_workers=1)]
    patch = stoker.patch()
    try:
        assert all(map(is_ours, loaders))
        assert not is_ours(DataLoader(IterableWrapper([1])))
        assert not hasattr(loaders[0], "state_dict")
        assert b"stoker." not in pickle.dumps(loaders[0])
    finally:
        patch.undo()
    assert not any(map(is_ours, loaders))


def test_the_batches_are_torchs_stale_workers_included():
    def run():
        seed_all(0)
        loader = DataLoader(Calls(noisy), 2, True, num_workers=2, persistent_workers=True)
        before = run_epochs(loader, 1)
        loader.dataset.function = int
        return before, run_epochs(loader, 1)

    with stoker.patch():
        ours = run()
    assert_same(ours, run())


@pytest.mark.filterwarnings("ignore:Skipped")
def test_each_loader_takes_the_options_that_apply_to_it():
    with stoker.patch(num_workers="auto", on_error="skip", exclude=["absent"]):
        batches = iter(DataLoader(Calls(lambda i: 1 // i, 4), 2))
        assert batches._workers
        assert [batch.tolist() for batch in batches] == [[1], [0, 0]]
        assert list(DataLoader(Shards([2, 2], int), None, num_workers=2)) == [0, 100, 1, 101]


@pytest.mark.parametrize("options", [{"batch_size": 2}, {"num_workers": 3}, {"threads": 0}])
def test_a_bad_option_patches_nothing(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        stoker.patch(**options)
    assert not is_ours(DataLoader(Calls(int)))


def test_an_option_that_torchs_iterator_cannot_honour_is_an_error():
    with pytest.raises(ValueError, match="for a DataPipe, and cannot honour prefetch_bytes=9"):
        iter(stoker.DataLoader(IterableWrapper([1]), prefetch_bytes=9))
