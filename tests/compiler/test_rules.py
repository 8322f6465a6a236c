"""Each rule for Python, NumPy and torch, against the installed library on seeded random data."""

import collections
import copy
import random

import numpy as np
import pytest
import torch
from compiling import (
    compare,
    compare_in_trainer,
    dataset_of,
    defined,
    numbers,
    tensor_of,
)

from stoker.compiler import examples, registry
from stoker.compiler.batch import objects, steps
from stoker.compiler.batch.steps import describe

EFFECTS = registry.PURE, registry.writes_to(0)
TRIALS = 12
ARGUMENTS = [
    *[
        "x",
        "x, y",
        "x, 2",
        "x, 0",
        "x, -1",
        "x, 1, 0",
        "x, 0, 1",
        "x, 1, 3",
        "x, (1, 0)",
        "x, (-1,)",
    ],
    *["[x, y]", "[x, y], 1", "x, y > 1", "x, y > 1, 5", "x > 1, x, y", "x, 0, (3, 1)", "x, (1, 1)"],
    *["x, 0, torch.tensor([1, 0])", "x, 0, torch.zeros(3, 4).long()", "x, 0, 1, 2", "x, 2, 2"],
    *["x, dtype=DTYPE", "x, DTYPE", "x[0, 0]", "x[0, 0].item()", "x[0].tolist()", "i", "i, 2"],
    *["3", "(3, 4)", "(3, 4), 2", "1, 2, 3", "[1, 5, 9], i", "[1, 5, i], 5", "name", "name, 'b'"],
    *["name, 'a', 'b'", "name, 9", "name, [name, 'c']", "name[0]", "x[0, 0], DTYPE", "", "'cpu'"],
    *[
        "x.numpy()",
        "(1, i), i",
        "x, (2, 3, 4)",
        "x[0].long().abs() % 3, 3",
        "[1, 2]",
        "'f4'",
        "i, i",
    ],
]


def generic_rules():
    """Those that hand any arguments to the library's function. The others have tests below."""
    registry.load()
    generic = {None, describe, objects.convert, steps.create}
    generic |= {steps.legacy, steps.on_cpu}
    ours = ("PIL", "functional", "v2", "torchvision")
    found = [
        x
        for x in registry.OPS.values()
        if x.batched in generic and x.effect in EFFECTS and not x.name.startswith(ours)
    ]
    return {rule.name: rule for rule in found}


def data(rng, library, dtype=None):
    values = {name: numbers(rng, (24, 3, 4), dtype) for name in "ab"}
    kind = rng.choice(["float32", "float64", "int64", "uint8", "bool"])
    if library == "torch":
        values = {name: tensor_of(array) for name, array in values.items()}
    names = [rng.choice(["ab", " a/b.c", "12", "B"]) for _ in range(24)]
    return values | {"names": names, "kind": getattr(torch, kind) if library == "torch" else kind}


def calling(rule, arguments, attributes):
    x = "self.a[i - 4] * 1" if rule.effect.writes_to == 0 else "self.a[i - 4]"
    body = f"x, y, name, DTYPE = {x}, self.b[i], self.names[i], self.kind\n"
    body += f"result = self.function({arguments})\nreturn result, x"
    return dataset_of(body, 16, function=rule.function, **copy.deepcopy(attributes))


def works(dataset):
    try:
        dataset[1]
    except Exception:
        return False
    return True


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("initial", sorted({name[0] for name in generic_rules()}))
def test_each_function_gives_the_librarys_result_or_error(initial):
    for name, rule in generic_rules().items():
        if name[0] != initial:
            continue
        rng, calls = random.Random(name), []
        for library in (
            ["torch"] if "torch" in name else ["numpy"] if "numpy" in name else ["numpy", "torch"]
        ):
            for dtype in "int64", "float32":
                plain = data(random.Random(1), library, dtype)
                tried = dict.fromkeys([*examples.argument_lists(rule), *ARGUMENTS])
                calls += [(library, x, dtype) for x in tried if works(calling(rule, x, plain))]
        assert calls, f"no arguments suit {name}"
        for trial in range(TRIALS if rule.kernel else 3):
            library, arguments, dtype = rng.choice(calls)
            attributes = data(rng, library, None if trial else dtype)
            dataset = calling(rule, arguments, attributes)
            if works(dataset) and not is_repeatable(rule, arguments):
                continue
            try:
                compare(lambda: calling(rule, arguments, attributes))  # noqa: B023
            except (AssertionError, Warning) as error:
                raise AssertionError(f"{name}({arguments}), trial {trial}") from error


def is_repeatable(rule, arguments):
    """A legacy constructor leaves the memory for a size unset."""
    return rule.batched is not steps.legacy or arguments in ("x", "x[0].tolist()", "[1, 2]")


BATCHED = [
    *[
        "self.a[i]",
        "self.a[-i - 1]",
        "self.a[i, 1]",
        "self.a[i, :, ::-1]",
        "self.a[i][None, ..., 1]",
    ],
    *["self.a[:, i % 3][:2]", "self.a[i][[2, 0]]", "self.a[i][i % 3]", "self.a[i + 3]"],
    *["self.a[i // 2 : i // 2 + 5]", "self.a[i : i + 4 : 2, 1]", "self.a[0, :, i % 2 : i % 2 + 2]"],
    *["self.a[i + 1 : i + 1 + 3]", "self.a[i + 3 : i + 3]", "self.a[i + 20 : i + 22]"],
    *["self.a[i].T", "self.a[i][:1].swapaxes(0, 1)", "abs(self.a[i])", "~self.a[i]"],
    *["self.a[i][0, 0] < 0.1", "self.a[i][0, 0] - 200", "self.a[i] != 300", "0.1 < self.a[i]"],
    *[
        "self.a[i][0, 0].item() // (i + 1)",
        "i + 2**63 - 9",
        "(i - 3) ** -1",
        "self.a[i][1:, i % 4]",
    ],
    *["self.a[i - 2 : i + 1]", "self.a[i : i + 9]", "self.a[i] + self.b[i]", "self.a[i] * 0.3"],
    *["self.a[i] / self.b[i][0]", "7 - self.a[i]", "self.a[i] // 3", "self.a[i] % (i + 1)"],
    *[
        "self.a[i] > 0.1",
        "self.a[i] == self.b[i]",
        "self.a[i][0, 0] * self.b[i][1, 1]",
        "-self.a[i]",
        "torch.as_tensor(self.a[i]).clamp(0, 0.7), torch.as_tensor(self.a[i] * -0.0).clip(min=0)",
        "torch.clamp(torch.as_tensor(self.a[i]), 2, -1), torch.as_tensor(self.b[i]).clip(max=0.1)",
    ],
]


@pytest.mark.parametrize("library", ["numpy", "torch"])
@pytest.mark.parametrize("expression", BATCHED)
def test_indexing_and_arithmetic_over_dtypes_and_layouts(expression, library):
    for seed in range(TRIALS):
        compare(lambda: dataset_of(expression, **data(random.Random(seed), library)))  # noqa: B023


DRAWS = [
    *["random.random()", "random.uniform(1, 2)", "random.randint(1, 6)", "random.randrange(9)"],
    *["random.gauss(0, 1)", "random.normalvariate(0, 1)", "random.choice(self.items)"],
    *["np.random.rand(2)", "np.random.randn()", "np.random.randint(5)", "np.random.random()"],
    *["np.random.random_sample(2)", "np.random.choice(5)", "np.random.choice(self.array)"],
    *[
        "np.random.permutation(4)",
        "self.rng.integers(5)",
        "self.rng.random(3)",
        "self.own.random()",
    ],
    *[
        f"{x}.{y}"
        for x in ("np.random", "self.rng")
        for y in ("normal()", "uniform()", "beta(1, 2)")
    ],
    *[
        f"self.rng.{x}"
        for x in ("standard_normal()", "binomial(3, 0.5)", "poisson()", "exponential()")
    ],
    *[
        "torch.rand(1)",
        "torch.rand(())",
        "torch.rand(2, 3)",
        "torch.randn(20)",
        "torch.randperm(5)",
    ],
    *[
        "torch.randint(7, (1,))",
        "torch.randint(-3, 1 << 20, size=())",
        "torch.randint(1 << 40, (1,))",
    ],
    *[
        "torch.rand_like(self.x[i])",
        "torch.randn_like(self.x[i])",
        "torch.rand(1, generator=self.g)",
    ],
]


def drawing(expressions):
    owned = {"rng": np.random.default_rng(1), "own": random.Random(1), "g": torch.Generator()}
    data = {"items": [3, 1, 4], "array": np.arange(5.0), "x": torch.zeros(24, 3)}
    return dataset_of(", ".join(expressions), 23, **owned, **data)


@pytest.mark.parametrize("options", [{}, {"schedule": "dynamic"}], ids=["static", "dynamic"])
def test_draws_keep_their_order(options):
    rng, in_bulk = random.Random(0), ["torch.rand(1)", "torch.randint(7, (1,))"]
    groups = [[one] for one in DRAWS] + [rng.sample(DRAWS, 3) for _ in range(30)]
    for group in [*groups, *(rng.choices(in_bulk, k=count) for count in (2, 3, 4, 5))]:
        assert compare(lambda: drawing(group), batch_size=7, **options) == 1, group  # noqa: B023


PYTHON = [
    "self.pairs[i]",
    "x, (y, z) = self.nested[i]\nreturn x + y, z",
    "first, *rest = self.rows[i]\nreturn first, rest",
    "{key: torch.tensor(value) for key, value in self.records[i].items()}",
    "x = dict(self.records[i], at=i)\nx['a'] += 1\nx.update(c=2)\nx.pop('b')\nreturn x",
    "item = self.records[i].copy()\nitem.setdefault('z', i)\nreturn {**item, 'n': len(item)}",
    "x = []\nfor k, v in enumerate(self.rows[i], 1):\n x.append(k * v)\nx.extend([i])\nreturn x",
    "[a - b for a, b in zip(self.rows[i], reversed(self.rows[i]))]",
    "tuple(map(lambda column: column[i], self.columns))",
    "tuple(column[i] for column in self.columns if len(column) > 1)",
    "def scaled(x, by=2):\n return x * by\nreturn scaled(i), scaled(x=i, by=i)",
    "f'{i:03}-{self.names[i]!r}', self.names[i] + '!', '%d' % i, '-'.join([self.names[i], 'x'])",
    "i if 3 < i <= 9 else -i, i > 4 and i or 99, not i % 3",
    "self.table.get(self.names[i], -1), self.names[i] in self.table, i not in (1, 2)",
    "isinstance(i, (int, slice)), torch.is_tensor(i), type(i) is int, self.optional[i] is None",
    "getattr(self, 'absent', 5) + i, hasattr(self, 'rows')",
    "min(i, 5), max(self.rows[i]), sum(x for x in self.rows[i]), sorted(self.rows[i]), any([i, 0])",
    "self.rows[i][:2] + [0] * 2, self.rows[i][i % 3], self.columns[0][i % 9 : i % 9 + 2]",
    "k = 0\nwhile k < i % 3:\n k += 1\nreturn k",
    "try:\n return self.rows[i]\nexcept KeyError:\n return None",
    "copy.copy(self.rows[i]), copy.deepcopy(self.array[i]), self.rows[i].copy()",
    "list(self.rows[i]), tuple(self.array[i])",
    "x = np.zeros(5)\nx[i % 5] = 1\nx[:2] += i\nreturn x",
    "x = self.array[i].astype('f4')\nx /= 3\ny = torch.from_numpy(x)\nreturn y.mul_(2)",
    "self.objects[i].x, self.objects[i].double(), self.objects[i].half, self.points[i].y",
    "self.Point(self.array[i], y=i)",
]


def pythonic(body):
    space = defined(CLASSES)
    dataset = dataset_of(
        body,
        pairs=[(i, str(i)) for i in range(24)],
        nested=[(i, (i / 2, torch.ones(2) * i)) for i in range(24)],
        rows=[[i, 2 * i, 7] for i in range(24)],
        records=[{"a": i, "b": [i / 2, 1.0]} for i in range(24)],
        columns=[list(range(24)), np.arange(24.0)],
        names=list("abc") * 8,
        table={"a": 1, "b": 2},
        optional=[None, 1] * 12,
        array=np.arange(48).reshape(24, 2),
        objects=[space["Record"](i) for i in range(24)],
        points=[POINT(i, -i) for i in range(24)],
        Point=POINT,
    )
    type(dataset).__getitem__.__globals__["copy"] = copy
    return dataset


POINT = collections.namedtuple("Point", "x y")
CLASSES = """
import dataclasses

@dataclasses.dataclass
class Record:
    x: int

    def double(self):
        return 2 * self.x

    @property
    def half(self):
        return self.x / 2
"""


@pytest.mark.parametrize("body", PYTHON)
def test_python_as_people_write_it(body):
    assert compare(lambda: pythonic(body), shuffle=True) == 1
    compare(lambda: pythonic(body), collate_fn=list)
    compare_in_trainer(lambda: pythonic(body))
