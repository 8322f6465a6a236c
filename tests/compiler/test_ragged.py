"""Slices of varying length, and collate functions that run on a vectorised batch's rows."""

import numpy as np
import pytest
import torch
from compiling import compare, dataset_of, defined, epochs, untimed
from support import assert_parity
from torch.nn.utils.rnn import pad_sequence

import stoker

SLICE = "self.x[self.ends[i] : self.ends[i + 1]]"
SAMPLE = f"x = torch.from_numpy({SLICE})\nreturn {{'x': x, 'odd': x % 2, 'y': i}}"
XS = "[s['x'] for s in batch]"


def corpus(body=SAMPLE, dtype="int64", trailing=(), lengths=None):
    rng = np.random.default_rng(0)
    ends = np.cumsum([0, *(rng.integers(3, 9, 24) if lengths is None else lengths)])
    x = rng.integers(-50, 100, (ends[-1], *trailing)).astype(dtype)
    return dataset_of(body, x=x, ends=ends, t=torch.tensor(x))


def collate_of(body):
    lines = body.splitlines() if "return" in body else [f"return {body}"]
    source = "def collate(batch):\n" + "".join(f" {line}\n" for line in lines)
    return defined(source, pad_sequence=pad_sequence, KEPT=[])["collate"]


@pytest.mark.parametrize(("dtype", "trailing"), [("int64", ()), ("uint8", (2,)), ("float32", ())])
@pytest.mark.parametrize(
    "step",
    [
        "x.copy()",
        "x.astype('f8') / 3 - x",
        "x[1:] - x[:-1]",
        "(x * 2)[:3]",
        "np.ones_like(x, dtype=bool)",
        "torch.zeros_like(torch.tensor(x))",
        "torch.tensor(x) != 7",
        "torch.tensor(x).long() // 7 % 3",
        "self.t[self.ends[i] : -1].float().clamp(0, 9) + 1",
        "len(x)",
    ],
)
def test_elementwise_steps_need_no_loop(step, dtype, trailing):
    body = f"x = {SLICE}\nreturn {step}"
    assert compare(lambda: corpus(body, dtype, trailing), shuffle=True, collate_fn=list) == 1
    loader = stoker.DataLoader(corpus(body, dtype, trailing), 8, collate_fn=list)
    assert not loader.explain().obstacles


@pytest.mark.parametrize(
    "lines",
    [
        "return x",
        "return x.item()",
        "return x[4:].copy()",
        "return x[::2].copy()",
        "return x + x[1:]",
        "return x + np.arange(4)",
        "return x + i",
        "return x % 0, x // -3",
        "return np.array([x, x])",
        "return np.array(x, ndmin=2)",
        "return np.ones_like(x, shape=(1,))",
        "x += 1\nreturn x.copy()",
        "y = x * 1\nz = y[1:]\ny += 1\nreturn z + 0",
        "y = x * 1\ny[0] = 5\nreturn y + 1",
        "y = x * 1\nreturn y, y[1:]",
        "return x * 2 if len(x) > 5 else x - 1",
    ],
)
@pytest.mark.parametrize("collate_fn", [list, None])
def test_steps_that_depend_on_the_length_or_on_shared_memory(lines, collate_fn):
    compare(lambda: corpus(f"x = {SLICE}\n{lines}"), collate_fn=collate_fn)


@pytest.mark.parametrize("step", ["x.astype('f4', order='F')", "np.asarray(x * 1, None, 'F')"])
def test_fortran_order_is_kept(step):
    body = f"x = {SLICE}\nreturn {step}.ravel('K') * 1"
    lengths = [1] * 4 + [3, 5] * 10
    assert compare(lambda: corpus(body, trailing=(2,), lengths=lengths), collate_fn=list) == 1


@pytest.mark.parametrize(
    ("lengths", "trailing"), [(None, (3,)), ([4] * 24, (3,)), ([2, 2, 2] + [5, 1, 3] * 7, ())]
)
@pytest.mark.parametrize(
    "body",
    [
        "{k: pad_sequence([s[k] for s in batch], batch_first=True) for k in ('x', 'odd')}",
        f"pad_sequence({XS}, padding_value=-100), torch.tensor([s['y'] for s in batch])",
        f"pad_sequence({XS}[::-1], True, 2.5, 'left') != 2",
        f"torch.cat({XS}), [(len(x), x.size(0), x.shape, x.dtype) for x in {XS}]",
        "xs = []\nfor s in batch:\n if s.pop('y') % 3: xs.append(s['x'])\nreturn pad_sequence(xs)",
    ],
)
def test_a_collate_function_joins_rows(body, trailing, lengths):
    options = {"collate_fn": collate_of(body)}
    assert compare(lambda: corpus(trailing=trailing, lengths=lengths), **options) == 1


@pytest.mark.parametrize("sample", ["x", "x.t()", "x[None].permute(2, 0, 1)", "x[0, 0]"])
def test_a_collate_function_stacks_rows(sample):
    def make():
        return dataset_of(f"x = self.x[i]\nreturn {sample}, i", x=torch.arange(144).view(24, 2, 3))

    collate_fn = collate_of("xs, ys = zip(*batch)\nreturn torch.stack(xs), list(ys)")
    assert compare(make, collate_fn=collate_fn) == 1


@pytest.mark.parametrize(
    "body",
    [
        f"pad_sequence({XS}), {XS}",
        f"pad_sequence({XS}), torch.rand(2), random.random()",
        f"pad_sequence({XS}), torch.zeros(3)",
        f"pad_sequence({XS}), batch[0]['x'] is batch[0]['x']",
        f"pad_sequence({XS}, padding_side='up')",
        f"pad_sequence({XS}, padding_value=1e30)",
        f"pad_sequence({XS} + [batch[0]['odd']])",
        f"torch.stack({XS})",
        f"torch.cat({XS}, 1)",
        f"batch[0]['x'].add_(1)\nreturn pad_sequence({XS})",
        f"KEPT.append(1)\nreturn pad_sequence({XS}), len(KEPT)",
        f"assert batch[0]['y'] != 16\nreturn pad_sequence({XS})",
    ],
)
def test_any_other_collate_function_gets_real_samples(body):
    def run(kind):
        with untimed():
            return epochs(kind, corpus(), collate_fn=collate_of(body))

    assert run(stoker.DataLoader) == run(torch.utils.data.DataLoader)


def test_workers_and_the_dynamic_schedule_join_rows_too():
    collate_fn = collate_of(f"pad_sequence({XS}, True)")
    body = SAMPLE.replace("'x': x", "'x': x[random.randrange(2) :]")
    assert compare(lambda: corpus(body), collate_fn=collate_fn, schedule="dynamic") == 1
    options = {"collate_fn": collate_fn, "num_workers": 2, "multiprocessing_context": "fork"}
    assert_parity(lambda kind: kind(corpus(body), 4, shuffle=True, **options))
