"""torchvision's and albumentations' conversions of real bytes, compared with torch's loader."""

import runpy

import albumentations as A
import cv2
import numpy as np
import pytest
import torch
from comparing import hits_with_torchs_results
from deferring import compare, reading, write_arrays, write_photos
from support import assert_parity
from torchvision import transforms as T
from torchvision import tv_tensors
from torchvision.transforms import v2

import stoker
from stoker.compiler.lowerings.mapped import MappedValue

pytestmark = pytest.mark.usefixtures("small_arrays_count")
MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
TENSOR = "torch.from_numpy(x).permute(2, 0, 1)"
CLIP = "torch.from_numpy(np.stack([x, ~x] * 3)).permute(0, 3, 1, 2)"
FLOATS = [v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)]
MOVES = [v2.RandomCrop(16), v2.RandomHorizontalFlip()]
AUGMENT = "out = self.steps(image=x, mask=x[..., 0])\nreturn out['image'], out['mask']"


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    return write_arrays(tmp_path_factory.mktemp("arrays"))


@pytest.fixture
def rows(monkeypatch):
    """Lists the mapped tensors that are rendered straight into the batch."""
    made, writer = [], MappedValue.writer
    monkeypatch.setattr(MappedValue, "writer", lambda x, row: made.append(x.kind) or writer(x, row))
    return made


def loading(paths, body, steps):
    body = body if "return" in body else f"return self.steps({body})"
    dataset = reading(paths, f"x = np.load(path)\n{body}", steps=steps, seen=[])
    type(dataset).__getitem__.__globals__["tv_tensors"] = tv_tensors
    return dataset


def as_they_are(samples):
    return samples


@pytest.mark.parametrize(
    ("source", "steps"),
    [
        ("x", T.Compose([T.ToTensor(), T.Normalize(MEAN, STD)])),
        ("x[:, ::-1].copy()", T.Compose([T.ToTensor(), T.Normalize(MEAN, STD, inplace=True)])),
        ("x", T.Compose([T.ToTensor(), T.CenterCrop(16), T.RandomHorizontalFlip()])),
        (TENSOR, torch.nn.Sequential(T.ConvertImageDtype(torch.float), T.Normalize(0.5, 2))),
        (TENSOR, v2.Compose([*MOVES, *FLOATS])),
        (f"{TENSOR}, i", v2.Compose([*FLOATS, *MOVES])),
        ("x", v2.Compose([v2.ToImage(), *MOVES, *FLOATS, v2.ToPureTensor()])),
        (f"{CLIP}.contiguous()", v2.Compose([*MOVES, *FLOATS])),
    ],
)
def test_torchvision_converts_bytes_in_one_pass(paths, rows, source, steps):
    compare(loading(paths, source, steps), 2)
    assert len(rows) == len(paths)
    compare(loading(paths, source, steps), 2, collate_fn=as_they_are)


@pytest.mark.parametrize(
    ("source", "steps"),
    [
        (f"tv_tensors.Video({CLIP}.contiguous())", v2.Compose(FLOATS)),
        ("x", v2.Compose([v2.ToImage(), *FLOATS])),
        (CLIP, v2.Compose([*MOVES, *FLOATS])),
        ("x", v2.Compose([v2.ToImage(), FLOATS[0], v2.Normalize(MEAN, STD, inplace=True)])),
        (TENSOR, v2.Compose([*FLOATS, v2.RandomErasing(1)])),
        (f"tv_tensors.Mask({TENSOR})", v2.Compose(FLOATS[:1])),
        (TENSOR, v2.ToDtype(torch.float16, scale=True)),
        (TENSOR, v2.Compose([FLOATS[0], v2.Normalize(MEAN, [1, 0, 1])])),
        (TENSOR, v2.Compose([FLOATS[0], v2.Normalize(MEAN[:2], STD[:2])])),
        ("x[..., 0]", T.ToTensor()),
        ("x[::-1]", T.ToTensor()),
    ],
)
def test_other_layouts_and_errors_are_as_under_torch(paths, source, steps):
    compare(loading(paths, source, steps), 2, fails=None)


def pipeline(*last, **options):
    return A.Compose([A.Resize(20, 30), A.HorizontalFlip(), *last], seed=0, **options)


def test_albumentations_normalises_into_the_batch(paths, rows):
    body = """
out = self.steps(image=x, other=~x, bboxes=[[1, 2, 30, 20]], labels=[i])
self.seen.append([step.params for step in self.steps.transforms[-2:]])
return out["image"], out["other"], out["bboxes"], [*out]"""
    boxes = A.BboxParams("pascal_voc", ["labels"])
    options = {"bbox_params": boxes, "additional_targets": {"other": "image"}}
    compare(loading(paths, body, pipeline(A.Normalize(), A.ToTensorV2(), **options)), 2)
    assert len(rows) == len(paths)


@pytest.mark.parametrize(
    "steps",
    [
        pipeline(A.Normalize(), A.ToTensorV2()),
        pipeline(A.Normalize(0.5, 0.2)),
        pipeline(A.Normalize(normalization="min_max"), A.ToTensorV2()),
        pipeline(A.Normalize(p=0.5), A.ToTensorV2()),
        pipeline(A.Normalize(), A.ToTensorV2(), p=0.5),
        pipeline(A.ToFloat(), A.Normalize()),
        pipeline(A.Normalize((1, 2), (3, 4))),
    ],
)
def test_other_endings_are_as_under_torch(paths, steps):
    compare(loading(paths, AUGMENT, steps), 2, collate_fn=as_they_are, fails=None)


def test_a_replaced_method_gets_the_real_image(paths, monkeypatch):
    monkeypatch.setattr(A.Normalize, "apply", lambda _, image, **__: np.float32(image.cumsum(0)))
    assert not compare(loading(paths, AUGMENT, pipeline(A.Normalize(), A.ToTensorV2())), 2)


def test_a_change_to_the_mean_is_seen_at_once(paths):
    body = "self.steps.transforms[-2].mean_np += i\nreturn self.steps(image=x)['image']"
    steps = pipeline(A.Normalize(), A.ToTensorV2())
    assert compare(loading(paths, body, steps)) == len(paths)


def test_a_step_that_is_patched_out_is_not_applied(paths, monkeypatch):
    monkeypatch.setattr(A.Normalize, "should_apply", lambda *_, **__: False)
    assert not compare(loading(paths, AUGMENT, pipeline(A.Normalize(), A.ToTensorV2())), 2)


def test_the_end_is_deferred_after_a_cached_start(paths, rows):
    def build(kind):
        options = {"cache_bytes": "9MB"} if kind is stoker.DataLoader else {}
        return kind(loading(paths, AUGMENT, pipeline(A.Normalize(), A.ToTensorV2())), 2, **options)

    assert_parity(build)
    assert len(rows) == 2 * len(paths)


@pytest.mark.usefixtures("keeps_all")
def test_an_installed_helper_that_decodes_is_cached(tmp_path):
    (folder := tmp_path / "site-packages").mkdir()
    source = "def load(path):\n    return cv2.imdecode(np.fromfile(path, np.uint8), 1)\n"
    (folder / "helper.py").write_text(source)
    load = runpy.run_path(str(folder / "helper.py"), {"cv2": cv2, "np": np})["load"]
    photos = write_photos(tmp_path)
    assert hits_with_torchs_results(lambda: reading(photos, "self.load(path)", load=load))
