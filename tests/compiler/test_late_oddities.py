"""A value or a type that turns up only after the samples which are compared with eager code."""

import collections
import copy

import numpy as np
import pytest
import torch
from compiling import compare, dataset_of, described, epochs, untimed
from PIL import Image
from torch.utils.data import Subset, TensorDataset

import stoker
from stoker.compiler import registry

pd = pytest.importorskip("pandas")

LATE = 19
TEXT = [f"t{at}" for at in range(24)]


def but(items, odd, at=LATE):
    items = list(items)
    items[at] = odd
    return items


def with_hole(dtype, items=range(24), at=LATE):
    return pd.Series(but(items, None, at), dtype=object).astype(dtype)


COLUMNS = {
    "float": lambda: with_hole("float64"),
    "huge": lambda: but(range(24), 2**60 + 2**36 + 1),
    "bool": lambda: np.arange(24) % 2 == 0,
    "nullable": lambda: with_hole("Int64"),
    "nullable_first": lambda: with_hole("Int64", at=16),
    "category": lambda: pd.Categorical.from_codes(but(range(24), -1), range(24)),
    "string": lambda: with_hole("string", TEXT),
    "text": lambda: but(TEXT, None),
    "object": lambda: but(range(24), ""),
    "date": lambda: with_hole("datetime64[ns]"),
    "sparse": lambda: with_hole("float64").astype("Sparse[float]"),
}
ROW_READS = [
    "float(self.df.iloc[i]['b'])",
    "str(self.df.loc[i].b), str(self.df.loc[i, ['b', 'a']]['b']), str(self.df.loc[i, 'b'])",
    "a, b = self.df.iloc[i]\nreturn str(a), str(b)",
    "self.df.iloc[i].to_numpy(np.float32)",
    "str(self.df.iloc[i].to_numpy(object)[1])",
    "str(self.df.iloc[i].astype('f8').to_numpy(object)[0])",
    "1 if self.df.iloc[i, :1].values else 0",
]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        *((name, "float") for name in COLUMNS),
        ("bool", "huge"),
        ("category", "huge"),
        ("string", "text"),
        ("text", "text"),
        ("object", "object"),
    ],
)
def test_a_row_of_any_two_columns_is_what_pandas_makes(first, second):
    df = pd.DataFrame({"a": COLUMNS[first](), "b": COLUMNS[second]()})
    for body in ROW_READS:
        compare(lambda: dataset_of(body, df=df))  # noqa: B023


def test_a_row_of_text_is_unpacked_once_a_batch():
    df = pd.DataFrame({"text": TEXT, "label": TEXT})
    assert compare(lambda: dataset_of("a, b = self.df.iloc[i]\nreturn a, b", df=df)) == 1


@pytest.mark.parametrize(
    "names", [["a", "a", "b"], pd.MultiIndex.from_tuples([("a", "x"), ("a", "y"), ("b", "")])]
)
def test_a_cell_that_pandas_reads_from_its_row(names):
    df = pd.DataFrame({"a": with_hole("Int64"), "c": range(24), "b": with_hole("float64")})
    df.columns = names
    compare(lambda: dataset_of("str(self.df.loc[i, 'b'])", df=df))


class Backwards(list):
    def __iter__(self):
        return reversed(self)

    __len__ = lambda self: 2  # noqa: E731
    __getitem__ = lambda self, at: (1, 2)[at]  # noqa: E731


GRID = np.arange(24 * 16).reshape(24, 4, 4)
ODD = {
    "truth_of_a_packed_list": (
        "x = self.v[i]\nreturn torch.tensor(x), bool(x)",
        but([[1]] * 24, [0]),
    ),
    "cast_that_checks_values": (
        "self.v[i].astype('i4', casting='same_value')",
        np.array(but([[1.0]] * 24, [1.5])),
    ),
    "write_to_read_only_array": (
        "x = np.asarray(Image.fromarray(self.v[i]).copy())\nif i == 19: x += 1\nreturn x.sum()",
        GRID.astype("u1"),
    ),
    "nan_is_found_by_identity": (
        "self.v[1].get(float(self.v[0][i]), 0)",
        (but([1.0] * 24, np.nan), {np.nan: 7}),
    ),
    "nan_from_a_branch": ("self.v.get(self.pick(i), 0)", {np.nan: 7}),
    "keys_that_are_equal": ("[str(k) for k in self.v[i]]", but([{1: 0}] * 24, {True: 0})),
    "zeros_that_are_equal": (
        "str(list({self.v[i]: 0}))",
        np.array(but([0.0] * 24, -0.0), "f4"),
    ),
    "subclass_that_iterates_otherwise": (
        "a, b = self.v[i]\nreturn a, b",
        but([[1, 2]] * 24, Backwards([1, 2])),
    ),
    "draw_whose_keyword_is_changed": (
        "p = [0.5, 0.5]\nx = np.random.choice(2, p=p)\np[0] = 1.0\np[1] = 0.0\nreturn x",
        None,
    ),
    "rounding_returns_its_argument": (
        "x = np.round(self.v[i])\nif i == 19: x += 1\nreturn x",
        GRID,
    ),
    "masked_array": (
        "self.v[i].sum() * 2",
        but([np.ones(2)] * 24, np.ma.array([1.0, 5.0], mask=[0, 1])),
    ),
    "parameter": ("self.v[i].sum()", torch.nn.Parameter(torch.ones(24, 2), requires_grad=False)),
    "subclass_of_array": ("float(self.v[i, 0, 0])", GRID.view(type("Sub", (np.ndarray,), {}))),
    "bool_among_indices": ("self.v[1][self.v[0][i]].sum()", (but([1] * 24, True), GRID)),
    "huge_index": ("self.v[1][self.v[0][i]]", (but([1] * 24, 2**63), GRID)),
    "numpy_scalar_among_floats": ("self.v[i] * 0.1", but([1.0] * 24, np.float32(3))),
    "integer_that_outgrows_64_bits": ("str(self.v[i] * 4 // 3)", but([1] * 24, 2**62)),
    "ragged_list": ("torch.tensor(self.v[i]).sum()", but([[1, 2]] * 24, [1, 2, 3])),
    "bool_in_a_list": ("torch.tensor(self.v[i]).sum()", but([[1, 2]] * 24, [True, 2.5])),
    "default_dict": (
        "self.v[i]['x']",
        but([{"x": 1}] * 24, collections.defaultdict(int)),
    ),
}


def pick(index):
    if index == LATE:
        return np.nan
    return 1.0


@pytest.mark.parametrize(("body", "value"), ODD.values(), ids=ODD)
def test_an_odd_sample_is_read_as_written(body, value):
    def make():
        kept = value if "nan" in str(value) else copy.deepcopy(value)
        return dataset_of(body, v=kept, pick=pick, Image=Image)

    compare(make)


def test_a_memory_map_among_arrays_keeps_its_type(tmp_path):
    mapped = np.memmap(tmp_path / "x", "f8", "w+", shape=2)
    body = "x = self.v[i]\nreturn torch.tensor(x), isinstance(x, np.memmap)"
    compare(lambda: dataset_of(body, v=[np.ones(2)] * 16 + [mapped] * 8))


def table_of():
    return TensorDataset(torch.arange(48.0).reshape(24, 2), torch.arange(24))


def assert_gathers_as_torch_reads(dataset, **options):
    kinds = stoker.DataLoader, torch.utils.data.DataLoader
    got, expected = (epochs(kind, dataset, **options)[0] for kind in kinds)
    assert got == expected


@pytest.mark.parametrize(
    "odd", [True, torch.tensor([3]), torch.tensor(3, dtype=torch.uint8), -1, -25, 24, 2**63, 1.0]
)
@pytest.mark.parametrize("is_subset", [False, True])
def test_a_gather_looks_at_every_index(odd, is_subset):
    indices = but(range(24), odd)
    if is_subset:
        assert_gathers_as_torch_reads(Subset(table_of(), indices))
    else:
        assert_gathers_as_torch_reads(table_of(), sampler=indices)


def test_a_gather_checks_indices_into_empty_rows():
    assert_gathers_as_torch_reads(TensorDataset(torch.ones(24, 0)), sampler=but(range(24), 99))


@pytest.mark.parametrize("kind", [TensorDataset, Subset])
def test_a_gather_respects_a_replaced_method(kind, monkeypatch):
    monkeypatch.setattr(kind, "__getitem__", lambda self, index: (index,))
    monkeypatch.delattr(Subset, "__getitems__")
    assert_gathers_as_torch_reads(Subset(table_of(), range(24)))


@pytest.mark.parametrize(
    "change",
    [
        lambda subset: setattr(subset, "dataset", TensorDataset(torch.zeros(24))),
        lambda subset: setattr(subset, "dataset", list(range(24))),
        lambda subset: setattr(subset.dataset, "tensors", (np.arange(24),)),
        lambda subset: setattr(subset.dataset, "tensors", (torch.ones(24), torch.arange(30))),
    ],
)
def test_a_gather_sees_a_change_in_the_next_batch(change):
    def rest(kind):
        subset = Subset(table_of(), range(-24, 0))
        batches = iter(kind(subset, 8))
        next(batches)
        change(subset)
        return described(list(batches))

    assert rest(stoker.DataLoader) == rest(torch.utils.data.DataLoader)


def test_a_planned_draw_does_not_see_later_writes_to_its_old_argument():
    runs = []
    for kind in stoker.DataLoader, torch.utils.data.DataLoader:
        data = dataset_of("np.random.choice(4, p=self.w)", 64, w=np.full(4, 0.25))
        np.random.seed(0)
        with untimed():
            batches = iter(kind(data, 16))
            seen = [next(batches), next(batches)]
            data.w[:], data.w = (0, 0, 0, 1), np.full(4, 0.25)
            runs.append(torch.cat([*seen, *batches]).tolist())
    assert runs[0] == runs[1]


def test_a_view_is_not_taken_for_the_copy_that_other_values_gave(monkeypatch):
    def window(row, start):
        return row[:2].copy() if start < 0 else row[start : start + 2]

    def kernel(_step, row, start):
        return None if start.array().any() else row.array()[:, :2]

    registry.load()
    rule = registry.Op("window", window, kernel=kernel)
    monkeypatch.setitem(registry.OPS, id(window), rule)
    body = "x = self.window(self.x[i], i // 16 - 1)\nif i == 19: x += 1\nreturn x"
    compare(lambda: dataset_of(body, x=np.ones((24, 4)), window=window))
