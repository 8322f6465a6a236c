"""Seeded chains of Pillow's steps, put off and as written."""

import random

import numpy as np
import pytest
import torch
from deferring import always_deferring, compare, outcomes, picture, reading, write_photos
from PIL import Image
from support import assert_parity

import stoker
from stoker.compiler.lowerings import pillow_filters

pytestmark = pytest.mark.filterwarnings("ignore::ResourceWarning")


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    return write_photos(tmp_path_factory.mktemp("photos"))


def any_step(rng, x):
    left, top, side = rng.randint(-5, 30), rng.randint(-5, 30), lambda: rng.randint(1, 70)
    box = left + rng.choice([0, 0, 0.5]), top, left + side() + 1, top + side()
    border = rng.choice([3, (1, 4), (0, 2, 5, 1)])
    fill = rng.choice(["0", "200", f"(9, 99, 199)[:len({x}.mode)]"])
    enhancer, factor = (
        rng.choice(["Brightness", "Contrast", "Color", "Sharpness"]),
        rng.uniform(-0.2, 2),
    )
    a, b, method = rng.gauss(0, 0.4), rng.gauss(0, 9), rng.choice([0, 2, 3])
    matrix = rng.choice(
        [(1, a, 0, 0, 1, 0), (1, 0, b, 0, 1, 2), (1, 0, 3, 0, 2, -2), (1, a, b, -a, 0.9, 3)]
    )
    depth = rng.gauss(0, 0.005), rng.gauss(0, 0.005)
    radius = rng.choice([0, 1, rng.uniform(0, 3), (2.5, 0), 13])
    kernel = rng.choice(["SMOOTH", "BLUR", "EMBOSS()", "Kernel((3, 3), [0.3, -1, 2] * 3)"])
    return rng.choice(
        [
            f"{x}.convert({rng.choice(['RGB', 'L', None])!r})",
            f"{x}.crop({box})",
            f"{x}.resize({side(), side()}, {rng.choice([None, 0, 1, 2, 3, 4])})",
            f"{x}.resize(({x}.width, {side()}), Image.BILINEAR)",
            f"{x}.resize({side(), side()}, 2, (0.5, 0, {x}.width * 0.8 + 0.2, {x}.height))",
            f"{x}.transpose({rng.randrange(7)})",
            f"ImageOps.expand({x}, {border}, {fill})",
            f"ImageEnhance.{enhancer}({x}).enhance({rng.choice([factor, factor, 0, 1])})",
            f"ImageOps.{rng.choice(['invert', 'solarize', 'mirror', 'equalize'])}({x})",
            f"ImageOps.autocontrast({x}, {rng.choice([0, 0, 2, 30.5, (1, 9)])})",
            f"ImageOps.posterize({x}, {rng.randint(1, 8)})",
            f"{x}.point(lambda level: level * {rng.choice([0, 1, 0.7, 2])})",
            f"{x}.transform({x}.size, Image.AFFINE, {matrix}, {method}, fillcolor={fill})",
            f"{x}.transform({side(), side()}, Image.PERSPECTIVE, {matrix + depth}, {method})",
            f"{x}.rotate({rng.choice([0, 90, -180, b, 9 * b])}, {method}, {rng.random() < 0.3})",
            f"{x}.rotate({b}, {method}, center=(3, 4.5), translate=[1, 2], fillcolor={fill})",
            f"{x}.filter(ImageFilter.{rng.choice(['GaussianBlur', 'BoxBlur'])}({radius}))",
            f"{x}.filter(ImageFilter.{kernel})",
            f"Image.blend({x}, v0.convert({x}.mode).resize({x}.size), {factor})",
            f"{x}.copy()\n{x}.paste({fill}, {left, top, left + side(), top + side()})",
            f"{x}.copy()\n{x}.paste(v0.resize({side(), side()}), {left, top})",
            f"{x}.point([(7 * n) % 251 for n in range(256 * len({x}.mode))])",
            f"ImageOps.fit({x}, {side(), side()})",
        ]
    )


@pytest.mark.parametrize("seed", range(6))
def test_any_chain_gives_pillows_images(paths, seed):
    rng, steps = random.Random(seed), 0
    for _ in range(25):
        lines = ["v0 = Image.open(path)"]
        for at in range(1, rng.randint(2, 8)):
            source = at - 1 if rng.random() < 0.8 else rng.randrange(at)
            lines.append(f"v{at} = {any_step(rng, f'v{source}')}")
        lines.append(f"return v{at}, v{rng.randrange(at + 1)}")
        print(*lines, sep="\n", end="\n\n")
        steps += compare(reading(paths, "\n".join(lines)), 8, collate_fn=list)
    assert steps > 300


@pytest.mark.parametrize(
    "step",
    [
        "crop((9, 0, 3, 5))",
        "crop((3, 3, 3, 9))",
        "crop((0, 0, float('nan'), 9))",
        "crop((0, 0, 20_000, 20_000)).size",
        "crop(np.array([1, 2, 9, 9]))",
        "resize((0, 5))",
        "resize((5.0, 5))",
        "resize((5, 5), 99)",
        "resize((5, 5), box=(1, 1, 20, 20))",
        "resize((5, 5), reducing_gap=1.5)",
        "resize((1, 400)).resize((3, 9))",
        "transpose(7)",
        "convert('P')",
        "convert('L', (1, 0, 0, 0))",
        "convert('nothing')",
        "point([300] * 768)",
        "point(lambda level: next(iter(())))",
        "rotate(float('nan'))",
        "rotate(9, Image.LANCZOS)",
        "rotate(9, fillcolor=(1, 2))",
        "rotate(9, fillcolor='red')",
        "rotate(9, 2, fillcolor=0x030201)",
        "rotate(9, centre=(1, 1))",
        "transform([9, 9], 0, (1, 0.1, 0, 0, 1, 0))",
        "transform((9, 9), 0, (1, 0.1, 0, 0, 1))",
        "transform((9, 9), 0, (1, 0.1, 4e4, 0, 1, 0))",
        "transform((90, 90), 0, (0.1, 0, 0.05, 0, 0.3, 0.1))",
        "transform((9, 9), 0, (0, 0, 0, 0, 0, 0), 3)",
        "transform((40, 40), 2, (1, 0, 0, 0, 1, 0, -0.1, 0), 2)",
        "filter(ImageFilter.GaussianBlur)",
        "filter(ImageFilter.GaussianBlur(-1))",
        "filter(ImageFilter.GaussianBlur(np.int64(1)))",
        "filter(ImageFilter.BoxBlur(1.99999999))",
        "filter(ImageFilter.Kernel)",
        "filter(ImageFilter.Kernel((3, 5), [1] * 15))",
        "filter(ImageFilter.Kernel((3, 3), [1, -1, 0] * 3))",
        "filter(ImageFilter.BuiltinFilter)",
        "filter(ImageFilter.MedianFilter(3))",
        "filter(None)",
    ],
)
def test_unusual_arguments_give_what_pillow_gives(paths, step):
    dataset = reading(paths, f"Image.open(path).convert('RGB').{step}")
    assert compare(dataset, 1, collate_fn=list, fails=None)


@pytest.mark.parametrize(
    "body",
    [
        "same, before = x, x.copy()\nx.paste(9, (1, 2, 9, 9))\nreturn same, before",
        "x.paste(x, (3, 4))\nreturn x",
        "x.paste(x.rotate(180), (3, 4, 5, 6))\nreturn x",
        "x.paste((1, 2, 3), (3, 4))\nreturn x",
        "x.paste(y := Image.new('RGB', (9, 9), 7), (-3, 4))\ny.paste(1, (0, 0, 9, 9))\nreturn x",
        "x.paste(x.rotate(180), None, x.convert('L'))\nreturn x",
        "e = ImageEnhance.Contrast(x)\nx.paste(0, (0, 0, 30, 30))\nreturn e.enhance(0.5)",
        "e = ImageEnhance.Sharpness(x)\nx.paste(0, (0, 0, 30, 30))\nreturn e.degenerate, e.image",
        "f = ImageFilter.BoxBlur([1, 2])\ny = x.filter(f)\nf.radius[0] = 5\nreturn y",
        "f = ImageFilter.SMOOTH()\nf.filter = lambda im: im.copy()\nreturn x.filter(f)",
        "m = [1, 0.2, 0, 0, 1, 0]\ny = x.transform(x.size, 0, m, 2)\nm[2] = 9\nreturn y",
        "x.load()[0, 0] = 1\ny = x.rotate(9, 3)\nx.paste(1, (0, 0, 30, 30))\nreturn y",
        "for _ in range(90):\n  x = Image.blend(x, x.transpose(i % 2), 0.3)\nreturn x",
        "return Image.blend(x, x.convert('L'), 0.5)",
        "return ImageOps.posterize(x, 0), ImageOps.solarize(x, 99.5)",
        "return ImageOps.equalize(x.point([7] * 768)), ImageOps.autocontrast(x.crop((0, 0, 1, 1)))",
    ],
)
def test_changes_in_place_and_odd_uses_give_what_pillow_gives(paths, body):
    dataset = reading(paths, f"x = Image.open(path).convert('RGB')\n{body}")
    assert compare(dataset, collate_fn=list, fails=None)


def test_augmentations_before_and_after_a_draw_are_cached_rightly(paths):
    body = "x = ImageOps.equalize(Image.open(path).convert('RGB').rotate(self.angle, 3))\n"
    body += "y = Image.open(self.paths[0]).convert('RGB').resize(x.size)\n"
    body += "x = Image.blend(x.filter(ImageFilter.GaussianBlur(1)), y, random.random())\n"
    dataset = reading(paths, body + "return np.array(x.crop((5, 5, 30, 30)))", angle=9)
    cached = stoker.DataLoader(dataset, 4, cache_bytes="1MB")
    for dataset.angle in 9, 10:
        assert_parity(lambda kind: cached if kind is stoker.DataLoader else kind(dataset, 4), 2)
    assert cached.stats().cache_hits >= 32


def test_a_pillow_that_fuses_does_its_own_floating_point(paths, monkeypatch):
    monkeypatch.setattr(pillow_filters, "pillow_fuses", lambda: True)
    opening = "Image.open(path).convert('RGB')"
    steps = compare(reading(paths, opening), collate_fn=list)
    for step in "rotate(9, 2)", "filter(ImageFilter.SMOOTH)", "filter(ImageFilter.GaussianBlur())":
        assert compare(reading(paths, f"{opening}.{step}"), collate_fn=list) == steps
    assert compare(reading(paths, f"{opening}.rotate(9)"), collate_fn=list) > steps


@pytest.mark.parametrize(
    "body",
    [
        "return x.resize((9, random.randint(5, 9))), x.getbands(), x.rotate(9), x.convert('RGBA')",
        "y = x.crop((1, 2, 9, 9))\nx.putpixel((3, 3), x.getpixel((20, 20)))\nreturn y, x.copy(), x",
        "a = np.array(x)\nx.info['seen'] = i\nreturn a, x.transpose(0), np.asarray(x).sum()",
    ],
)
def test_pngs_of_other_modes_are_decoded_once(tmp_path, body):
    images = [picture(1).convert(mode) for mode in ("P", "RGBA", "LA", "1")]
    images += [picture(2).quantize(5), Image.fromarray(np.arange(900, dtype="u2").reshape(30, 30))]
    paths = [tmp_path / f"{at}.png" for at in range(len(images) + 1)]
    for image, path in zip(images, paths, strict=False):
        image.save(path)
    images[0].save(paths[-1], transparency=3)
    dataset = reading(paths, f"x = Image.open(path)\n{body}")
    cached = stoker.DataLoader(dataset, 7, collate_fn=list, cache_bytes="1MB")
    expected = outcomes(torch.utils.data.DataLoader(dataset, 7, collate_fn=list))
    assert expected[0][0][0] is list
    with always_deferring():
        assert [outcomes(cached) == expected for _ in range(3)] == [True] * 3
    assert cached.stats().cache_hits >= 2 * len(images)
