"""MONAI, whose transforms own their generators and whose tensors carry metadata."""

import monai
import pytest
import torch
from monai import transforms
from support import assert_same, seed_all
from training import Counter, assert_trains_as_stock

import stoker
from stoker.doctor.check import fields_of


class VolumeLoader(monai.data.DataLoader, stoker.DataLoader):
    pass


def volumes():
    """All alike, so that samples differ only by their augmentations."""
    image = torch.arange(512.0).reshape(1, 8, 8, 8)
    steps = [
        transforms.RandSpatialCropd("image", 4),
        transforms.RandFlipd("image", 0.5),
        transforms.RandGaussianNoised("image", 1.0),
    ]
    items = [{"image": monai.data.MetaTensor(image, meta={"case": i})} for i in range(12)]
    return monai.data.Dataset(items, transforms.Compose(steps).set_random_state(0))


def assert_same_volumes(got, expected):
    got, expected = got["image"], expected["image"]
    assert type(got) is monai.data.MetaTensor
    assert got.is_batch
    assert_same(got.as_tensor(), expected.as_tensor())
    assert got.meta.keys() == expected.meta.keys()
    assert_same([got.meta["case"], got.affine], [expected.meta["case"], expected.affine])
    for left, right in zip(got.applied_operations, expected.applied_operations, strict=True):
        assert [step["class"] for step in left] == [step["class"] for step in right]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_class_of_both(workers):
    counter, options = Counter(), {"batch_size": 3, "shuffle": True, "num_workers": workers}
    seen = assert_trains_as_stock(
        lambda: VolumeLoader(volumes(), device_transform=counter, **options),
        lambda: monai.data.DataLoader(volumes(), **options),
        lambda batch: batch["image"].as_tensor(),
        assert_same_volumes,
    )
    assert counter.batches == len(seen)


def test_the_commands_can_compare_its_batches():
    first, second, *_ = monai.data.DataLoader(volumes(), batch_size=3)
    assert fields_of(first) == fields_of(first) != fields_of(second)


@pytest.mark.usefixtures("keeps_all")
def test_explain_shows_the_fixed_transforms_as_cached():
    steps = transforms.Compose([transforms.ScaleIntensityd("x"), transforms.RandFlipd("x", 0.5)])
    dataset = monai.data.Dataset([{"x": torch.rand(1, 8, 8, 8)} for _ in range(8)], steps)
    lines = stoker.DataLoader(dataset, 4, cache_bytes="auto").explain(profile=True).lines
    modes = {line.step: line.mode for line in lines if line.step}
    assert modes == {"ScaleIntensityd": "cached", "RandFlipd": "eager"}


def test_a_plain_swap_warns_of_repeated_augmentations():
    with pytest.warns(stoker.StokerWarning, match="same numbers"):
        list(stoker.DataLoader(volumes(), 3, num_workers=2))


@pytest.mark.parametrize("kind", [stoker.DataLoader, VolumeLoader])
def test_the_dynamic_schedule_seeds_the_transforms(kind):
    def images(workers):
        seed_all(0)
        loader = kind(volumes(), batch_size=3, num_workers=workers, schedule="dynamic")
        return torch.cat([batch["image"].as_tensor() for _ in range(2) for batch in loader])

    expected = images(1)
    assert len(expected.unique(dim=0)) == 24
    assert_same([images(3), images("auto")], [expected] * 2)
