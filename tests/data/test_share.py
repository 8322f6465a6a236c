import collections
import copy
import multiprocessing
import pickle
import random
import threading
from multiprocessing.reduction import ForkingPickler

import numpy as np
import psutil
import pytest
import torch
from support import Calls, assert_same, run_script

import stoker

Record = collections.namedtuple("Record", "path label")


class Tagged(torch.Tensor):
    pass


def pairs(count):
    return [(f"train/class_{i % 1000:04}/image_{i:09}.jpg", i) for i in range(count)]


def assorted():
    grid = np.arange(24, dtype=np.float32).reshape(4, 6)
    noted = torch.arange(3)
    noted.note = "kept"
    return [
        *("text", b"bytes", 7, 2**80, 0.5, None, Record("a", 1), {"boxes": [grid], "id": 3}),
        *(grid, grid[:, ::2], np.asfortranarray(grid), grid.astype(">i4"), np.zeros((0, 2))),
        *(np.array(3), np.int16(4), np.array(["a", "bc"]), np.array([None, 1])),
        *(np.zeros(2, "i4,f8"), np.arange(2).astype("M8[s]"), np.frombuffer(b"ab", np.uint8)),
        *(torch.tensor(3), torch.ones(2, 3).t(), torch.ones(0, 4), torch.ones(3).bfloat16()),
        *(torch.ones(2, requires_grad=True), torch.tensor([1j]).conj(), torch.tensor([True])),
        *(torch.ones(2).as_subclass(Tagged), noted),
    ]


def test_items_come_back_as_they_were():
    items = assorted()
    shared = stoker.share(items)
    assert_same(list(shared), items)
    assert_same([shared[i] for i in range(len(items))], items)
    assert shared[-1].note == "kept"


@pytest.mark.parametrize("count", [5, 40_000])
def test_it_reads_like_the_list(count):
    items = pairs(count)
    shared = stoker.share(iter(items))
    assert len(shared) == count
    assert shared == items
    assert shared != items[::-1]
    for index in (0, -1, -count, True, np.int32(2), torch.tensor(3), slice(3), slice(4, 0, -2)):
        assert shared[index] == items[index]
    assert next(reversed(shared)) == items[-1]
    assert (shared.index(items[2]), shared.count(items[2]), "x" in shared) == (2, 1, False)
    assert shared + items == items + shared == shared.copy() * 2
    assert random.Random(0).sample(shared, 3) == random.Random(0).sample(items, 3)
    assert repr(shared).endswith(f", 2), ... {count - 3:,} more])")
    assert stoker.share(shared) is shared
    for index in (count, -count - 1, 2**70):
        with pytest.raises(IndexError, match="out of range"):
            shared[index]
    with pytest.raises(TypeError, match="integers or slices"):
        shared["name"]


def test_an_empty_list():
    shared = stoker.share([])
    assert (len(shared), list(shared), shared[:], bool(shared)) == (0, [], [], False)


def test_nothing_changes_it():
    shared = stoker.share([[1], np.zeros(2), torch.zeros(2)])
    for item in shared:
        item[0] = 9
    assert [item[0] for item in shared] == [1, 0, 0]
    with pytest.raises(TypeError, match="read-only"):
        shared[0] = 1
    with pytest.raises(TypeError, match="read-only"):
        shared.sort(key=len)


@pytest.mark.parametrize("kind", [torch.Tensor, Tagged])
def test_a_row_does_not_bring_its_whole_tensor(kind):
    table = torch.rand(20, 1000).as_subclass(kind)
    shared = stoker.share(table)
    assert shared.nbytes < 1.5 * table.nbytes
    assert type(shared[7]) is kind
    assert torch.equal(shared[7], table[7])


def test_outside_a_spawn_it_travels_by_value():
    for shared in stoker.share(pairs(3)), stoker.share(pairs(40_000)):
        for dumps in pickle.dumps, ForkingPickler.dumps:
            assert pickle.loads(dumps(shared)) == shared
        assert copy.deepcopy(shared) == shared


def test_small_lists_need_no_descriptor_and_big_ones_give_theirs_back():
    before = psutil.Process().num_fds()
    kept = [stoker.share(pairs(10)) for _ in range(50)]
    assert psutil.Process().num_fds() == before
    kept.append(stoker.share(pairs(40_000)))
    kept.clear()
    assert psutil.Process().num_fds() == before


def test_a_worker_copies_a_list_but_not_a_shared_one():
    def growth(items):
        def read_all(_index):
            before = psutil.Process().memory_full_info().uss
            assert sum(len(path) + label for path, label in items)
            return psutil.Process().memory_full_info().uss - before

        context = multiprocessing.get_context("fork")
        options = {"num_workers": 1, "multiprocessing_context": context}
        (grown,) = stoker.DataLoader(Calls(read_all, 1), batch_size=None, **options)
        return grown

    items = pairs(200_000)
    assert growth(stoker.share(items)) < growth(items) / 5


def test_a_class_that_no_module_holds_is_found_again(tmp_path):
    run_script(
        tmp_path,
        """
        import dataclasses, gc, pickle, cloudpickle, stoker

        @dataclasses.dataclass
        class Row:
            label: int

        sent = cloudpickle.dumps(stoker.share([Row(1), Row(2)]))
        del Row
        gc.collect()
        assert [row.label for row in pickle.loads(sent)] == [1, 2]
        """,
    )


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ({"a": 1}, "not a dict"),
        ({1}, "not a set"),
        ("folder", "not a str"),
        (3, "iterable, not int"),
        ([1, threading.Lock()], "cannot pack item 1"),
    ],
)
def test_bad_input_is_explained(value, message):
    with pytest.raises(TypeError, match=message):
        stoker.share(value)
