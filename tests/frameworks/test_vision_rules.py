"""The rules for torchvision and Pillow, against the installed versions."""

import random

import numpy as np
import pytest
import rule_table
import torch
import torchvision
from compiling import compare, compare_in_trainer, dataset_of, described, is_batched
from PIL import Image
from torchvision import datasets, transforms
from torchvision.transforms import v2
from tracing import files_of_a_compiled_batch

import stoker
from stoker.engine.iterator import LoaderIterator

SOURCES = ["Image.fromarray(self.x[i])", "self.x[i]", "torch.from_numpy(self.x[i]).movedim(-1, 0)"]


def geometry(rng, kind):
    mode = rng.choice(["constant", "constant", "edge", "reflect", "symmetric"])
    padding, fill = rng.choice([2, (1, 3), (1, 0, 2, 4), 20]), rng.choice([0, 0, 7, 200])
    return rng.choice(
        [
            kind.RandomCrop(rng.choice([6, (5, 8), 30]), padding, rng.random() < 0.3, fill, mode),
            kind.RandomCrop(4),
            kind.Pad(padding, fill, mode),
            kind.CenterCrop(rng.choice([5, 6, (3, 4), 40])),
            kind.RandomHorizontalFlip(rng.choice([0.5, 0.5, 0, 1])),
            kind.RandomVerticalFlip(),
            kind.Resize(rng.choice([5, (9, 7)])),
            kind.Grayscale(),
            kind.RandomInvert(),
            kind.Lambda(lambda image: image),
        ]
    )


def pipeline(rng, kind):
    steps = [geometry(rng, kind) for _ in range(rng.randrange(3))]
    if kind is v2 and rng.random() < 0.7:
        steps += [
            v2.ToImage(),
            v2.ToDtype(rng.choice([torch.float32, torch.float64]), rng.random() < 0.8),
        ]
    else:
        steps.append(rng.choice([kind.ToTensor] * 4 + [kind.PILToTensor])())
    steps += [geometry(rng, kind) for _ in range(rng.randrange(2))]
    if rng.random() < 0.7:
        mean, std = rng.choice([((0.13,), (0.31,)), ([0.4, 0.5, 0.6], [0.2, 0.3, 1]), ((0,), (0,))])
        steps.append(kind.Normalize(mean, std, inplace=rng.random() < 0.1))
    return kind.Compose(steps)


def images(seed, kind):
    rng = random.Random(seed)
    shape = (24, rng.choice([8, 9]), rng.choice([8, 12, 7]), *rng.choice([(), (3,), (3,), (4,)]))
    pixels = np.random.default_rng(seed).integers(0, 256, shape, np.uint8)
    if len(shape) == 4 and rng.random() < 0.5:
        pixels = np.ascontiguousarray(pixels.transpose(0, 3, 1, 2)).transpose(0, 2, 3, 1)
    body = f"self.transform({rng.choice(SOURCES + SOURCES[:1] * 3)}), i"
    return dataset_of(body, x=pixels, transform=pipeline(rng, kind), Image=Image)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", [transforms, v2], ids=["v1", "v2"])
def test_random_pipelines(kind):
    compiled = 0
    for seed in range(250):
        options = [{}, {}, {"schedule": "dynamic"}, {"collate_fn": list}][seed % 4]
        try:
            compiled += compare(lambda: images(seed, kind), **options) > 0  # noqa: B023
            if seed % 4 == 0:
                compare_in_trainer(lambda: images(seed, kind))  # noqa: B023
        except (AssertionError, Warning) as error:
            raise AssertionError(f"{seed}: {images(seed, kind).transform}") from error
    assert compiled > 60


def stock(name, kind, size=24):
    """One of torchvision's own classes, over made-up data."""
    dataset, rng = object.__new__(getattr(datasets, name)), np.random.default_rng(0)
    planar = rng.integers(0, 256, (size, 3, 16, 16), np.uint8)
    data = {"CIFAR10": planar.transpose(0, 2, 3, 1), "SVHN": planar, "STL10": planar}
    data |= {"MNIST": torch.from_numpy(planar[:, 0].copy()), "USPS": planar[:, 0]}
    labels = rng.integers(0, 10, size)
    to_float = (
        [kind.ToTensor()] if kind is transforms else [v2.ToImage(), v2.ToDtype(torch.float32, True)]
    )
    steps = [
        kind.RandomCrop(16, 2),
        kind.RandomHorizontalFlip(),
        *to_float,
        kind.Normalize([0.5], [0.2]),
    ]
    targets = torch.from_numpy(labels) if name == "MNIST" else labels.tolist()
    vars(dataset).update(data=data[name], targets=targets, labels=labels, target_transform=None)
    dataset.transform = kind.Compose(steps)
    return dataset


@pytest.mark.parametrize("kind", [transforms, v2], ids=["v1", "v2"])
@pytest.mark.parametrize("name", ["MNIST", "CIFAR10", "SVHN", "STL10", "USPS"])
def test_torchvisions_datasets_run_once_a_batch(name, kind):
    assert is_batched(stock(name, kind))
    assert compare(lambda: stock(name, kind), shuffle=True) == 1
    assert compare_in_trainer(lambda: stock(name, kind), shuffle=True)
    compare(lambda: stock(name, kind), num_workers=2, count=2)


@pytest.mark.parametrize("name", ["MNIST", "CIFAR10"])
def test_a_compiled_batch_of_images_runs_code_in_few_files(name):
    files = files_of_a_compiled_batch(stock(name, transforms, 320))
    assert "compiler/batch/vision.py" in files
    if hasattr(LoaderIterator.__next__, "__wrapped__"):  # torch 2.6 needs a wrapper against Dynamo
        files.remove("torch_internals.py")
    assert len(files) <= 15, sorted(files)


def erasing(kind, **settings):
    dataset = stock("CIFAR10", kind)
    steps = dataset.transform.transforms
    steps[0] = kind.RandomCrop(16, 2, padding_mode="reflect")
    steps += [kind.RandomErasing(**settings), kind.RandomVerticalFlip()]
    return dataset


@pytest.mark.parametrize("kind", [transforms, v2], ids=["v1", "v2"])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"value": "random", "inplace": True},
        {"value": (1, 2.5, 3), "p": 1},
        {"scale": (0.8, 1.0)},  # ten attempts often fail
        {"p": 0},
    ],
)
def test_random_erasing(kind, settings):
    assert is_batched(erasing(kind, **settings))
    for options in {"shuffle": True}, {"schedule": "dynamic"}:
        assert compare(lambda: erasing(kind, **settings), **options) == 1


@pytest.mark.parametrize("kind", [transforms, v2], ids=["v1", "v2"])
@pytest.mark.parametrize("image", ["self.x[i]", "self.x[i].clone()", "self.x[i][:, 1:, ::2]"])
@pytest.mark.parametrize(
    "settings", [{"value": 7.6}, {"inplace": True}, {"value": [1, 2]}, {"value": "random"}]
)
def test_random_erasing_of_the_datasets_own_bytes(kind, image, settings):
    def make():
        pixels = torch.arange(24 * 3 * 64).view(24, 3, 8, 8).byte()
        body = f"image = {image}\nreturn self.erase(image), image"
        return dataset_of(body, x=pixels, erase=kind.RandomErasing(**settings))

    compare(make, count=2)
    compare(make, collate_fn=list)


@pytest.mark.parametrize("kind", [transforms, v2], ids=["v1", "v2"])
def test_a_change_to_random_erasing_shows_in_the_next_batch(kind):
    runs = []
    for loader in stoker.DataLoader, torch.utils.data.DataLoader:
        torch.manual_seed(0)
        batches = iter(loader(dataset := erasing(kind, scale=[0.1, 0.2]), 8))
        next(batches)
        dataset.transform.transforms[-2].scale[1] = 0.6
        runs.append(described([*batches, torch.rand(1)]))
    assert runs[0] == runs[1]


def test_a_hook_or_a_replaced_function_is_run(monkeypatch):
    dataset, calls = stock("MNIST", transforms), []
    batches = iter(stoker.DataLoader(dataset, 4))
    next(batches)
    hook = dataset.transform.transforms[-1].register_forward_hook(lambda *_: calls.append("hook"))
    next(batches)
    hook.remove()
    batches = iter(stoker.DataLoader(dataset, 4))
    next(batches)
    pad = transforms._functional_pil.pad
    monkeypatch.setattr(
        transforms._functional_pil, "pad", lambda *x, **y: calls.append("pad") or pad(*x, **y)
    )
    next(batches)
    assert calls == ["hook"] * 4 + ["pad"] * 4


@pytest.mark.skipif(not torchvision.__version__.startswith("0.29"), reason="the page is for 0.29")
def test_the_manual_lists_the_rules():
    assert rule_table.PAGE.read_text() == rule_table.page()
