"""Files as they are found in real folders give what Pillow gives, at the same batch."""

import io
import struct
import zlib

import numpy as np
import pytest
from deferring import always_deferring, compare, encoded, outcomes, picture, png_chunk, reading
from PIL import Image, ImageFile

import stoker
from stoker.compiler.lowerings import jpeg_headers

pytestmark = pytest.mark.filterwarnings("ignore::ResourceWarning")
TOP = "np.array(Image.open(path).convert('RGB').crop((0, 0, 20, 9)).resize((8, 8))), i"
UPRIGHT = "ImageOps.exif_transpose(Image.open(path)).convert('RGB').resize((9, 8))"


def rotated(image, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return encoded(image, exif=exif)


def resampled(file, luma):
    """The same scan under another frame header, so it decodes to nonsense, or not at all."""
    at = file.index(b"\xff\xc0") + 11
    return file[:at] + bytes([luma]) + file[at + 1 :]


def interlaced():
    """A grey PNG of 2 x 2 pixels, in three passes."""
    header, rows = struct.pack(">IIBBBBB", 2, 2, 8, 0, 0, 0, 1), b"\0\x10\0\x50\0\x90\xd0"
    parts = (b"IHDR", header), (b"IDAT", zlib.compress(rows)), (b"IEND", b"")
    return b"\x89PNG\r\n\x1a\n" + b"".join(png_chunk(*part) for part in parts)


def dirty_files():
    image = picture(0, (96, 120))
    whole, restarts = encoded(image, quality=95), encoded(image, restart_marker_rows=1)
    late, rng = len(whole) * 9 // 10, np.random.default_rng(0)
    yield from (whole, restarts, encoded(image, progressive=True))
    yield from (encoded(image.convert(mode)) for mode in ("L", "CMYK"))
    yield from (encoded(image.convert(mode), "PNG") for mode in ("RGB", "P", "RGBA", "LA", "1"))
    yield encoded(image.convert("P"), "PNG", transparency=bytes(range(200)))
    yield encoded(image, "PNG", transparency=(1, 2, 3))
    yield encoded(Image.fromarray(rng.integers(0, 65536, (30, 30), np.uint16)), "PNG")
    yield encoded(image, "MPO", save_all=True, append_images=[picture(1)])
    yield from (encoded(image, kind) for kind in ("GIF", "BMP", "TIFF"))
    yield from (rotated(image, orientation) for orientation in range(1, 9))
    yield from (encoded(picture(2, size)) for size in ((1, 1), (1, 50), (50, 1), (3, 2)))
    yield from (resampled(whole, luma) for luma in (0x11, 0x12, 0x21, 0x41, 0x31, 0x44, 0))
    yield from (b"", b"not an image", whole[:3], whole[:200], whole[:late], whole[:-2], whole[:-1])
    yield from (whole + b"trailing", whole[:late] + b"\xff\xd9", whole[:2] + b"junk" + whole[2:])
    yield encoded(image, "PNG")[:-200]
    yield from (encoded(image, "PNG")[:-cut] for cut in (4, 12, 17))
    yield from (interlaced(), encoded(picture(3, (200, 200)), "PNG"))  # the last has two chunks
    for junk in (
        b"\xff\xd8",
        b"\xff\xc0",
        b"\xff\xda",
        b"\xff\xd3",
        b"\xff\xff",
        b"\xff\x02",
        b"\0" * 99,
    ):
        for file, at in (whole, late), (whole, 700), (restarts, 900):
            yield file[:at] + junk + file[at:]
    for at in rng.integers(2, 700, 40):
        yield whole[:at] + rng.bytes(1) + whole[at + 1 :]


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dirty")
    for at, file in enumerate(dirty_files()):
        (folder / f"{at:03}.jpg").write_bytes(file)
    return sorted(folder.iterdir())


@pytest.fixture(autouse=True)
def _small_limit(monkeypatch):
    """A damaged header can claim any size."""
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1_000_000)


@pytest.mark.parametrize("truncated", [False, True])
@pytest.mark.parametrize("body", [TOP, UPRIGHT, "Image.open(path).resize((30, 20))"])
def test_each_file_gives_the_same_pixels_warning_or_error(paths, body, truncated, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", truncated)
    assert compare(reading(paths, body), 1, collate_fn=list, fails=True)


@pytest.mark.parametrize("truncated", [False, True])
def test_each_file_gives_the_same_from_the_cache(paths, truncated, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", truncated)
    dataset = reading(paths, "Image.open(path).convert('RGB').resize((30, 20))")
    expected = outcomes(stoker.DataLoader(dataset, collate_fn=list, compile=False))
    with stoker.DataLoader(dataset, collate_fn=list, cache_bytes="50MB") as loader:
        for _ in range(2):
            assert [x == y for x, y in zip(outcomes(loader), expected, strict=True)].count(
                False
            ) == 0


@pytest.mark.parametrize("limit", [100, 3000, 10_000, None])
def test_the_pixel_limit_holds(paths, limit, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", limit)
    compare(reading(paths[:30], TOP), 1, fails=limit in (100, 3000))


def test_the_users_handler_catches_a_file_that_is_damaged_below_the_crop(paths):
    body = f"try:\n  return {TOP}\nexcept Exception as error:\n  return type(error)"
    assert compare(reading(paths, body), 4, collate_fn=list)


@pytest.mark.filterwarnings("ignore")
def test_the_same_files_are_skipped(paths):
    def kept(**options):
        dataset = reading(paths + paths[:1] * 2000, TOP)
        loader = stoker.DataLoader(dataset, 64, on_error="skip", **options)
        return [(images.tolist(), indices.tolist()) for images, indices in loader]

    with always_deferring():
        got = kept()
    assert got == kept(compile=False)
    assert 2000 < sum(len(indices) for _, indices in got) < len(paths) + 2000


@pytest.mark.parametrize(
    "given", ["path", "path, mode='r'", "open(path, 'rb')", "io.BytesIO(path.read_bytes())"]
)
@pytest.mark.parametrize("use", ["x.resize((9, 9))", "x.quantization, x.filename, x.fp.tell(), x"])
def test_a_header_like_an_earlier_one_gives_what_pillow_reads_in_it(tmp_path, given, use):
    files = [encoded(picture(at), optimize=at % 2) for at in range(4)]
    files += [encoded(picture(4), dpi=(9, 9)), encoded(picture(5), comment="a")] * 2
    size, tables = files[0].index(b"\xff\xc0") + 5, files[0].index(b"\xff\xc4") + 2
    for at, part in (size, bytes(2)), (size, b"\xff" * 4), (tables, bytes(2)), (tables + 3, b"x"):
        files.append(files[0][:at] + part + files[0][at + len(part) :])
    paths = [tmp_path / f"{at}.jpg" for at in range(len(files) + 1)]
    for path, file in zip(paths, [*files, files[0][:-99]], strict=True):
        path.write_bytes(file)
    dataset = reading(paths, f"x = Image.open({given})\nreturn x.size, x.mode, dict(x.info), {use}")
    compare(dataset, 1, collate_fn=list, fails=True)
    assert (
        jpeg_headers.head_of(io.BytesIO(encoded(picture(9)))).recognised().size == picture(9).size
    )


def test_a_replacement_for_open_is_used(tmp_path, monkeypatch):
    paths, real = [str(tmp_path / f"{at}.jpg") for at in range(3)], open
    for at, path in enumerate(paths):
        picture(at).save(path)
    dataset = reading(paths, "Image.open(path).resize((9, 9))")
    monkeypatch.setattr(
        "builtins.open", lambda x, *y, **z: real(paths[0] if x in paths else x, *y, **z)
    )
    assert compare(dataset, collate_fn=list)
