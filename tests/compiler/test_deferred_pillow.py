"""Seeded chains of Pillow's steps, put off and as written."""

import random

import pytest
from deferring import compare, reading, write_photos

pytestmark = pytest.mark.filterwarnings("ignore::ResourceWarning")


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    return write_photos(tmp_path_factory.mktemp("photos"))


def any_step(rng, x):
    left, top, side = rng.randint(-5, 30), rng.randint(-5, 30), lambda: rng.randint(1, 70)
    box = left + rng.choice([0, 0, 0.5]), top, left + side() + 1, top + side()
    border = rng.choice([3, (1, 4), (0, 2, 5, 1)])
    fill = rng.choice(["0", "200", f"(9, 99, 199)[:len({x}.mode)]"])
    enhancer, factor = rng.choice(["Brightness", "Contrast", "Color"]), rng.uniform(-0.2, 2)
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
    ],
)
def test_unusual_arguments_give_what_pillow_gives(paths, step):
    dataset = reading(paths, f"Image.open(path).convert('RGB').{step}")
    assert compare(dataset, 1, collate_fn=list, fails=None)
