"""Persistent workers see changes to the dataset at the next iter()."""

import dataclasses
import functools
import operator
import os
import pathlib
import random
import sqlite3
import threading
import tracemalloc

import numpy as np
import pytest
import torch
import xxhash
from support import Calls, first
from torch.utils.data import ConcatDataset, Subset

import stoker
from stoker.snapshot.changes import Fingerprint


@dataclasses.dataclass(slots=True)
class Slotted:
    value: object


class Holder:
    def __init__(self, value=None):
        self.value, self.epoch, self.size, self.reads = value, 0, 4, 0

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        self.reads += 1
        value = self.value(index) if callable(self.value) else self.value
        return {"pid": os.getpid(), "epoch": self.epoch, "reads": self.reads, "value": value}


def persistent(dataset, **options):
    options = {"collate_fn": first, "num_workers": 1, "persistent_workers": True} | options
    return stoker.DataLoader(dataset, **options)


def put(path, value):
    """A change that sets root[path[0]][path[1]]... to `value`."""
    return lambda root: operator.setitem(
        functools.reduce(operator.getitem, path[:-1], root), path[-1], value
    )


def frame():
    return pytest.importorskip("pandas").DataFrame({"label": range(99), "name": ["x"] * 99})


def pairs():
    return [(torch.zeros(3), i) for i in range(99)]


def records():
    return [{"x": pair, "y": "text"} for pair in pairs()]


def slices(make=np.zeros):
    return [(volume, k) for volume in (make(50), make(50) + 1) for k in range(50)]


def named():
    names = tuple(map(str, range(99)))
    return [{"label": i, "names": names} for i in range(99)]


def looped():
    rows = [[i] for i in range(99)]
    for row in rows:
        row.append(row)
    return rows


CHANGES = {
    "array element": (lambda: np.zeros(1_000_000), put([777_777], 1)),
    "strided array": (lambda: np.zeros((500, 500))[:, ::3], put([(9, 9)], 1)),
    "array shape": (lambda: np.zeros(6), lambda x: x.resize((2, 3), refcheck=False)),
    "object array": (lambda: np.array([[1], "a"] * 99, object), put([50, 0], 2)),
    "tensor element": (lambda: torch.zeros(1000, 1000), put([(5, 5)], 1)),
    "tensor through numpy": (lambda: torch.zeros(99), lambda x: x.numpy().fill(1)),
    "sparse tensor": (lambda: torch.eye(3).to_sparse(), lambda x: x.mul_(2)),
    "list item": (lambda: [(str(i), i) for i in range(9999)], put([5000], ("5000", -1))),
    "int to float": (lambda: list(range(999)), put([1], 1.0)),
    "list order": (lambda: list(range(999)), list.reverse),
    "list length": (lambda: list(range(999)), list.pop),
    "short list": (lambda: [1, 2], put([0], True)),
    "record in a list": (lambda: [{"y": i} for i in range(999)], put([500, "y"], 0)),
    "list in a tuple": (lambda: [("x", [i]) for i in range(999)], put([500, 1, 0], 0)),
    "array in a list": (lambda: [np.zeros(3) for _ in range(999)], put([500, 1], 1)),
    "shape in a list": (lambda: list(np.zeros((99, 6))), put([50], np.zeros((2, 3)))),
    "dtype in a list": (lambda: list(np.zeros((99, 6))), put([50], np.zeros(6, np.int64))),
    "order of arrays": (lambda: [np.full(3, i) for i in range(99)], list.reverse),
    "columns in a list": (lambda: list(np.zeros((6, 99)).T), put([50, 1], 1)),
    "dates in a list": (lambda: list(np.zeros((99, 2), "datetime64[s]")), put([50, 1], 1)),
    "objects in arrays": (
        lambda: [np.array([[1], 2], object) for _ in range(99)],
        put([5, 0, 0], 2),
    ),
    "tensor in a list": (lambda: [torch.zeros(i % 5) for i in range(99)], put([54, 3], 1)),
    "tensor shape in a list": (lambda: list(torch.zeros(99, 6)), put([50], torch.zeros(2, 3))),
    "tensor dtype in a list": (lambda: list(torch.zeros(99, 6)), put([50], torch.zeros(6).int())),
    "tensor columns in a list": (lambda: list(torch.zeros(6, 99).T), put([50, 5], 1)),
    "sparse tensors in a list": (
        lambda: [torch.eye(2).to_sparse() for _ in range(99)],
        lambda x: x[50].mul_(2),
    ),
    "image of a pair": (pairs, put([50, 0, 2], 1)),
    "label of a pair": (pairs, lambda x: put([50], (x[50][0], 50.0))(x)),
    "pair to list": (pairs, lambda x: put([50], list(x[50]))(x)),
    "longer pair": (pairs, lambda x: put([50], (*x[50], 0))(x)),
    "order of pairs": (pairs, list.reverse),
    "tensor of a record": (records, put([50, "x", 0, 2], 1)),
    "key of a record": (records, lambda x: x[50].update(z=x[50].pop("y"))),
    "key of every record": (records, lambda x: [one.update(z=one.pop("y")) for one in x]),
    "array that rows share": (slices, put([70, 0, 3], 5)),
    "which array a row names": (slices, lambda x: put([20], (x[70][0], 20))(x)),
    "tuple that rows share": (named, put([50, "names"], ("x",) * 99)),
    "last of many items": (lambda: list(range(5000)), put([4999], 4999.0)),
    "rows that hold themselves": (looped, put([50, 0], -1)),
    "object in a list": (
        lambda: [Slotted(i) for i in range(999)],
        lambda x: setattr(x[500], "value", 0),
    ),
    "paths": (lambda: [pathlib.Path(str(i)) for i in range(99)], put([9], pathlib.Path("x"))),
    "long dict": (lambda: dict.fromkeys(range(999), 0), put([500], 1)),
    "dict key": (lambda: {"a": 1}, lambda x: x.update(b=x.pop("a"))),
    "set": (lambda: set(range(999)), lambda x: x.remove(5)),
    "bytearray": (lambda: bytearray(999), put([5], 1)),
    "generator": (lambda: random.Random(0), lambda x: x.seed(1)),
    "module weights": (lambda: torch.nn.Linear(2, 2), lambda x: x.bias.data.add_(1)),
    "partial": (lambda: functools.partial(max, [1]), lambda x: x.args[0].append(2)),
    "data frame": (frame, lambda x: operator.setitem(x.loc, (50, "label"), -1)),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_is_seen_and_nothing_else_is(name):
    make, change = CHANGES[name]
    dataset = Holder(make())
    dataset.itself, dataset.lock, dataset.nan = dataset, threading.Lock(), float("nan")
    roots = {"dataset": dataset, "collate_fn": dataset.__len__}
    before = Fingerprint(roots)
    same = Fingerprint(roots | {"collate_fn": dataset.__len__}, (), before)
    assert same.changes(before) == []
    change(dataset.value)
    changes = Fingerprint(roots, (), same).changes(same)
    assert {path[1].key for path in changes} == {"value"}


def test_a_mapped_file_is_not_read(tmp_path):
    with open(tmp_path / "sparse", "wb") as file:
        file.truncate(1 << 40)
    mapped = np.memmap(tmp_path / "sparse", mode="r+")
    roots = {"dataset": Holder([mapped, np.asarray(mapped)[5:], torch.from_numpy(mapped)])}
    assert Fingerprint(roots).changes(Fingerprint(roots)) == []


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_scalars_reach_live_workers_and_anything_else_replaces_them(context):
    dataset = Holder(np.zeros(9))
    with persistent(Subset(dataset, range(4)), multiprocessing_context=context) as loader:
        pid = list(loader)[-1]["pid"]
        dataset.value = np.zeros(9)
        assert list(loader)[-1]["reads"] == 8
        dataset.epoch = 3
        last = list(loader)[-1]
        assert (last["pid"], last["epoch"], last["reads"]) == (pid, 3, 12)
        assert loader.stats().replaced_for is None

        dataset.value[4] = 7
        last = list(loader)[-1]
        assert (last["value"][4], last["epoch"], last["reads"]) == (7, 3, 4)
        assert loader.stats().replaced_for == "dataset.dataset.value"


def test_a_swapped_transform_inside_a_concatenation():
    parts = [Holder(lambda i: i), Holder(lambda i: i)]
    with persistent(ConcatDataset([parts[0], Subset(parts[1], [3])])) as loader:
        assert [batch["value"] for batch in loader] == [0, 1, 2, 3, 3]
        parts[1].value = lambda i: -i
        assert [batch["value"] for batch in loader] == [0, 1, 2, 3, -3]
        loader.collate_fn = len
        assert list(loader) == [1] * 5


def test_labels_from_a_database_with_a_new_length():
    class Labels:
        def __init__(self):
            self.database, self.rows = sqlite3.connect(""), []
            self.database.execute("create table labels (label)")

        def add(self, label):
            self.database.execute("insert into labels values (?)", (label,))
            self.rows = self.database.execute("select label from labels").fetchall()

        def __len__(self):
            return len(self.rows)

        def __getitem__(self, index):
            return self.rows[index][0]

    labels = Labels()
    with persistent(labels, exclude=["database"], multiprocessing_context="spawn") as loader:
        for count in (1, 2, 3):
            labels.add(count)
            assert list(loader) == list(range(1, count + 1))
    labels.database.close()


def test_excluded_attributes_are_not_compared():
    dataset = Holder()
    dataset.log = []
    with persistent(dataset, exclude=["log"]) as loader:
        list(loader)
        dataset.log.append(1)
        assert list(loader)[-1]["reads"] == 8


def test_without_tracking_workers_stay_stale_until_close():
    dataset = Holder("old")
    with persistent(dataset, track_changes=False) as loader:
        list(loader)
        dataset.value = "new"
        assert next(iter(loader))["value"] == "old"
        loader.close()
        assert next(iter(loader))["value"] == "new"


@pytest.mark.parametrize("replace", [False, True])
def test_shuffles_and_augmentations_differ_between_epochs(replace):
    dataset = Calls(lambda i: (i, random.random(), np.random.rand(), torch.rand(()).item()), 12)
    dataset.history, orders, draws = [], set(), set()
    with persistent(dataset, shuffle=True, num_workers=2) as loader:
        for epoch in range(4):
            dataset.history += [epoch] * replace
            rows = list(loader)
            orders.add(tuple(row[0] for row in rows))
            draws.update(draw for row in rows for draw in row[1:])
    assert (len(orders), len(draws)) == (4, 4 * 12 * 3)


def test_a_new_path_reaches_workers_that_open_their_file_on_first_use(tmp_path):
    class Lazy(Holder):
        def __getitem__(self, index):
            self.value = self.value or pathlib.Path(self.path).read_text()
            return self.value

    dataset = Lazy()
    with persistent(dataset) as loader:
        for name in "ab":
            (tmp_path / name).write_text(name)
            dataset.path = str(tmp_path / name)
            assert set(loader) == {name}


def test_a_long_list_of_shared_tensors_is_not_read():
    shared = torch.zeros(99, 8).share_memory_()
    roots = {"dataset": list(zip(shared, range(99), strict=True))}
    before = Fingerprint(roots)
    shared[5] = 1  # workers share the memory, so they see this
    assert Fingerprint(roots, before=before).changes(before) == []


@pytest.mark.parametrize("make", [np.zeros, torch.zeros])
def test_an_array_that_many_rows_share_is_hashed_once(make, monkeypatch):
    sizes, digest = [], xxhash.xxh3_128_digest
    monkeypatch.setattr(xxhash, "xxh3_128_digest", lambda x: sizes.append(x.nbytes) or digest(x))
    Fingerprint({"dataset": slices(make)})
    assert sizes == [make(50).nbytes] * 2


def test_a_tuple_that_many_rows_share_is_looked_at_once():
    names = tuple(map(str, range(1000)))
    roots = {"dataset": [(i, names) for i in range(5000)]}
    tracemalloc.start()
    Fingerprint(roots)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 4_000_000  # a pointer to each name of each row would be 40 MB


def test_a_long_list_of_a_files_rows_is_not_read(tmp_path):
    mapped = np.memmap(tmp_path / "rows", np.uint8, "w+", shape=(99, 8))
    roots = {"dataset": list(np.asarray(mapped))}
    before = Fingerprint(roots)
    mapped[5] = 1  # workers share the file, so they see this
    assert Fingerprint(roots, before=before).changes(before) == []
