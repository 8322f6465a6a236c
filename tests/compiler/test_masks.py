"""PNG files of one byte a pixel, which a kernel decodes, and images that become arrays."""

import numpy as np
import pytest
from deferring import Pair, compare, mask_files, reading, write_photos

pytestmark = pytest.mark.filterwarnings("ignore::ResourceWarning")
USES = [
    "np.array(image)",
    "np.array(image, dtype=np.int64)",
    "np.asarray(image.resize((50, 40), 0))",
    "np.asarray(image.convert('RGB').crop((3, 4, 90, 80)))",
    "np.asarray(image).flags.writeable, image, image.copy()",
    "image.resize((30, 20)), image.getpalette(), image.transpose(0)",
]


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("mode", ["L", "P"])
def test_a_mask_has_pillows_pixels_and_errors(tmp_path, mode, use):
    dataset = reading(mask_files(tmp_path, mode), f"image = Image.open(path)\nreturn {use}")
    assert compare(dataset, 1, fails=True, collate_fn=list) >= 3


def test_a_transparency_that_is_set_after_loading_reaches_the_palette(tmp_path):
    body = """
image = Image.open(path)
labels = np.array(image)
image.info["transparency"] = 1
return labels, image.convert("RGBA"), image.getpalette(None)
"""
    assert compare(reading(mask_files(tmp_path, "P")[:3], body), 1, collate_fn=list) >= 3


def test_the_users_own_file_is_read_only_as_far_as_pillow_reads_it(tmp_path):
    body = "with open(path, 'rb') as file:\n return np.array(Image.open(file)), file.read()"
    compare(reading(mask_files(tmp_path)[:3], body), 1, collate_fn=list)


@pytest.mark.usefixtures("keeps_all")
@pytest.mark.parametrize("mode", ["L", "P"])
def test_a_mask_is_cached(tmp_path, mode):
    body = "np.array(Image.open(path).resize((50, 40), 0))"
    pair = Pair(reading(mask_files(tmp_path, mode)[:3], body))
    assert [pair.misses(), pair.misses(), pair.errors] == [3, 0, []]


@pytest.mark.parametrize(
    "use",
    [
        "x = np.asarray(image)\nreturn x, x.flags.writeable, type(x.base), x.strides, image",
        "return np.array(image, np.float32) / 255, np.asarray(image, order='F').strides",
        "return torch.from_numpy(np.asarray(image).copy()), image.rotate(9)",
    ],
)
def test_an_array_of_an_image_is_as_numpy_makes_it(tmp_path, use):
    body = f"image = Image.open(path).resize((31, 20))\n{use}"
    assert compare(reading(write_photos(tmp_path), body), collate_fn=list) > 8


@pytest.mark.usefixtures("small_arrays_count")
@pytest.mark.parametrize("copy", ["view.copy()", "np.ascontiguousarray(view)"])
@pytest.mark.parametrize(
    ("view", "is_quick"),
    [
        ("x[:, ::-1]", True),
        ("x[::-1, 2:, ::-1]", True),
        ("x[:, ::-1].transpose(2, 0, 1)[::-1]", True),
        ("x", False),
        ("x[:, ::2]", False),
        ("x[:, :9, ::-1]", False),
        ("x.transpose(2, 1, 0)", False),
    ],
)
def test_a_flipped_or_transposed_image_is_copied(tmp_path, view, is_quick, copy):
    np.save(path := tmp_path / "x.npy", np.random.default_rng(0).integers(0, 256, (7, 37, 3), "u1"))
    body = f"x = np.load(path)\nview = {view}\ny = {copy}\n"
    body += "return y, y.strides, y is view, y.flags.owndata"
    assert compare(reading([path] * 4, body), collate_fn=list) == 4 * is_quick
