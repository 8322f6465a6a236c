"""Tensors from lists of Python's numbers, against torch's own constructors."""

import enum
import random

import numpy as np
import pytest
import torch
from compiling import dataset_of, described
from deferring import always_deferring, compare, lazy_runs, outcomes
from support import assert_parity

import stoker
from stoker.compiler.collate import lists
from stoker.compiler.graph import checks
from stoker.compiler.lowerings import constructors

Level = enum.IntEnum("Level", "LOW")
DTYPES = [None, torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
DTYPES += [torch.float16, torch.float32, torch.float64, torch.complex64, float]
KINDS = [
    lambda rng: rng.randrange(256),
    lambda rng: rng.randrange(-(2 ** rng.choice([7, 15, 24])), 9),
    lambda rng: rng.choice([rng.random(), -0.0, 1e300, 1e-45, float("inf"), float("nan")]),
    lambda rng: rng.random() < 0.5,
]
ODD = [2**24 + 1, 2**31, 2**53 + 1, 2**63, -(2**63), 256, -1, 0.5, True, None, "1", [1], 1j]
ODD += [Level.LOW, np.int32(1), np.float64(1), torch.tensor(1)]


def examples():
    rng = random.Random(0)
    for draw in KINDS:
        flat = [draw(rng) for _ in range(96)]
        yield from (flat, [flat], [flat[:48], flat[48:]], [[x] for x in flat])
        yield from ([flat[:47], flat[47:]], [flat, tuple(flat)], [[flat, flat]], [[]] * 99)
        for odd in ODD:
            yield [*flat[: (at := rng.choice([0, 50, 96]))], odd, *flat[at:]]


@pytest.mark.parametrize("default", [torch.float32, torch.float64, torch.float16])
def test_a_result_is_torchs_own(default):
    taken = 0
    torch.set_default_dtype(default)
    try:
        for data in examples():
            for dtype in DTYPES:
                if (made := lists.tensor_from(data, dtype)) is not None:
                    assert described(made) == described(torch.tensor(data, dtype=dtype))
                    assert made.untyped_storage().resizable()
                    taken += 1
    finally:
        torch.set_default_dtype(torch.float32)
    assert taken > 100


def ragged(body):
    rows = [[*range(at, 70 + 3 * at)] for at in range(8)]
    return dataset_of(
        f"self.seen.append(i)\nrow = self.rows[i]\nreturn {body}", 8, rows=rows, seen=[]
    )


@pytest.mark.parametrize(
    ("body", "is_quick"),
    [
        ("torch.tensor(row)", True),
        ("torch.as_tensor([1] + row, dtype=torch.float32)", True),
        ("torch.LongTensor([x for x in row])", True),
        ("torch.BoolTensor(row), torch.Tensor([row]), torch.ByteTensor(row)", True),
        ("torch.tensor(row[:9])", False),
        ("torch.tensor(row, requires_grad=True)", False),
        ("torch.tensor(row, torch.int64)", False),
        ("torch.LongTensor(torch.Size(row[:2])).shape", False),
        ("torch.tensor(row + [None])", False),
    ],
)
def test_in_a_dataset(body, is_quick):
    assert bool(compare(ragged(body), 2, collate_fn=list, fails=None)) == is_quick


def pads(rows):
    width = max(map(len, rows))
    ids = torch.tensor([row + [0] * (width - len(row)) for row in rows])
    return ids, torch.tensor([len(row) for row in rows]) + torch.rand(1)


def test_in_a_collate_function():
    rows = ragged("row").rows
    assert compare(rows, 2, collate_fn=pads) >= 3
    assert_parity(lambda kind: kind(rows, 2, True, collate_fn=pads, num_workers=1))


def test_a_collate_function_with_short_lists_is_soon_left_alone():
    loader = stoker.DataLoader([[1], [2, 3]] * 8, 2, collate_fn=pads)
    list(loader)
    with lazy_runs() as runs:
        list(loader)
    assert not runs


@pytest.mark.parametrize(
    ("sizes", "options", "is_quick"),
    [
        ((2, 8), {}, True),
        (([2, 8],), {"dtype": torch.uint8, "device": torch.device("cpu")}, True),
        ((2, 3), {}, False),
        ((-2, -8), {}, False),
        ((2, 8.0), {}, False),
        ((2, 8), {"dtype": "float"}, False),
        ((2, 8), {"device": "meta"}, False),
        ((2, 8), {"requires_grad": True}, False),
    ],
)
def test_a_big_batch_of_zeros(sizes, options, is_quick, monkeypatch):
    def collate(_samples):
        batch = torch.zeros(*sizes, **options)
        return repr(batch), batch.stride()

    monkeypatch.setattr(constructors, "_MIN_ZEROS", 16)
    assert bool(compare([0, 1], 2, collate_fn=collate, fails=None)) == is_quick


def test_a_default_device_is_respected():
    with torch.device("meta"):
        assert lists.tensor_from([1] * 99, None) is None


@pytest.mark.parametrize(("body", "collate"), [("row", pads), ("torch.tensor(row)", list)])
def test_a_conversion_that_differs_is_reported_and_dropped(body, collate, monkeypatch):
    monkeypatch.setattr(checks, "_verdicts", {})
    monkeypatch.setattr(constructors, "tensor_from", lambda *_: torch.zeros(1))
    with always_deferring():
        got = outcomes(stoker.DataLoader(ragged(body), 2, collate_fn=collate))
    expected = outcomes(torch.utils.data.DataLoader(ragged(body), 2, collate_fn=collate))
    assert [batch for batch, *_ in got] == [batch for batch, *_ in expected]
    assert sum("other values" in text for _, caught, _ in got for _, text in caught) == 1
