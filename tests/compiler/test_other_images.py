"""Image files of the modes and formats that have no node, under the cache."""

import gc

import psutil
import pytest
from deferring import Pair, picture, reading
from PIL import Image

from stoker.compiler.graph import sources
from stoker.compiler.memo import records

pytestmark = [
    pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::DeprecationWarning"),
    pytest.mark.usefixtures("keeps_all"),
]
COUNT = 3


def dataset_for(folder, ending, body, write=lambda path, seed: picture(seed).save(path)):
    paths = [folder / f"{at}.{ending}" for at in range(COUNT)]
    for at, path in enumerate(paths):
        write(path, at)
    return reading(paths, body)


@pytest.mark.parametrize("ending", ["jpg", "png", "gif", "bmp", "tif", "webp"])
@pytest.mark.parametrize("file", ["open(path, 'rb')", "io.BytesIO(open(path, 'rb').read())"])
def test_the_users_file_is_left_where_pillow_leaves_it(tmp_path, ending, file):
    body = f"import io\nwith {file} as file:\n return Image.open(file).convert('L'), file.tell()"
    pair = Pair(dataset_for(tmp_path, ending, body))
    assert [pair.misses(), pair.misses(), pair.misses(), pair.errors] == [COUNT, 0, 0, []]


def turned():
    exif = Image.Exif()
    exif[274] = 6
    return {"exif": exif}


@pytest.mark.parametrize(
    ("ending", "mode", "options"),
    [
        *(("png", mode, {}) for mode in ("1", "P", "LA", "RGBA", "I;16")),
        ("png", "P", {"transparency": 3}),
        ("png", "P", {"transparency": bytes(range(0, 250, 50))}),
        ("png", "RGB", {"save_all": True, "append_images": [picture(0, (24, 20))]}),
        ("jpg", "CMYK", {}),
        ("gif", "P", {"transparency": 1}),
        ("gif", "L", {}),
        *(("bmp", mode, {}) for mode in ("P", "L")),
        *(("tif", mode, {"dpi": (72, 72)}) for mode in ("F", "I", "I;16B", "PA", "LAB")),
        ("tif", "RGB", {"compression": "tiff_lzw"}),
        ("webp", "RGBA", {}),
        ("ppm", "RGB", {}),
        ("tga", "P", {}),
    ],
)
def test_an_image_of_any_mode_and_format_is_kept(tmp_path, ending, mode, options):
    def write(path, seed):
        image = picture(seed, (24, 20))
        image = (
            image.quantize(40) if mode[0] == "P" else image.convert("I") if "I" in mode else image
        )
        image.convert(mode).save(path, **options)

    body = """
with open(path, "rb") as file:
    image = Image.open(file if i else path)
    small = image.resize((image.width - 2, 16), 0)
part = small.crop((random.randrange(4), 0, 9, 9))
palette = small.palette and (small.palette.mode, small.palette.tobytes(), small.getpalette(None))
colours = small.convert("RGBA") if small.mode != "LAB" else None
return image.size, image.getbands(), small, part, palette, colours
"""
    pair = Pair(dataset_for(tmp_path, ending, body, write))
    assert [pair.misses(), pair.misses(), pair.misses(), pair.errors] == [COUNT, 0, 0, []]


@pytest.mark.parametrize(
    "body",
    [
        "with Image.open(path) as y:\n x = np.array(y)\nreturn x, y, y.filename == str(path)",
        "with Image.open(path) as y:\n pass\nreturn y.convert('L')",
        "y = Image.open(path)\nx = y.copy()\ny.putpixel((0, 0), i)\nreturn x, y, y.copy()",
        "y = Image.open(path)\ny.copy().paste(i, (0, 0, 9, 9))\nreturn y.split(), y.tobytes()",
        "y = Image.open(path)\ny.load()\ny.info['a'] = i\nreturn y.rotate(random.random())",
        "y = Image.open(path)\nx = y.getchannel(0)\ny.close()\nreturn x, y.copy()",
        "y = Image.open(path)\ny.thumbnail((9, 9))\nreturn ImageOps.exif_transpose(y), y.size",
        "y = Image.open(path)\nreturn y.resize() if i else y.point(lambda v: v // 2)",
        "f = io.BytesIO(path.read_bytes())\ny = Image.open(f)\nf.truncate(99)\nreturn y.copy()",
        "return Image.open(io.BytesIO(path.read_bytes()[: -i or None])).convert('L')",
    ],
)
@pytest.mark.parametrize("ending", ["bmp", "webp"])
def test_code_cannot_tell_a_hit_or_a_replay(tmp_path, monkeypatch, ending, body):
    monkeypatch.setattr(sources, "SETTLED_NS", 1)
    pair = Pair(dataset_for(tmp_path, ending, body))
    pair.misses()
    pair.misses()
    picture(9).save(tmp_path / f"1.{ending}")
    pair.misses()
    monkeypatch.setattr(records, "load", lambda *_: records.MISSING)
    pair.misses()
    assert NameError not in [error for error, _ in pair.errors]


def test_a_gif_is_closed_without_waiting_for_a_collection(tmp_path):
    pair = Pair(dataset_for(tmp_path, "gif", "Image.open(path).convert('L')"))
    gc.disable()
    try:
        misses = [pair.misses(), pair.misses()]
        assert not [x for x in psutil.Process().open_files() if x.path.endswith(".gif")]
    finally:
        gc.enable()
    assert misses == [COUNT, 0]


@pytest.mark.parametrize("step", ["", ".copy()", ".convert('P').rotate(90)"])
def test_converting_writes_the_transparency_into_the_palette(tmp_path, step):
    body = f"x = Image.open(path){step}\ny = x.convert(mode='RGBA')\nreturn x.getpalette(None), y"
    dataset = dataset_for(
        tmp_path, "gif", body, lambda path, seed: picture(seed).save(path, transparency=1)
    )
    pair = Pair(dataset)
    for _ in range(3):
        pair.misses()
    assert pair.errors == []


@pytest.mark.parametrize("options", [{}, {"compression": "tiff_lzw"}])
def test_a_tiff_that_loading_turns_is_left_to_pillow(tmp_path, options):
    def write(path, seed):
        picture(seed, (24, 20)).convert("L").save(path, **turned(), **options)

    body = "image = Image.open(path)\nreturn image.copy(), image.size, image"
    pair = Pair(dataset_for(tmp_path, "tif", body, write))
    assert [pair.misses() for _ in range(3)] == [COUNT] * 3
