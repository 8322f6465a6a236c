"""Everyday datasets run once a batch, with torch's batches and little work for each."""

import collections
import copy
import sys

import numpy as np
import pytest
import torch
from compiling import compare, dataset_of, described, is_batched, untimed
from torch.utils.data import ConcatDataset, Subset, TensorDataset, random_split

import stoker

TOKENS = np.random.default_rng(0).integers(50_000, size=400).astype(np.uint16)
X, Y = np.random.default_rng(0).random((24, 6), np.float32), np.arange(24) % 5
PIXELS = torch.from_numpy(np.random.default_rng(0).integers(256, size=(24, 3, 4, 5), dtype="u1"))
ROWS = list(torch.from_numpy(X))
Pair = collections.namedtuple("Pair", "x y")
WINDOWS = [
    "[torch.from_numpy(self.x[i + k : i + k + 16].astype(np.int64)) for k in (0, 1)]",
    "c = torch.from_numpy(self.x[i * 16 : (i + 1) * 16 + 1].astype('i8'))\nreturn c[:-1], c[1:]",
    "c = self.x[2 * i : 9 + 2 * i].astype('i8')\nreturn {'x': c[:-1], 'y': c[-1], 'all': c / 2}",
    "at = np.random.randint(300)\nreturn self.x[at : at + 9].astype('f4')[::2]",
    "self.x[23 - i : 30 - i].astype(np.int8)[1:]",
]
LISTS = {
    "pairs": [(x, at) for at, x in enumerate(ROWS)],
    "tensor labels": list(zip(ROWS, torch.arange(24), strict=True)),
    "arrays": list(zip(X, Y, strict=True)),
    "transposed arrays": [[x.reshape(2, 3).T, str(at)] for at, x in enumerate(X)],
    "dicts": [{"x": x, "name": "a", "more": ("b", at / 2, at > 3)} for at, x in enumerate(ROWS)],
    "named tuples": [Pair(x, at) for at, x in enumerate(ROWS)],
    "mixed types": [(x.double() if at % 5 else x, at or 0.5) for at, x in enumerate(ROWS)],
    "huge labels": [(x, 1 << 3 * at) for at, x in enumerate(ROWS)],
    "ragged": [(x[: 5 + (at != 9)], at) for at, x in enumerate(ROWS)],
    "a longer sample": [(x, at, 0)[: 2 + (at == 9)] for at, x in enumerate(ROWS)],
    "a missing key": [{"x": x} | ({"y": at} if at != 9 else {}) for at, x in enumerate(ROWS)],
    "a gradient": [(x.clone().requires_grad_(at == 9), at) for at, x in enumerate(ROWS)],
}
FAILING = {"huge labels", "ragged", "a longer sample", "a missing key"}


def table(size=24, body="torch.from_numpy(self.x[i]), int(self.y[i])"):
    return dataset_of(body, size, x=X + size, y=Y)


@pytest.mark.parametrize("body", WINDOWS)
@pytest.mark.parametrize("is_mapped", [False, True])
def test_windows_of_tokens(body, is_mapped, tmp_path):
    TOKENS.tofile(tmp_path / "tokens")
    tokens = np.memmap(tmp_path / "tokens", np.uint16, "r") if is_mapped else TOKENS
    assert compare(lambda: dataset_of(body, x=tokens), shuffle=True) == 1


@pytest.mark.parametrize("name", LISTS)
@pytest.mark.parametrize("options", [{}, {"schedule": "dynamic"}], ids=["static", "dynamic"])
def test_a_list_as_the_dataset(name, options):
    share = compare(lambda: LISTS[name], **options)
    assert share == 1 or name in FAILING or name == "a gradient"


@pytest.mark.parametrize("name", ["pairs", "arrays", "dicts"])
def test_a_split_of_a_list(name):
    part, _ = random_split(LISTS[name], [16, 8])
    assert compare(lambda: part, shuffle=True) == 1


@pytest.mark.parametrize("odd", [True, np.int64(3), torch.tensor(3), slice(2), -1, 24, 1.0])
def test_a_list_is_read_by_any_index(odd):
    subset = Subset(LISTS["pairs"], [*range(15), odd])
    compare(lambda: subset)
    compare(lambda: LISTS["pairs"], sampler=subset.indices)


@pytest.mark.parametrize(
    "change",
    [
        lambda subset: subset.dataset.reverse(),
        lambda subset: subset.dataset[12][0].zero_(),
        lambda subset: setattr(subset, "dataset", table()),
        lambda subset: setattr(subset, "indices", [5] * 24),
    ],
)
def test_a_change_to_a_list_shows_in_the_next_batch(change):
    def rest(kind):
        subset = Subset(copy.deepcopy(LISTS["pairs"]), range(24))
        with untimed():
            batches = iter(kind(subset, 8))
            next(batches)
            change(subset)
            return described(list(batches))

    assert rest(stoker.DataLoader) == rest(torch.utils.data.DataLoader)


@pytest.mark.parametrize(
    "parts",
    [
        lambda: [table(10), table(14)],
        lambda: [table(3), table(0), table(9), Subset(table(), [5, 1, 7]), table(9)],
        lambda: [ConcatDataset([table(5), table(7)]), table(12)],
        lambda: [LISTS["pairs"][:9], LISTS["pairs"][9:]],
        lambda: [TensorDataset(torch.from_numpy(X[:12]), torch.arange(12))] * 2,
        lambda: [table(size, "self.x[i] + torch.rand(1).item(), 7") for size in (10, 14)],
        lambda: [table(size, f"self.x[i] if i % 2 else -self.x[i], {size}") for size in (10, 14)],
    ],
)
def test_a_concatenation(parts):
    whole = ConcatDataset(parts())
    assert compare(lambda: whole, shuffle=True) == 1
    compare(lambda: whole, sampler=[0, -1, 23, -24, 4, 24, -25, 3], batch_size=2)
    compare(lambda: whole, shuffle=True, collate_fn=list)


def test_parts_that_differ_in_their_draws_or_fields():
    for other in "self.x[i], int(torch.randint(9, ()))", "self.x[i]":
        whole = ConcatDataset([table(9), table(15, other)])
        compare(lambda: whole, shuffle=True)  # noqa: B023


@pytest.mark.parametrize("scale", ["255", "self.mean", "self.mean[0]", "self.x[0]", "(i + 1)"])
def test_normalised_bytes(scale):
    body = f"(self.x[i].float() / 255 - self.mean) * {scale}"
    attributes = {"x": PIXELS, "mean": torch.tensor([0.4, 0.5, 0.6]).view(3, 1, 1)}
    assert is_batched(dataset_of(body, **attributes))
    assert compare(lambda: dataset_of(body, **attributes), shuffle=True) == 1


def test_a_function_without_a_kernel_loops_inside_the_batch():
    body = "row = self.x[i] * 2\nreturn {\n'y': i,\n'x': torch.tensor(np.sort(row) + 1),\n}"
    assert compare(lambda: table(body=body), shuffle=True) == 1
    (obstacle,) = stoker.DataLoader(table(body=body), 8).explain().obstacles
    assert (obstacle.line, obstacle.reason) == (7, "numpy.sort is called for each sample")


def calls_in_a_batch(dataset, batch_size, **options):
    """Return how many calls, to Python and to C, the second batch makes."""
    events = collections.Counter()
    with untimed():
        batches = iter(stoker.DataLoader(dataset, batch_size, **options))
        next(batches)
        sys.setprofile(lambda _frame, event, _argument: events.update([event]))
        try:
            next(batches)
        finally:
            sys.setprofile(None)
    return events["call"] + events["c_call"]


def test_the_work_for_a_collate_function_is_linear_in_the_fields():
    body = "[torch.from_numpy(x[i].copy()) for x in self.fields]"
    few, many = (
        calls_in_a_batch(dataset_of(body, fields=[X] * count), 2, collate_fn=len)
        for count in (20, 200)
    )
    assert many < 11 * few


@pytest.mark.parametrize(
    "dataset",
    [LISTS["pairs"], dataset_of(WINDOWS[1], x=TOKENS)],
    ids=["pairs", "windows"],
)
def test_a_bigger_batch_takes_no_more_calls(dataset):
    assert calls_in_a_batch(dataset, 12) <= calls_in_a_batch(dataset, 4) + 2
