"""Persistent workers see changes to the dataset at the next iter()."""

import collections
import copy
import dataclasses
import functools
import io
import operator
import os
import pathlib
import random
import sqlite3
import sys
import threading
import tracemalloc
import types

import numpy as np
import pytest
import torch
import xxhash
from support import Calls, first, run_script
from torch.utils.data import ConcatDataset, IterableDataset, Subset, get_worker_info

import stoker
from stoker.introspect.changes import ChangeDetector, Fingerprint
from stoker.introspect.exclusion import Excluded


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


def scaled():
    tensor = torch.ones(2)
    tensor.scale = 1
    return tensor


def assign(name, value):
    return lambda owner: setattr(owner, name, value)


def chain(length):
    return functools.reduce(lambda rest, _: types.SimpleNamespace(value=rest), range(length), [0])


def end_of(link):
    while not isinstance(link, list):
        link = link.value
    return link


def grid(side=20):
    return [[[i] * side for i in range(side)] for _ in range(side)]


def image():
    return pytest.importorskip("PIL.Image").new("L", (4, 4))


class Stateless(Holder):
    def __getitem__(self, index):
        return self.epoch


CHANGES = {
    "order of an OrderedDict": (
        lambda: collections.OrderedDict(a=1, b=2),
        lambda x: x.move_to_end("a"),
    ),
    "row of a structured array": (lambda: list(np.zeros(3, [("y", "i4")])), put([1, "y"], 5)),
    "number beside an object": (lambda: np.zeros(2, [("x", "O"), ("y", "f4")]), put(["y", 1], 5)),
    "fill value": (lambda: np.ma.array([1, 2], mask=[0, 1]), assign("fill_value", -1)),
    "mask": (lambda: np.ma.array([1, 2], mask=[0, 1]), put([0], np.ma.masked)),
    "attribute of a tensor": (scaled, assign("scale", 2)),
    "requires_grad": (lambda: torch.ones(2), torch.Tensor.requires_grad_),
    "class": (Holder, assign("__class__", Stateless)),
    "default factory": (lambda: collections.defaultdict(int), assign("default_factory", float)),
    "long deque": (lambda: collections.deque(range(99)), collections.deque.rotate),
    "short deque": (lambda: collections.deque(range(3)), collections.deque.rotate),
    "memoryview": (lambda: memoryview(bytearray(9)), put([5], 1)),
    "file in memory": (io.BytesIO, lambda x: x.write(b"x")),
    "iterator": (lambda: iter([1, 2]), next),
    "method of a dict": (lambda: {1: [2]}.get, lambda x: x(1).append(3)),
    "pixel": (image, lambda x: x.putpixel((1, 1), 9)),
    "lazy module": (lambda: torch.nn.LazyLinear(2), lambda x: x(torch.ones(3))),
    "end of a chain": (lambda: chain(3000), lambda x: end_of(x).append(1)),
    "nested lists": (grid, put([19, 19, 19], -1)),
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


@pytest.mark.parametrize("in_long_list", [False, True])
@pytest.mark.parametrize("name", CHANGES)
def test_a_change_is_seen_and_nothing_else_is(name, in_long_list):
    make, change = CHANGES[name]
    value = make()
    dataset = Holder([*range(99), value] if in_long_list else value)
    dataset.itself, dataset.lock, dataset.nan = dataset, threading.Lock(), float("nan")
    roots = {"dataset": dataset, "collate_fn": dataset.__len__}
    before = Fingerprint(roots)
    same = Fingerprint(roots | {"collate_fn": dataset.__len__}, (), before)
    assert same.changes(before) == []
    change(value)
    changes = Fingerprint(roots, (), same).changes(same)
    assert {path[1].key for path in changes} == {"value"}


def test_a_mapped_file_is_not_read(tmp_path):
    with open(tmp_path / "sparse", "wb") as file:
        file.truncate(1 << 40)
    mapped = np.memmap(tmp_path / "sparse", mode="r+")
    roots = {"dataset": Holder([mapped, np.asarray(mapped)[5:], torch.from_numpy(mapped)])}
    assert Fingerprint(roots).changes(Fingerprint(roots)) == []


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_workers_stay_until_the_dataset_changes(context):
    dataset = Holder(np.zeros(9))
    with persistent(Subset(dataset, range(4)), multiprocessing_context=context) as loader:
        pid = list(loader)[-1]["pid"]
        dataset.value = np.zeros(9)
        assert list(loader)[-1]["reads"] == 8
        assert loader.stats().replaced_for is None

        dataset.epoch = 3
        last = list(loader)[-1]
        assert (last["pid"] != pid, last["epoch"], last["reads"]) == (True, 3, 4)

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


def test_a_glance_passes_over_what_raises_at_any_use():
    dataset = Holder([Excluded("log"), torch.eye(2).to_sparse(), torch.nn.LazyLinear(2)])
    now, then = (Fingerprint({"dataset": dataset}, glance=True) for _ in range(2))
    assert now.changes(then) == []


def test_the_comparison_leaves_an_array_resizable():
    dataset = Holder([np.zeros(3) for _ in range(99)])
    try:
        dataset.value[4].resize(9)
    except ValueError:
        pytest.skip("this NumPy resizes no array that a list holds")
    before = Fingerprint({"dataset": dataset})
    dataset.value[5].resize(9)
    assert Fingerprint({"dataset": dataset}, (), before).changes(before)


def python_calls(value):
    """In the comparison of an unchanged dataset."""
    roots, calls = {"dataset": Holder(value)}, []
    before = Fingerprint(roots)
    sys.setprofile(lambda _frame, event, _argument: event == "call" and calls.append(event))
    try:
        assert Fingerprint(roots, (), before).changes(before) == []
    finally:
        sys.setprofile(None)
    return len(calls)


@pytest.mark.parametrize(
    ("make", "size"),
    [(chain, 300), (grid, 30), (lambda n: [{"y": [i]} for i in range(n)], 3000)],
    ids=["chain", "grid", "records"],
)
def test_a_bigger_dataset_takes_no_more_python_calls(make, size):
    assert python_calls(make(3 * size)) < 1.2 * python_calls(make(size))


RESIZING = """
import sys, threading
import numpy as np, torch
from stoker.introspect.changes import Fingerprint

roots = {"list": [0] * 100_000, "dict": {}, "bytes": bytearray(), "array": np.ones(1 << 23)}
roots["tensors"] = [torch.ones(1 << 24), *torch.ones(99)]
storage, stop = roots["tensors"][0].untyped_storage(), threading.Event()

def resize():
    while not stop.is_set():
        for size in (0, 1 << 26):  # so big that freeing it unmaps it
            roots["list"][:] = [0] * (size >> 9)
            roots["bytes"][:] = bytes(size >> 4)
            roots["dict"].update(dict.fromkeys(range(9999))) if size else roots["dict"].clear()
            roots["array"].resize(size >> 3, refcheck=False)
            storage.resize_(size)
            stop.wait(0.002)

sys.setswitchinterval(1e-4)
thread, before = threading.Thread(target=resize), None
thread.start()
try:
    for _ in range(30):
        before = Fingerprint(roots, (), before)
finally:
    stop.set()
    thread.join()
roots["list"].append(1)
print(("list", True) in [path[0] for path in Fingerprint(roots, (), before).changes(before)])
"""


def test_another_thread_may_resize_what_is_being_compared(tmp_path):
    assert run_script(tmp_path, RESIZING).split() == ["True"]


class Source:
    def __init__(self, name):
        self.name, self.repeat = name, 1


class Mix(IterableDataset):
    def __init__(self, rearrange):
        self.sources, self.rearrange = [Source(name) for name in "abcdefgh"], rearrange

    def __iter__(self):
        self.rearrange(self)
        return iter("".join(source.name * source.repeat for source in self.sources))


REARRANGEMENTS = {
    "shuffled": lambda mix: random.Random(0).shuffle(mix.sources),
    "rebound": lambda mix: setattr(mix, "sources", mix.sources[::-1]),
    "copied": lambda mix: setattr(mix, "sources", copy.deepcopy(mix.sources)),
    "left alone": lambda mix: None,
}


@pytest.mark.parametrize("how", REARRANGEMENTS)
def test_a_change_reaches_an_object_that_the_worker_had_moved(how):
    mix = Mix(REARRANGEMENTS[how])
    with persistent(mix) as loader:
        list(loader)
        mix.sources[0].repeat = 0
        assert sorted(loader) == list("bcdefgh")
        assert loader.stats().replaced_for == "dataset.sources[0].repeat"


class Span(IterableDataset):
    def __init__(self, lazy):
        self.start, self.end, self.lazy, self.own = 0, 8, lazy, None

    def __iter__(self):
        if self.lazy and self.own is None:
            self.own = range(self.end)[get_worker_info().id :: 2]
        return iter(self.own or range(self.start, self.end))


def narrow_span(worker):
    span = get_worker_info().dataset
    span.start, span.end = worker * span.end // 2, (worker + 1) * span.end // 2


def fill_span(worker):
    span = get_worker_info().dataset
    span.own = range(span.end)[worker::2]


@pytest.mark.parametrize(
    ("init", "context"),
    [(narrow_span, "fork"), (narrow_span, "spawn"), (fill_span, "fork"), (None, "fork")],
)
def test_a_workers_shard_follows_a_new_end(init, context):
    span = Span(lazy=init is None)
    options = {"num_workers": 2, "worker_init_fn": init, "multiprocessing_context": context}
    with persistent(span, **options) as loader:
        for span.end in (8, 12, 6):
            assert sorted(loader) == list(range(span.end))


@pytest.mark.parametrize("table", [np.arange(4), list(range(99))], ids=["array", "long list"])
def test_what_worker_init_fn_cut_short_is_cut_again(table):
    def init(_worker):
        if isinstance(table, list):
            del dataset.table[dataset.epoch :]
        else:
            dataset.table = dataset.table[: dataset.epoch]

    dataset = Holder(lambda _: len(dataset.table))
    dataset.table = table
    with persistent(dataset, worker_init_fn=init) as loader:
        for dataset.epoch in (1, 3):
            assert {batch["value"] for batch in loader} == {dataset.epoch}


@pytest.mark.filterwarnings("ignore::stoker.StokerWarning")
@pytest.mark.parametrize("schedule", ["static", "dynamic"])
@pytest.mark.parametrize("kept_in", ["attribute", "closure"])
def test_nothing_that_a_worker_derived_from_an_old_value_survives(schedule, kept_in):
    dataset, cache = Calls(lambda i: cache.setdefault(i, dataset.scale), 16), {}
    if kept_in == "attribute":
        dataset.cache = cache
    with persistent(dataset, num_workers=2, shuffle=True, schedule=schedule) as loader:
        for dataset.scale in range(3):
            assert set(loader) == {dataset.scale}


@pytest.mark.filterwarnings("ignore:.*dataset.reads")
@pytest.mark.parametrize("schedule", ["static", "dynamic"])
def test_a_change_where_a_worker_has_written_replaces_it(schedule):
    dataset = Holder()
    with persistent(dataset, schedule=schedule) as loader:
        pid = list(loader)[-1]["pid"]
        dataset.reads = 100
        batches = list(loader)
        assert [batch["reads"] for batch in batches] == [101, 102, 103, 104]
        assert (batches[0]["pid"] != pid, loader.stats().replaced_for) == (True, "dataset.reads")


def test_every_replacement_gives_the_same_new_seeds():
    def second_epoch(change):
        torch.manual_seed(0)
        dataset = Holder(lambda _: random.random())
        with persistent(dataset, num_workers=2) as loader:
            draws = [batch["value"] for batch in loader]
            change(dataset)
            return draws + [batch["value"] for batch in loader]

    draws = second_epoch(assign("reads", 100))
    assert draws == second_epoch(assign("other", [1]))
    assert len(set(draws)) == 8


class Doubling(Stateless):
    def __setstate__(self, state):
        vars(self).update(state, epoch=2 * state["epoch"])


def test_a_class_that_unpickles_itself_gets_to_do_so_again():
    dataset = Doubling()
    with persistent(dataset, multiprocessing_context="spawn") as loader:
        for dataset.epoch in (1, 3):
            assert set(loader) == {2 * dataset.epoch}


@pytest.mark.parametrize("beside", [[], [torch.zeros(1)]])
def test_tuples_that_two_lists_share_are_unchanged_until_what_they_hold_changes(beside):
    rows = [(number, [number]) for number in range(200)]
    roots = {"dataset": types.SimpleNamespace(all=rows, some=[*rows[::2], *beside])}
    detector = ChangeDetector(roots, ())
    assert [detector.update(roots, ()) for _ in range(3)] == [None] * 3
    rows[4][1].append(0)
    assert detector.update(roots, ()) == "dataset.all"
