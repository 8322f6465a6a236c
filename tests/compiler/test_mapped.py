"""Floats that are computed from real bytes, with torch's loader as the oracle."""

import random

import numpy as np
import pytest
from deferring import compare, reading, write_arrays
from support import assert_parity

import stoker
from stoker.compiler.lowerings import mapping, miniatures
from stoker.compiler.lowerings.mapped import MappedValue

pytestmark = pytest.mark.usefixtures("small_arrays_count")
MEAN, STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
TO_TENSOR = "torch.from_numpy(x).permute(2, 0, 1).float().div(255)"


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    return write_arrays(tmp_path_factory.mktemp("arrays"))


@pytest.fixture
def materialised(monkeypatch):
    """Lists the mapped values that get memory of their own."""
    made, compute = [], MappedValue.compute
    monkeypatch.setattr(MappedValue, "compute", lambda x: made.append(x.kind) or compute(x))
    return made


def loading(paths, body):
    body = body.strip() if "return" in body else f"return {body}"
    return reading(paths, f"x = np.load(path)\n{body}", mean=MEAN, std=STD, seen=[])


def as_they_are(samples):
    return samples


@pytest.mark.parametrize(
    "body",
    [
        TO_TENSOR,
        "torch.from_numpy(((x / 255.0 - self.mean) / self.std).transpose(2, 0, 1)).float()",
        "torch.tensor(x, dtype=torch.float32).permute(2, 0, 1) * random.random() - 1",
        "torch.as_tensor(np.ascontiguousarray(x.astype('f4')[3:, ::-1, ::-1].transpose(2, 0, 1)))",
        f"1 - {TO_TENSOR}.flip(-1)[:, 2:19, 1:]",
        "torch.from_numpy(np.asarray(x[..., 0], dtype=np.float64) * 2), i",
        "torch.from_numpy(np.stack([x] * 6)).to(torch.float32).sub_(3).div_(7)",
        """
y = x[:, :, ::-1].astype(np.float32)
t = torch.from_numpy(y).permute(2, 0, 1)
y -= self.mean
t /= torch.tensor([1.5, 2, 3]).view(3, 1, 1)
x[:] = 0
return {"image": t, "size": t.size(), "more": [len(y), y.shape, t.ndim]}
""",
    ],
)
def test_bytes_go_to_the_batch_in_one_pass(paths, materialised, body):
    assert compare(loading(paths, body), 2) == len(paths)
    assert not materialised


@pytest.mark.parametrize(
    "body",
    [
        "y = x / 255\nz = y[2:9]\nz += 1\nreturn y, z",
        "y = x / 255\nz = y[2:9]\ny *= 3\nreturn y, z",
        "y = x / 255\nz = np.ascontiguousarray(y[:, 2:9])\ny[0] = 7\nreturn y, z",
        "y = x / 255\nz = np.ascontiguousarray(y[2:9])\ny[3] = 7\nreturn y, z",
        "y = (x / 255).transpose()[:, 2:9]\nreturn y.copy('A'), y.astype('f4', 'a')",
        "y = x / 255\nz = y[::-1]\ny.shape = -1\nreturn y, z",
        "y = x / 255\nz = y * 2\ny += 1\ny -= y * y\nreturn y, z, y is np.asarray(y)",
        "y = x / 255\norder = [2, 0, 1]\nz = y.transpose(order)\norder.sort()\nreturn z",
        "m = self.mean.copy()\ny = x / 255 - m\nm[0] = 9\nreturn y",
        "y = x / 255\nself.seen.append(y.flags.owndata)\nreturn y",
        "y = x / 255\ny /= 0\nreturn y",
        "np.maximum(x, 1).astype('f4') * 0 + 1 / (np.maximum(x, 1) / 3)",
        "(x // 2).astype('f4') * 2e36",
        "x / 255 - np.arange(37)[:, None]",
        "x / 255 - np.ones((1, 1, 1, 1))",
        "(x / 2).astype(np.uint8), x.astype('>f4'), x.astype('f2') / 3",
        "np.broadcast_to(x, (5, 21, 37, 3)) / 2, x[:1] / 2, x[:4] / 2",
        f"{TO_TENSOR}.add(2, alpha=0.3), {TO_TENSOR}.resize_(9999)[:9]",
        f"t = {TO_TENSOR}\nwith torch.inference_mode():\n u = t * 2\nreturn t.is_inference(), u",
        "t = torch.from_numpy(x).clone()\ny = t.float()\nt.resize_(9999)\nreturn y",
        "(torch.from_numpy(x).float() * torch.ones(3, requires_grad=True)).requires_grad",
    ],
)
def test_views_writes_and_warnings_are_as_under_torch(paths, body):
    compare(loading(paths, body), 2, collate_fn=as_they_are)


@pytest.mark.parametrize(
    "body",
    [
        "x / 255 - np.arange(32)[:, None]",
        "x / 255 - self.mean[:2]",
        "torch.from_numpy((x / 255)[::-1])",
        f"{TO_TENSOR}[:, ::-1]",
        "(x / 255)[:, :, :, :]",
        "x /= 255\nreturn x",
    ],
)
def test_errors_are_raised_at_their_line(paths, body):
    compare(loading(paths, body), 2, fails=True)


SOURCES = """x; x[2:, 3:30]; x[::-1, :, ::-1]; x[::2, ::3]; x[..., 1]; x[..., :2]
    x.transpose(2, 0, 1); x.transpose(1, 2, 0).copy(); np.asfortranarray(x); np.stack([x, ~x] * 3)
    np.stack([x, ~x] * 3).transpose(0, 3, 1, 2)[..., 1:, 2:]; np.stack([x[..., 0]] * 7, 1)"""
ARRAY_STEPS = """y = y * 1.7; y = 3 - y; y /= 255; y -= 0.5; y = y.astype('f4'); y = y.copy()
    y = np.array(y); y = y.transpose(); y = np.moveaxis(y, 0, -1); y = y.swapaxes(0, 1)
    y = np.flip(y); y = np.fliplr(y); y = y[..., ::-1]; y = y[::-1, 1:]; y = y[..., :-1]
    y = np.ascontiguousarray(y); y = y - self.mean; y /= self.std[:, None, None]; z = y"""
TENSOR_STEPS = """y = y * 1.7; y = y.sub(3); y /= 255; y.mul_(0.3); y = y.double(); y = y.float()
    y = y.clone(); y = y.contiguous(); y = y.transpose(0, -1); y = y.movedim(-1, 1); y = y.flip(0)
    y = torch.flip(y, [-1, -2]); y = y[..., 1:]; y = y[:, 2:]; z = y
    y = y - torch.tensor(self.mean).view(3, 1, 1); y = y / torch.tensor([1.0, 3, 7])"""


def choices(text):
    return [part.strip() for line in text.splitlines() for part in line.split(";")]


def random_program(rng):
    source = rng.choice(choices(SOURCES))
    if rng.random() < 0.6:
        lines = [f"z = {source}", rng.choice(["y = z / 255", "y = z.astype(np.float32)"])]
        lines += rng.choices(choices(ARRAY_STEPS), k=rng.randrange(5))
        if rng.random() < 0.4:
            return lines
        lines.append(f"y = torch.{rng.choice(['from_numpy', 'as_tensor', 'tensor'])}(y)")
    else:
        lines = [f"z = torch.from_numpy({source})", rng.choice(["y = z / 255", "y = z.float()"])]
    return lines + rng.choices(choices(TENSOR_STEPS), k=rng.randrange(5))


@pytest.mark.parametrize("collate", [None, as_they_are])
def test_random_programs_keep_bytes_and_strides(paths, collate):
    steps = 0
    for seed in range(40):
        body = "\n".join([*random_program(random.Random(f"{seed} {not collate}")), "return y, z"])
        steps += compare(loading(paths[:2], body), 2, fails=None, collate_fn=collate)
    assert steps > 50


@pytest.mark.parametrize(
    "body",
    [
        "self.mean += 1\nreturn x / 255 - self.mean",
        "return x.astype('f4') * [0.0, -0.0, 1, np.float64(1)][i]",
        "t = torch.from_numpy(x / 255)\nreturn t * torch.tensor([1, 2, i // 2])",
        "y = x / 255\nz = y[::-1]\nif i % 2: z *= 3\nreturn y + 1, z",
        "y = x / 255\nfor _ in range(40): y = y[::-1]\nreturn y",
        "return (x if i % 2 else x[::-1].transpose(1, 0, 2)) / 255",
    ],
)
def test_an_outcome_serves_only_the_same_steps(paths, body):
    assert compare(loading(paths, body), collate_fn=as_they_are) == len(paths)


def test_samples_that_wait_for_a_collate_function_are_all_deferred(paths):
    assert compare(loading(paths * 4, TO_TENSOR), 8, collate_fn=as_they_are) == 4 + 8


def test_a_step_runs_on_a_miniature_only_once(paths, monkeypatch):
    runs, run = [], miniatures._floats_from
    monkeypatch.setattr(miniatures, "_floats_from", lambda *x: runs.append(x) or run(*x))
    assert compare(loading(paths, "y = x / 255\ny -= self.mean\nreturn torch.from_numpy(y)")) == 4
    assert len(runs) == 3


def test_a_conversion_that_never_gains_is_left_alone(paths):
    steps = compare(loading(paths * 4, "x.astype('f4').sum()"))
    assert steps == mapping._MAX_TRIES


@pytest.mark.parametrize("options", [{"num_workers": 2}, {"cache_bytes": "9MB"}])
def test_workers_and_the_cache_give_the_same(paths, options):
    dataset = loading(paths * 3, f"x = x[:, random.randrange(9) :][:, :20]\nreturn {TO_TENSOR}")
    shared = {"num_workers": options.get("num_workers", 0)}
    assert_parity(lambda kind: kind(dataset, 4, **options if kind is stoker.DataLoader else shared))
