"""torchvision: `ImageFolder`, v2 transforms and `tv_tensors`. It has an environment of its own."""

import numpy as np
import pytest
import torch
from PIL import Image
from support import Calls, assert_same, seed_all
from torchvision import datasets, tv_tensors
from torchvision.transforms import v2
from training import assert_loader_is_drop_in

import stoker

AUGMENT = v2.Compose(
    [
        v2.ToImage(),
        v2.RandomResizedCrop(16),
        v2.RandomHorizontalFlip(),
        v2.ColorJitter(0.3, 0.3),
        v2.ToDtype(torch.float32, scale=True),
    ]
)


@pytest.fixture
def folder(tmp_path):
    for i, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (18, 24, 32, 3), "uint8")):
        (tmp_path / str(i % 3)).mkdir(exist_ok=True)
        Image.fromarray(pixels).save(tmp_path / str(i % 3) / f"{i}.jpg")
    return datasets.ImageFolder(tmp_path, AUGMENT)


def mixed(samples):
    return v2.MixUp(num_classes=3)(*torch.utils.data.default_collate(samples))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_workers": 2},
        {"num_workers": 2, "collate_fn": mixed, "persistent_workers": True},
    ],
)
def test_image_folder(folder, options):
    assert_loader_is_drop_in(lambda kind: kind(folder, 4, True, **options), lambda batch: batch[0])


def test_auto_gives_the_same_images_as_any_count(folder):
    def epoch(workers):
        seed_all(0)
        return list(stoker.DataLoader(folder, 4, True, num_workers=workers, schedule="dynamic"))

    assert_same([epoch("auto"), epoch(3)], [epoch(0)] * 2)


def detection(index):
    boxes = [[2, 2, 12 + i, 14] for i in range(1 + index % 3)]
    target = {
        "boxes": tv_tensors.BoundingBoxes(boxes, format="XYXY", canvas_size=(24, 32)),
        "mask": tv_tensors.Mask(torch.randint(2, (24, 32))),
    }
    return AUGMENT(tv_tensors.Image(torch.rand(3, 24, 32)), target)


@pytest.mark.parametrize("options", [{}, {"device": "cpu"}])
def test_tv_tensors_keep_their_types_and_metadata(options):
    def build(kind):
        own = options if kind is stoker.DataLoader else {}
        return kind(Calls(detection), 4, num_workers=2, collate_fn=list, **own)

    for batch in assert_loader_is_drop_in(build, lambda batch: batch[0][0]):
        for _, target in batch:
            assert target["boxes"].canvas_size == (16, 16)
            assert target["boxes"].format is tv_tensors.BoundingBoxFormat.XYXY
