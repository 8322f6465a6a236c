"""Random `__getitem__` programs, compiled and as written.

python tests/programs.py COUNT [FIRST]
"""

import random
import sys
import warnings

import numpy as np
import torch
from compiling import compare, compare_in_trainer, dataset_of, numbers, tensor_of

SIZE = 24
NUMPY_DTYPES = [
    "np.float32",
    "np.float64",
    "np.int64",
    "np.int32",
    "np.uint8",
    "bool",
    "np.float16",
]
TORCH_DTYPES = [
    f"torch.{x}" for x in ("float32", "float64", "long", "int32", "uint8", "bool", "half")
]
NUMBERS = ["2", "3", "-1", "255", "0.5", "0.1307", "300", "0", "1e30", "True", "np.float32(0.3)"]
OPERATORS = ["+", "-", "*", "/"] * 4 + ["//", "%", "<", ">=", "==", "**"]
KEYS = ["0", "-1", "1:", "::2", "::-1", "..., 0", "None", ":, 1:3", "[0, 2]", "i % 3", "i % 2 :"]

# By the kind of the result: an array, a tensor or a number. Each {} is filled in by its name.
STEPS = {
    "array": [
        *["self.a[i]", "self.b[i]", "self.m[i]", "self.a[{index}]", "self.m[i, {key}]"] * 2,
        *["self.a[i : i + 3]", "self.m[:, i % 3][:4]", "self.m[i : i + 4 : 2, 1]"],
        *["{array} {operator} {number}", "{number} {operator} {array}"] * 2,
        *["{array} {operator} {array}", "{array}.astype({numpy_dtype})", "{array}[{key}]"] * 2,
        *["np.array({array})", "np.asarray({array}, dtype={numpy_dtype})", "{array}.copy()"],
        *["{array}.T", "{array}.reshape(-1)", "np.expand_dims({array}, 0)", "-{array}"],
        *["np.concatenate([{array}, {array}])", "np.stack([{array}, {array}], -1)"],
        *[
            "np.array(self.lists[i])",
            "np.array([{number}, {number}])",
            "np.zeros(4, {numpy_dtype})",
        ],
        *["{tensor}.numpy()", "np.flip({array}, 0)", "np.abs({array})", "np.clip({array}, 0, 9)"],
        *["np.random.randn(4)", "self.rng.normal(size=4)", "np.ascontiguousarray({array})"],
    ],
    "tensor": [
        *["self.t[i]", "self.u[i]", "self.t[{index}]", "self.u[i : i + 2]", "self.tensors[i]"] * 2,
        *["torch.tensor({array})", "torch.from_numpy({array})", "torch.tensor({number})"] * 2,
        *["torch.as_tensor({array}, dtype={torch_dtype})", "torch.FloatTensor({array})"],
        *["torch.tensor({number}, dtype={torch_dtype})", "torch.tensor([{number}, {number}])"],
        *["torch.tensor(self.lists[i])", "torch.LongTensor(self.lists[i])"],
        *["torch.tensor(self.lists[i], dtype={torch_dtype})", "torch.tensor(self.ragged[i])"],
        *["{tensor} {operator} {number}", "{number} {operator} {tensor}"] * 2,
        *["{tensor} {operator} {tensor}", "{tensor}.to({torch_dtype})", "{tensor}[{key}]"] * 2,
        *["{tensor}.float()", "{tensor}.long()", "{tensor}.clone()", "{tensor}.contiguous()"],
        *["{tensor}.view(-1)", "{tensor}.unsqueeze(0)", "{tensor}.t()", "{tensor}.flip(0)"],
        *["torch.cat([{tensor}, {tensor}])", "torch.stack([{tensor}, {tensor}])", "{tensor}.sum()"],
        *["{tensor}.div_({number})", "{tensor}.add_({tensor})", "torch.ones_like({tensor})"],
        *["torch.zeros(4)", "torch.rand(1)", "torch.randn(4)", "torch.randint(9, (1,))"],
        *["{tensor}.mul({number})", "{tensor}.abs()", "{tensor}.unsqueeze(0).permute(1, 0)"],
    ],
    "number": [
        *["i", "self.y[i]", "self.labels[i]", "self.mixed[i]", "self.table[self.names[i]]"] * 2,
        *["{number} {operator} {number}", "int({number})", "float({number})", "len({array})"],
        *["{tensor}.sum().item()", "{array}.shape[0]", "max({number}, {number})", "abs({number})"],
        *["random.random()", "random.randint(0, 5)", "np.random.rand()", "self.own.random()"],
        *["torch.rand(1).item()", "int(torch.randint(3, 8, ()))", "random.choice(self.labels)"],
        *["len(self.ragged[i])", "({number} if {condition} else {number})", "self.scale"],
    ],
}
CONDITIONS = ["i % 2", "i < 5", "{number} > 0.5", "random.random() < 0.5", "self.scale", "i == 13"]
INDICES = ["i + 1", "-i", "i * 2", "self.labels[i]", "i // 2", "i - 30", "self.y[i] % 5"]
EFFECTS = [
    *["{array} += {number}", "{tensor} *= {number}", "{tensor} -= {tensor}"] * 2,
    *["{array}[{key}] = {number}", "{tensor}[{key}] = {number}", "{array}[{key}] += 1"] * 2,
    *["self.count += 1", "self.log.append(i)", "self.table['last'] = i", "self.a[i] = 0"],
    *["assert i != 9, f'bad {{i}}'", "if i == 17: raise KeyError(i)", "random.seed(i)"],
    "try:\n {number}\n {array}[7]\nexcept IndexError:\n self.count += 1",
    "for _ in range(2):\n {tensor} = {tensor} + 1",
]


class Writer(dict):
    """Fills in the templates."""

    def __init__(self, rng):
        self.rng, self.names, self.depth = rng, {kind: [] for kind in STEPS}, 0

    def __missing__(self, kind):
        rng = self.rng
        if kind not in STEPS:
            choices = {
                "operator": OPERATORS,
                "key": KEYS,
                "index": INDICES,
                "condition": CONDITIONS,
            }
            choices |= {"numpy_dtype": NUMPY_DTYPES, "torch_dtype": TORCH_DTYPES}
            return rng.choice(choices[kind]).format_map(self)
        if kind == "number" and (rng.random() < 0.5 or not self.names[kind]):
            return f"({rng.choice([*NUMBERS, 'i'])})"
        return rng.choice(self.names[kind][-3:])

    def assignment(self, kind, name=None, among=None):
        value = self.rng.choice(STEPS[kind][:among]).format_map(self)
        if name is None:
            self.names[kind].append(name := f"{kind}{len(self.names[kind])}")
        return f"{name} = {value}"

    def statement(self):
        rng, kind = self.rng, self.rng.choice(list(STEPS))
        if (chance := rng.random()) < 0.12:
            effect = rng.choice(EFFECTS)
            return effect.format_map(self)
        if chance < 0.24:
            return f"if {self['condition']}:\n {self.assignment(kind, self.names[kind][-1])}"
        return self.assignment(kind)

    def body(self):
        lines = [self.assignment(kind, among=5) for kind in STEPS]
        lines += [self.statement() for _ in range(self.rng.randrange(1, 6))]
        array, tensor, number = (names[-1] for names in self.names.values())
        results = [f"{array}, {tensor}, {number}", f"{{'x': {tensor}, 'y': [{array}, 'text']}}"]
        results += [tensor, f"{self['array']}, {self['tensor']}, self.names[i]"]
        return "\n".join([*lines, f"return {self.rng.choice(results)}"])


def attributes(seed):
    rng, size = random.Random(seed), SIZE + 4
    lists = numbers(rng, (size, 4), rng.choice(["int32", "int64", "float64", "bool"])).tolist()
    return {
        **{name: numbers(rng, (size, 4)) for name in "ab"},
        **{name: tensor_of(numbers(rng, (size, 4))) for name in "tu"},
        "m": numbers(rng, (size, 3, 4)),
        "y": numbers(rng, (size,)),
        "tensors": [tensor_of(numbers(rng, (4,), "float32")) for _ in range(size)],
        "lists": lists,
        "ragged": [row[: rng.choice([4] * 9 + [2])] for row in lists],
        "labels": [rng.randrange(9) for _ in range(size)],
        "mixed": [rng.choice([1, 2, 3] * 6 + [0.5, True, 1 << 70]) for _ in range(size)],
        "names": [rng.choice("abc") for _ in range(size)],
        "table": {"a": 1, "b": 2, "c": 5},
        "rng": np.random.default_rng(seed),
        "own": random.Random(seed),
        "scale": rng.choice([0, 2, 0.5]),
        "count": 0,
        "log": [],
    }


def check(seed):
    """Returns the share of its batches that ran compiled."""
    rng = random.Random(seed)
    body, options = Writer(rng).body(), {"shuffle": rng.random() < 0.5}
    if rng.random() < 0.2:
        options["collate_fn"] = list
    elif rng.random() < 0.3:
        options["schedule"] = "dynamic"

    def make():
        return dataset_of(body, SIZE, **attributes(seed))

    try:
        if "schedule" in options:
            compare_in_trainer(make, shuffle=options["shuffle"])
        return compare(make, **options)
    except (AssertionError, Warning) as error:
        raise AssertionError(f"program {seed}, {options}: {error}\n{body}") from None


if __name__ == "__main__":
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    count, first = (*map(int, sys.argv[1:]), 0)[:2]
    shares, failures = [], 0
    for number in range(first, first + count):
        try:
            shares.append(check(number))
        except AssertionError as failure:
            failures += 1
            print(failure, end="\n\n")
    print(f"{count} programs, {failures} unequal, {sum(x > 0 for x in shares)} compiled")
    sys.exit(bool(failures))
