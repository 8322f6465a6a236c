"""torchvision's and timm's transforms on image files, put off and as written."""

import itertools
import random
import sys
import warnings

import numpy as np
import pytest
import torch
import torchvision
from deferring import always_deferring, compare, picture, reading, write_photos
from PIL import Image, ImageFilter
from support import FORK, assert_parity, assert_same
from torchvision import datasets, transforms, tv_tensors
from torchvision.transforms import functional, v2

import stoker
from stoker.compiler import registry
from stoker.compiler.analysis import analyse
from stoker.compiler.frontend.torchvision_internals import v2_methods
from stoker.compiler.lazy import rows
from stoker.compiler.lowerings import random_crops, tensors

pytestmark = pytest.mark.filterwarnings("ignore::ResourceWarning")
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
OPEN = "image = Image.open(path).convert('RGB').resize((30, 20))\n"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    write_photos(folder := tmp_path_factory.mktemp("photos"))
    return folder


@pytest.fixture(scope="module")
def paths(folder):
    return sorted(folder.glob("*/*"))


def ending(kit):
    if kit is transforms:
        return [kit.ToTensor(), kit.Normalize(MEAN, STD)]
    return [kit.ToImage(), kit.ToDtype(torch.float32, scale=True), kit.Normalize(MEAN, STD)]


def any_transform(rng, kit):
    mode = rng.choice([*kit.InterpolationMode][:1] + [*kit.InterpolationMode][2:])
    warp = kit.InterpolationMode(rng.choice(["nearest", "bilinear", "bicubic"]))
    return rng.choice(
        [
            kit.RandomResizedCrop(rng.randint(20, 60), interpolation=mode),
            kit.Resize(rng.randint(20, 90), mode),
            kit.CenterCrop(rng.randint(20, 70)),
            kit.RandomCrop(32, rng.choice([None, 4]), pad_if_needed=True, fill=rng.choice([0, 9])),
            kit.Pad((1, 2), padding_mode=rng.choice(["constant", "reflect", "edge", "symmetric"])),
            kit.RandomHorizontalFlip(),
            kit.RandomVerticalFlip(),
            kit.ColorJitter(0.4, 0.4, 0.4, 0.2),
            kit.RandomApply([kit.ColorJitter(hue=0.5)]),
            kit.RandomChoice(
                [kit.RandomGrayscale(0.5), kit.RandomSolarize(99), kit.RandomInvert()]
            ),
            rng.choice([kit.RandAugment, kit.AutoAugment, kit.TrivialAugmentWide])(
                interpolation=warp
            ),
            kit.RandomAffine(
                rng.choice([0, 20]), (0.1, 0.1), (0.8, 1.2), interpolation=warp, fill=9
            ),
            kit.RandomPerspective(interpolation=warp),
            kit.RandomChoice([kit.Grayscale(3), kit.RandomAdjustSharpness(2), kit.GaussianBlur(3)]),
            kit.Resize(rng.randint(20, 50), max_size=55),
            kit.RandomRotation(20),
            kit.Lambda(lambda image: image.transpose(Image.ROTATE_90)),
        ]
    )


@pytest.mark.parametrize("kit", [transforms, v2])
@pytest.mark.parametrize("seed", range(4))
def test_any_chain_gives_torchs_batches(folder, kit, seed):
    rng = random.Random(seed)
    for _ in range(20):
        steps = [any_transform(rng, kit) for _ in range(rng.randint(1, 4))]
        steps += [kit.Resize((24, 28)), *ending(kit), *[kit.RandomErasing()] * rng.randrange(2)]
        print(steps)
        dataset = datasets.ImageFolder(folder, kit.Compose(steps))
        assert compare(dataset, collate_fn=rng.choice([None, None, list]))


@pytest.mark.parametrize("kit", [transforms, v2])
def test_the_usual_chain_makes_no_image_and_no_tensor_but_the_batch(folder, kit, monkeypatch):
    steps = [kit.RandomResizedCrop(24), kit.RandomHorizontalFlip(), kit.ColorJitter(*[0.2] * 4)]
    dataset = datasets.ImageFolder(folder, kit.Compose(steps + ending(kit)))
    monkeypatch.setattr(tensors.LazyTensor, "compute", None)
    loader = stoker.DataLoader(dataset, 4)
    with always_deferring():
        assert [images.shape for images, _ in loader] == [(4, 3, 24, 24)] * 2
    explanation = loader.explain()
    assert explanation.obstacles == []
    assert {"open", "crop", "resize", "flip", "hue", "normalise"} <= {*explanation.steps}


@pytest.mark.parametrize("kit", [transforms, v2])
def test_automatic_augmentations_and_erasing_are_fused_too(folder, kit, monkeypatch):
    steps = [kit.RandomResizedCrop(24), kit.RandAugment(3), kit.TrivialAugmentWide()]
    steps += [kit.RandomGrayscale(0.5), *ending(kit), kit.RandomErasing(1, (0.1, 0.2))]
    dataset = datasets.ImageFolder(folder, kit.Compose(steps))
    assert compare(dataset)
    monkeypatch.setattr(tensors.LazyTensor, "compute", None)
    loader = stoker.DataLoader(dataset, 4)
    with always_deferring():
        assert len(list(loader)) == 2
    assert loader.explain().obstacles == []


@pytest.mark.parametrize("kit", [transforms, v2])
def test_a_patch_inside_a_function_with_a_shortcut_is_seen(folder, kit, monkeypatch):
    steps = [kit.Resize((9, 9)), kit.RandomHorizontalFlip(1), *ending(kit)]
    dataset = datasets.ImageFolder(folder, kit.Compose(steps))
    assert compare(dataset)
    monkeypatch.setattr(transforms._functional_pil, "hflip", lambda image: image.rotate(90))
    assert compare(dataset)


@pytest.mark.parametrize("kit", [transforms, v2])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_random_crop_draws_the_librarys_box(paths, kit, dtype):
    limits = [(0.08, 1), (0.9, 1.0), (2, 3)], [(3 / 4, 4 / 3), (1, 1), (0.1, 0.2), [4, 5.5]]
    torch.set_default_dtype(dtype)
    try:
        crops = [kit.RandomResizedCrop(5, *x) for x in itertools.product(*limits)]
        body = "image = Image.open(path)\nreturn [crop(image) for crop in self.crops]"
        assert compare(reading(paths * 2, body, crops=crops), collate_fn=list)
    finally:
        torch.set_default_dtype(torch.float32)
    assert {*random_crops._agrees.values()} == {True}


TENSORS = [
    "F.pil_to_tensor(image), F.to_tensor(image.convert('L')), F.pil_to_tensor(image.convert('L'))",
    "F.to_tensor(image.crop((0, 0, 1, 5))), F.pil_to_tensor(image.crop((0, 0, 5, 1)))",
    "F.pil_to_tensor(image).float().div(255).sub(0.5).mul(2).contiguous().half()",
    "F.convert_image_dtype(F.pil_to_tensor(image), torch.bfloat16), F.to_tensor(image).double()",
    "F.normalize(F.to_tensor(image), torch.tensor([0.1, 0.2, 0.3]), np.array([1.0, 2, 3]))",
    "F.normalize(F.to_tensor(image), [i], [i + 1.0]), F.normalize(F.to_tensor(image), 1, 2, True)",
    "F.normalize(F.to_tensor(image), torch.rand(3, 20, 30), 1)",
    "T.functional.normalize(F.to_tensor(image.convert('L')), [0, 1, 2], [1, 2, 3])",
    "T.functional.to_image(image), T.functional.to_dtype(T.ToImage()(image), torch.int16, True)",
    "t = F.pil_to_tensor(image)\nview = T.ToImage()(t)\nt += 1\nreturn view, view.shape",
    "t = F.pil_to_tensor(image)\nview = T.ToImage()(t)\nview += 1\nreturn t",
    "t = F.to_tensor(image)\nsame = t.float()\nlater = t.mul(2)\nt.zero_()\nreturn same, later",
    "t = F.to_tensor(image)\nreturn t, t, {'a': [t, (t, i)]}, t.size(), t.dim(), t.ndim",
    "t = F.to_tensor(image)\nreturn t.double() if i % 3 == 1 else t",
    "t = F.to_tensor(image)\nreturn t + 1 if i % 4 == 0 else t",
    "torch.stack([F.to_tensor(x) for x in F.five_crop(image, 9)])",
    "crop = T.Compose([T.RandomResizedCrop(9), T.ToImage()])\nreturn [crop(image) for _ in 'abc']",
    "with torch.device('meta'):\n  t = F.to_tensor(image)\nreturn t",
    "t = F.to_tensor(image)\nwith torch.inference_mode():\n  u = F.to_tensor(image)\n  t.sum()\n"
    "return t.is_inference(), u.is_inference()",
    "F.normalize(F.to_tensor(np.array(image)), 0.5, 2), T.ToImage()(np.array(image))",
    "F.adjust_hue(image.convert('L'), 0.1).size, F.to_tensor(F.adjust_hue(image, -0.5))",
    "t, v = F.to_tensor(image), torch.rand(3, 4, 5)\nt[:, 1:5, -5:] = v\nv += 1\nreturn t",
    "t = F.to_tensor(image)\nu = t.mul(2)\nt[..., 9:] = 0.1\nt[1:, 5:, :99] = -1\nreturn t, u",
    "t = F.to_tensor(image)\nt[:, 3:, :] = 0\nreturn t.mul(2).add(1), t.float(), T.ToImage()(t)",
    "t = F.to_tensor(image)\nt[:, 3:, :] = 0\nreturn t.add_(1)",
    "t = F.to_tensor(image)\nview = T.ToImage()(t)\nt[:, 3:, :] = 0\nreturn view",
    "t = F.to_tensor(image)\nt[:, :, :] = t\nt[:, 3:] = torch.ones(30).double()\nreturn t",
    "t = F.pil_to_tensor(image)\nt[:, 3:] = 7\nreturn t, F.erase(t, 1, 2, 3, 4, t[:, :1, :1])",
    "t = F.to_tensor(image)\nu = F.erase(t, 1, 2, 3, 4, torch.ones(3, 1, 1))\n"
    "return t, u, F.erase(u, 5, 5, 99, 99, torch.zeros(1, 1, 1), True)",
    "t = T.ToDtype(torch.float32)(T.ToImage()(image))\nu = T.RandomErasing(1, value='random')(t)\n"
    "return T.ToPureTensor()(u), T.RandomErasing(1, inplace=True)(t), t",
    "t = F.to_tensor(image)\nu = t.mul(1)\nF.normalize(t, [1], [3], True)\n"
    "return t, T.Normalize([1], [2], True)(u), u, T.Normalize([1], [2], True)(T.ToImage()(t))",
    "F.to_tensor(F.pad(image, (45, 3), 0, 'symmetric').crop((9, 1, 99, 22)).transpose(i % 2))",
    "same = F.resize(image, [20, 30])\nsame.paste(0, (0, 0, 9, 9))\nreturn F.to_tensor(image)",
    "F.to_tensor(F.adjust_gamma(image.convert('L'), 0.5)), F.to_tensor(F.center_crop(image, 25))",
    "T.ToImage()(T.RandAugment()({'x': [image], 'y': i})), T.ToImage()(T.AugMix()(image, i))",
]


@pytest.mark.parametrize("collate", [None, list])
@pytest.mark.parametrize("body", TENSORS)
def test_tensors_have_the_same_values_layout_and_sharing(paths, body, collate):
    body = OPEN + (body if "return" in body else f"return {body}")
    assert compare(reading(paths, body, F=functional, T=v2), collate_fn=collate)


@pytest.mark.parametrize(
    "body",
    [
        "F.normalize(F.to_tensor(image), 0, 0)",
        "F.normalize(F.pil_to_tensor(image), 0, 1)",
        "F.normalize(image, 0, 1)",
        "T.Normalize([0], [1])(image)",
        "F.to_tensor(F.to_tensor(image))",
        "F.adjust_hue(image, 0.7)",
        "T.RandomCrop(99)(image)",
        "F.resize(image, 9, 'bilinear')",
        "F.resize(image, 9, max_size=9)",
        "F.resized_crop(image, 0, 0, 9, 9, [1, 2, 3])",
        "F.erase(F.to_tensor(image), 0, 0, 3, 3, torch.ones(3, 2, 2))",
        "T.RandAugment()(image, image.copy())",
        "T.RandomCrop(9)(image, image.resize((25, 25)))",
        "F.to_tensor(image.resize((9, 9 + i)))",
    ],
)
def test_an_error_is_the_librarys_own(paths, body):
    assert compare(reading(paths, f"{OPEN}return {body}", F=functional, T=v2), fails=True)


def test_a_change_to_the_mean_or_the_default_dtype_is_seen(folder):
    normalize = transforms.Normalize(list(MEAN), torch.tensor(STD))
    steps = [transforms.Resize((9, 9)), transforms.ToTensor(), normalize]
    dataset = datasets.ImageFolder(folder, transforms.Compose(steps))
    try:
        for change in range(4):
            assert compare(dataset)
            normalize.mean[0] += change == 0
            normalize.std[1] += change == 1
            torch.set_default_dtype(torch.float64 if change == 2 else torch.float32)
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("returns", ["Tensor", "TVTensor"])
@pytest.mark.parametrize(
    "sample",
    [
        "image, mask",
        "{'image': image, 'more': [self.tv.Mask(mask), 'text', None, i]}",
        "image, image.copy(), torch.zeros(3, 20, 30)",
    ],
)
def test_an_image_and_its_mask_stay_together(paths, sample, returns):
    steps = [v2.RandomResizedCrop(12), v2.RandomHorizontalFlip(), v2.ToImage()]
    steps.append(v2.ToDtype(torch.float32, scale=True))
    body = f"{OPEN}mask = image.convert('L').convert('P')\nreturn self.steps({sample})"
    dataset = reading(paths, body, steps=v2.Compose(steps), tv=Kinds())
    with tv_tensors.set_return_type(returns):
        assert compare(dataset, collate_fn=list if "None" in sample else None)


def test_an_image_its_palette_mask_and_its_boxes_stay_together(paths):
    steps = [v2.RandomPhotometricDistort(), v2.RandomZoomOut(), v2.RandomIoUCrop()]
    steps += [
        v2.SanitizeBoundingBoxes(),
        v2.RandomRotation(9),
        v2.RandomHorizontalFlip(),
        v2.Resize((9, 9)),
        v2.ToImage(),
    ]
    body = f"{OPEN}boxes = self.tv.Boxes([[1, 2, 29, 19]], format='XYXY', canvas_size=(20, 30))\n"
    body += "mask = self.tv.Mask(image.convert('P'))\n"
    body += "return self.steps(image, {'boxes': boxes, 'mask': mask, 'labels': torch.ones(1)})"
    assert compare(reading(paths, body, steps=v2.Compose(steps), tv=Kinds()), collate_fn=list)


@pytest.mark.parametrize("sample", ["image", "{'labels': image}"])
def test_an_error_about_an_image_names_its_class(paths, sample):
    dataset = reading(paths, f"{OPEN}return self.step({sample})", step=v2.SanitizeBoundingBoxes())
    with pytest.raises(ValueError, match=r"PIL\.Image\.Image"), always_deferring():
        list(stoker.DataLoader(dataset, 4))


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (transforms.ColorJitter, "get_params"),
        *((v2.Transform, x) for x in (*v2_methods(v2.Transform)[:2], "_needs_transform_list")),
        *((v2.ColorJitter, x) for x in v2_methods(v2.Transform)[1:]),
        (ImageFilter.BuiltinFilter, "filter"),
    ],
)
def test_a_method_that_lowerings_remember_is_guarded(owner, name, monkeypatch):
    """A patch may be older than the lowerings, which would then take it for the library's own."""
    assert registry.lowerings_hold()
    monkeypatch.setattr(owner, name, lambda *_: None)
    assert not registry.lowerings_hold()


class Kinds:
    Mask, Boxes = tv_tensors.Mask, tv_tensors.BoundingBoxes


def test_images_in_memory_gain_where_they_do_not_run_once_a_batch():
    images = [np.asarray(picture(at, (40, 40))) for at in range(32)]
    steps = transforms.Compose([transforms.RandomResizedCrop(50), *ending(transforms)])
    assert compare(reading(images, "self.steps(Image.fromarray(path))", steps=steps), 2)


@pytest.mark.parametrize(("kit", "workers"), itertools.product([transforms, v2], [0, 2]))
def test_big_rows_are_filled_in_workers_and_on_threads(folder, kit, workers, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    monkeypatch.setattr(rows, "_MAX_HELD", 5000)
    steps = [kit.RandomResizedCrop(160), *ending(kit), kit.RandomErasing(0.2)]
    dataset = torch.utils.data.ConcatDataset([datasets.ImageFolder(folder, kit.Compose(steps))] * 9)
    options = {"num_workers": workers, "multiprocessing_context": FORK if workers else None}
    with always_deferring():
        assert_parity(lambda kind: kind(dataset, 20, shuffle=True, **options))


def test_auto_gives_the_same_with_and_without_it(folder):
    steps = transforms.Compose([transforms.RandomResizedCrop(160), *ending(transforms)])
    dataset = torch.utils.data.ConcatDataset([datasets.ImageFolder(folder, steps)] * 12)
    options = {"num_workers": "auto", "shuffle": True}
    assert_parity(
        lambda kind: stoker.DataLoader(dataset, 32, compile=kind is stoker.DataLoader, **options)
    )


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"crop_mode": "border"},
        {"crop_mode": "squash", "normalize": False},
        {"is_training": True, "interpolation": "random", "re_prob": 0.5},
        {"is_training": True, "auto_augment": "rand-m9-mstd0.5-inc1"},
        {"is_training": True, "auto_augment": "originalr", "re_prob": 1, "re_mode": "pixel"},
        {"is_training": True, "auto_augment": "augmix-m5-w2"},
        {"is_training": True, "auto_augment": "augmix-m5-b1"},
        {"is_training": True, "auto_augment": "3a", "gaussian_blur_prob": 0.3},
        {"is_training": True, "use_prefetcher": True, "grayscale_prob": 0.5},
    ],
)
def test_timms_dataset_and_transforms(folder, options):
    data = pytest.importorskip("timm.data")
    dataset = data.ImageDataset(str(folder), transform=data.create_transform(32, **options))
    assert compare(dataset) >= 3 * (len(dataset) - 1)
    assert stoker.DataLoader(dataset, 4).explain().deferred


@pytest.mark.parametrize(
    "read",
    [
        "self.io.read_image(str(path))",
        "self.io.decode_image(path, 'RGB')",
        "self.io.decode_image(self.io.read_file(str(path)))",
    ],
)
@pytest.mark.usefixtures("keeps_all")
def test_torchvisions_readers_are_cached_and_warn_as_often(paths, read):
    def warned(load):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            samples = load()
        return samples, [(x.category, str(x.message), x.filename, x.lineno) for x in caught]

    dataset = reading(paths, f"x = {read}\nx += 1\nreturn x", io=torchvision.io)
    loader = stoker.DataLoader(dataset, 8, collate_fn=list, cache_bytes="1MB")
    samples, messages = warned(lambda: [dataset[i] for i in range(8)])
    got = [warned(lambda: next(iter(loader))) for _ in range(3)]
    assert_same([x for x, _ in got], [samples] * 3)
    assert [x for _, x in got] == [messages] * 3
    assert loader.stats().cache_hits == 16


@pytest.mark.parametrize("kit", [transforms, v2])
@pytest.mark.parametrize("is_random", [False, True])
def test_cached_epochs_equal_torchs(folder, kit, is_random):
    crop = kit.RandomCrop(24) if is_random else kit.CenterCrop(24)
    dataset = datasets.ImageFolder(folder, kit.Compose([kit.Resize(30), crop, *ending(kit)]))
    cached = stoker.DataLoader(dataset, 4, cache_bytes="1MB")
    assert_parity(lambda kind: cached if kind is stoker.DataLoader else kind(dataset, 4), 3)
    assert cached.stats().cache_hits == 16


def test_torch_load_is_cached_beside_torchvision(tmp_path, keeps_all):
    torch.save(torch.arange(3), path := tmp_path / "0.pt")
    loader = stoker.DataLoader(reading([path], "return torch.load(path)"), cache_bytes="1MB")
    assert [batch.tolist() for _ in range(2) for batch in loader] == [[[0, 1, 2]]] * 2
    assert loader.stats().cache_hits == 1


@pytest.mark.parametrize(
    ("library", "module", "private"),
    [
        ("torchvision.transforms.v2", "torchvision_v2", "v2.Transform._transformed_types"),
        ("torchvision.transforms.v2", "torchvision_v2", "v2.functional._utils._get_kernel"),
        ("torchvision.transforms.functional", "torchvision", "_functional_pil.adjust_hue"),
    ],
)
def test_a_private_rename_turns_that_librarys_rules_off(
    tmp_path, monkeypatch, library, module, private
):
    registry.load()
    rules, watches = dict(registry.OPS), list(registry.LOWERING_GUARDS)
    with monkeypatch.context() as patch:
        patch.delattr(f"torchvision.transforms.{private}")
        patch.delitem(sys.modules, f"stoker.compiler.libraries.{module}")
        patch.delitem(sys.modules, f"stoker.compiler.lowerings.{module.removeprefix('torch')}")
        patch.delattr(f"stoker.compiler.lowerings.{module.removeprefix('torch')}")
        patch.setitem(registry._unloaded, library, module)
        patch.setattr(registry, "FAILED_LIBRARIES", unknown := {})
        assert compare(
            reading(write_photos(tmp_path), "np.array(Image.open(path).resize((9, 9)))"), 1
        )
    assert [*unknown] == [library]
    assert (registry.OPS.keys(), registry.LOWERING_GUARDS) == (rules.keys(), watches)


@pytest.mark.parametrize("library", [transforms, v2])
def test_an_image_folder_is_proved_to_only_read(tmp_path, library):
    write_photos(tmp_path)
    steps = [library.RandomResizedCrop(9), library.PILToTensor(), library.RandAugment()]
    assert analyse(datasets.ImageFolder(tmp_path, library.Compose(steps))).only_reads
    steps.append(library.Lambda(lambda _: tmp_path.rmdir()))
    assert not analyse(datasets.ImageFolder(tmp_path, library.Compose(steps))).only_reads
