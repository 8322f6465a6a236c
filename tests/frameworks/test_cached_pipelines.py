"""The cache keeps the fixed steps at the start of MONAI's and albumentations' pipelines."""

import os
import random

import albumentations as A
import cv2
import monai
import nibabel
import numpy as np
import pytest
from comparing import hits_with_torchs_results
from monai import transforms as M

pytestmark = pytest.mark.usefixtures("keeps_all")
KEYS = ["image", "label"]


def write_scan(folder, number, seed):
    rng, affine = np.random.default_rng(seed), np.diag([-1.0, 1.0, 2.0, 1.0])
    scan = np.pad(rng.integers(1, 200, (8, 8, 4), "i2"), 1)
    for key, data in ("image", scan), ("label", (scan > 99).astype("u1")):
        nibabel.save(nibabel.Nifti1Image(data, affine), folder / f"{key}{number}.nii.gz")


def transforms_in(value, found):
    """List the transforms that a pipeline holds, at any depth."""
    if isinstance(value, (list, tuple)):
        for item in value:
            transforms_in(item, found)
    elif isinstance(value, M.Transform):
        found.append(value)
        transforms_in([*vars(value).values()], found)
    return found


def name_transforms(value, names):
    """Replace the ids in a tensor's history, which differ between two equal pipelines."""
    if isinstance(value, monai.data.MetaTensor):
        name_transforms(value.applied_operations, names)
    elif isinstance(value, list):
        for item in value:
            name_transforms(item, names)
    elif isinstance(value, dict):
        if type(value.get("id")) is int:
            value["id"] = names.get(value["id"], "a temporary transform")
        name_transforms([*value.values()], names)


class Scans(monai.data.Dataset):
    def __getitem__(self, index):
        sample = super().__getitem__(index)
        found = transforms_in(self.transform, [])
        name_transforms(sample, {id(x): f"transform {at}" for at, x in enumerate(found)})
        return sample


def scans(folder, steps, item=None, **options):
    def default_item(number):
        return {key: str(folder / f"{key}{number}.nii.gz") for key in KEYS} | {"tags": [number]}

    def make():
        for number in range(4):
            write_scan(folder, number, number)
        items = [*map(item or default_item, range(4))]
        return Scans(items, M.Compose(steps(), **options).set_random_state(0))

    return make


def usual():
    return [
        M.LoadImaged(KEYS),
        M.EnsureChannelFirstd(KEYS),
        M.Orientationd(KEYS, "RAS", labels=None),
        M.Spacingd(KEYS, (1.5, 1.5, 2.0), mode=("bilinear", "nearest")),
        M.ScaleIntensityRanged("image", 0, 150, 0, 1, clip=True),
        M.RandSpatialCropd(KEYS, (4, 4, 4)),
        M.RandFlipd(KEYS, 0.5, 0),
    ]


def cropped():
    return [
        M.LoadImaged(KEYS, image_only=False, ensure_channel_first=True),
        M.CropForegroundd(KEYS, "image"),
        M.NormalizeIntensityd("image", nonzero=True),
        M.SpatialPadd(KEYS, (9, 9, 9)),
        M.RandCropByPosNegLabeld(KEYS, "label", (4, 4, 4), num_samples=2),
    ]


def nested():
    return [M.Compose(usual()[:3]), M.CopyItemsd("label", names="copy"), M.DeleteItemsd("tags")]


def with_lambda():
    return [*usual()[:2], M.Lambdad("image", lambda x: x + random.random()), *usual()[2:]]


def with_small_view():
    return [*usual()[:2], M.CenterSpatialCropd(KEYS, (9, 1, 1)), M.RandFlipd(KEYS, 0.5, 0)]


def last_read(dataset):
    return [getattr(x, "filenames", None) for x in transforms_in(dataset.transform, [])[2].readers]


@pytest.mark.parametrize("steps", [usual, cropped, with_lambda, with_small_view])
@pytest.mark.parametrize("lazy", [False, True])
def test_a_hit_has_the_same_metadata_and_history(tmp_path, steps, lazy):
    make = scans(tmp_path, steps, lazy=lazy)
    assert hits_with_torchs_results(make, observe=last_read, epochs=2) == 8


def test_a_compose_may_hold_another(tmp_path):
    assert hits_with_torchs_results(scans(tmp_path, nested), epochs=2) == 8


def test_a_pipeline_may_take_a_path_or_several(tmp_path):
    def steps():
        return [M.LoadImage(ensure_channel_first=True), M.Resize((5, 5, 5)), M.RandFlip(0.5)]

    def channels(number):
        return {"image": [tmp_path / f"{key}{number}.nii.gz" for key in KEYS]}

    make = scans(tmp_path, steps, lambda number: tmp_path / f"image{number}.nii.gz")
    assert hits_with_torchs_results(make, epochs=2) == 4
    make = scans(tmp_path, lambda: [M.LoadImaged("image")], channels)
    assert hits_with_torchs_results(make, epochs=2) == 8


def test_a_second_run_hits_and_names_its_own_transforms(tmp_path):
    make, options = scans(tmp_path, usual), {"cache_dir": tmp_path / "cache", "epochs": 1}
    assert hits_with_torchs_results(make, **options) == 0
    assert hits_with_torchs_results(make, **options) == 8


def step(dataset, number):
    return dataset.transform.transforms[number]


def replace_step(dataset):
    steps = dataset.transform.transforms
    dataset.transform.transforms = *steps[:2], M.Flipd(KEYS, 1), *steps[3:]


SCAN_CHANGES = [
    lambda x: setattr(step(x, 4).scaler, "a_max", 99),
    lambda x: step(x, 3).spacing_transform.pixdim.fill(1.25),
    lambda x: setattr(step(x, 3), "mode", ("nearest", "nearest")),
    lambda x: setattr(step(x, 2).ornt_transform, "tracing", False),
    lambda x: setattr(step(x, 4), "scaler", lambda image: image * random.random()),
    lambda x: setattr(x.transform, "lazy", True),
    lambda x: os.replace(x.data[0]["image"], x.data[0]["label"]) or x.data[0].update(x.data[1]),
    lambda x: write_scan(type(x).folder, 1, 9),
    replace_step,
]


@pytest.mark.parametrize("change", SCAN_CHANGES)
def test_the_next_scan_sees_a_change(tmp_path, change, monkeypatch):
    monkeypatch.setattr(Scans, "folder", tmp_path, raising=False)
    assert hits_with_torchs_results(scans(tmp_path, usual), {2: change}) >= 8


def test_a_format_with_two_files_is_not_cached(tmp_path):
    def item(number):
        image = nibabel.Nifti1Pair(np.full((3, 3, 3), number, "u1"), np.eye(4))
        nibabel.save(image, tmp_path / f"{number}.img")
        return {"image": str(tmp_path / f"{number}.hdr")}

    make = scans(tmp_path, lambda: [M.LoadImaged("image", reader="NibabelReader")], item)
    changes = {1: lambda _: (tmp_path / "0.img").write_bytes(bytes(range(27)))}
    assert not hits_with_torchs_results(make, changes)


def test_a_step_that_edits_the_datasets_array_goes_on_doing_so(tmp_path):
    def item(number):
        return {"image": np.arange(number, number + 27, dtype="f4").reshape(1, 3, 3, 3)}

    def steps():
        return [M.NormalizeIntensityd("image", [1], [2], channel_wise=True), M.Flipd("image")]

    make = scans(tmp_path, steps, item)
    assert not hits_with_torchs_results(make, observe=lambda x: x.data)


def write_photo(folder, number, seed):
    rng = np.random.default_rng(seed)
    cv2.imwrite(str(folder / f"{number}.jpg"), rng.integers(0, 255, (30, 40, 3), "u1"))
    cv2.imwrite(str(folder / f"{number}.png"), rng.integers(0, 5, (30, 40), "u1"))


class Photos:
    def __init__(self, folder, steps, **options):
        for number in range(8):
            write_photo(folder, number, number)
        self.folder, self.augment = folder, A.Compose(steps, seed=0, **options)

    def __len__(self):
        return 8

    def __getitem__(self, index):
        image = cv2.cvtColor(cv2.imread(f"{self.folder}/{index}.jpg"), cv2.COLOR_BGR2RGB)
        mask = cv2.imread(f"{self.folder}/{index}.png", cv2.IMREAD_GRAYSCALE)
        if not self.augment.processors:
            sample = self.augment(image=image, mask=mask)
            sample["mask"][0] += 1
            return sample, mask if index == 3 else None
        boxes, names = [[1, 1, 4, 4], [9, index, 20, 15]], ["cat", f"dog {index}"]
        return self.augment(image=image, masks=[mask, mask + 1], bboxes=boxes, names=names)


def pipeline_state(dataset):
    steps = dataset.augment.transforms
    draws = [x.py_random.getstate() for x in (dataset.augment, *steps)]
    return hash(tuple(draws)), [x.params for x in steps], dataset.augment._masks_was_list


def augmentations():
    fixed = [A.LongestMaxSize(24), A.PadIfNeeded(26, 26), A.CenterCrop(18, 18)]
    return [*fixed, A.HorizontalFlip(), A.RandomCrop(12, 12), A.Normalize()]


class Shaky(A.Resize):
    def apply(self, image, **params):
        return super().apply(image, **params) + random.randrange(9)


PIPELINES = {
    "usual": augmentations,
    "same size": lambda: [A.Resize(30, 40), A.HorizontalFlip()],
    "only the image": lambda: [A.ToGray(p=1), A.HorizontalFlip()],
    "random size": lambda: [A.Resize(20, 20), A.SmallestMaxSize([8, 9, 10])],
    "random place": lambda: [A.Resize(20, 20), A.PadIfNeeded(26, 26, position="random")],
    "sometimes": lambda: [A.Resize(20, 20, p=0.5)],
    "subclass": lambda: [A.Resize(20, 20), Shaky(9, 9)],
}


@pytest.mark.parametrize("name", PIPELINES)
@pytest.mark.parametrize("has_boxes", [False, True])
def test_photos_are_augmented_as_by_the_library(tmp_path, name, has_boxes):
    def make():
        boxes = A.BboxParams("coco", ["names"], min_visibility=0.5) if has_boxes else None
        return Photos(tmp_path, PIPELINES[name](), bbox_params=boxes)

    assert hits_with_torchs_results(make, observe=pipeline_state) >= 16


def test_a_hit_resizes_nothing(tmp_path, monkeypatch):
    sizes, resize = [], A.augmentations.geometric.functional.resize

    def counted(image, size, *rest, **options):
        sizes.append(size)
        return resize(image, size, *rest, **options)

    monkeypatch.setattr(A.augmentations.geometric.functional, "resize", counted)
    hits_with_torchs_results(lambda: Photos(tmp_path, [A.Resize(9, 9), A.HorizontalFlip()]))
    assert len(sizes) == 3 * 16 + 16


PHOTO_CHANGES = [
    lambda x: setattr(x.augment[0], "max_size", 20),
    lambda x: setattr(x.augment[1], "fill", 9),
    lambda x: setattr(x.augment[0], "p", 0.5),
    lambda x: setattr(x.augment, "p", 0.5),
    lambda x: setattr(x.augment[2], "get_params", lambda: {"drawn": random.random()}),
    lambda x: setattr(x.augment.processors["bboxes"].params, "min_area", 50),
    lambda x: x.augment.transforms.insert(1, A.VerticalFlip(p=1)),
    lambda x: x.augment.set_mask_interpolation(cv2.INTER_LINEAR),
    lambda x: write_photo(x.folder, 2, 9),
]


@pytest.mark.parametrize("seed", range(len(PHOTO_CHANGES)))
def test_the_next_photo_sees_a_change(tmp_path, seed):
    def make():
        return Photos(tmp_path, augmentations(), bbox_params=A.BboxParams("coco", ["names"]))

    changes = {3: PHOTO_CHANGES[seed], 6: random.Random(seed).choice(PHOTO_CHANGES[:2])}
    assert hits_with_torchs_results(make, changes, epochs=4)
