"""Checks each version of each kernel against the installed Pillow on seeded input, and times it.

    python tests/kernels/harness.py [--extension FILE | --emulated COMMAND] [--fuzz N] [--time]

It loads the extension by its path and imports no torch, so that it starts quickly under ASan.
"""

import argparse
import contextlib
import ctypes
import functools
import importlib.util
import io
import itertools
import shlex
import struct
import subprocess
import timeit
import zlib
from pathlib import Path

import numpy as np
import PIL
from PIL import Image, ImageEnhance, ImageFilter, _imaging

FILTERS = {"nearest": 0, "bilinear": 2, "bicubic": 3, "Lanczos": 1}
STEPS = {"grey": 0, "mirror": 0, "histogram": 0, "shift_hue": 1, "saturate": 2, "blend": 2}
STEPS |= {"blur": 3, "warp": 16, "convolve": 28}
IS_FUSED = (
    Image.blend(Image.new("L", (1, 1), 2), Image.new("L", (1, 1), 12), -0.1).tobytes() == b"\0"
)


def load(path=None):
    path = path or next((Path(__file__).parents[2] / "src/stoker/kernels").glob("_native*"))
    return importlib.util.module_from_spec(importlib.util.spec_from_file_location("_native", path))


class Emulated:
    """The extension's kernels, through `driver.c` in a process of another architecture."""

    def __init__(self, command):
        self._command = shlex.split(command)
        self.VERSIONS = self._run("versions", "-", [], b"").decode().split()

    def _run(self, kernel, version, numbers, data):
        command = [*self._command, kernel, version, *(repr(float(x)) for x in numbers)]
        return subprocess.run(command, input=data, stdout=subprocess.PIPE, check=True).stdout

    def _apply(self, kernel, version, source, target, *numbers, table=b""):
        numbers = *source.shape[1::-1], *target.shape[1::-1], *numbers
        out = self._run(kernel, version, numbers, source.tobytes() + table)
        target[...] = np.frombuffer(out, target.dtype).reshape(target.shape)

    def window(self, _method, axis, _count):
        return 0, axis[0]

    def resize(self, version, source, target, method, x, y, vertical_first):
        self._apply("resize", version, source, target, method, *x, *y, vertical_first)

    def apply(self, version, kernel, source, target, numbers):
        self._apply(kernel, version, source, target, *numbers, table=target.tobytes())

    def luma_sum(self, version, source):
        self._apply("luma_sum", version, source, target := np.empty((1, 2, 4), np.uint8))
        return int(target.reshape(-1).view(np.uint64)[0])

    def lookup(self, version, source, table, target):
        for image, channel in np.ndindex(source.shape[:2]):
            plane, out = source[image, channel], target[image, channel]
            if table.itemsize == 4:
                wide = np.repeat(plane[..., None], 4, 2)
                self._apply("lookup", version, wide, out, table=table[channel].tobytes())
            else:  # which all versions do by the same code
                out[...] = table[channel][plane]


def noise(rng, width, height):
    """Sometimes black and white, which overshoots most."""
    pixels = rng.integers(0, 256, (height, width, 4), np.uint8)
    return pixels if rng.random() < 0.7 else (pixels >> 7) * np.uint8(255)


def image_of(pixels):
    return Image.fromarray(pixels[..., :3].copy())


def assert_equal(got, expected, *case):
    assert np.array_equal(got[..., :3], np.asarray(expected)), case


def part_of(rng, length):
    start = int(rng.integers(length)) * int(rng.random() < 0.6)
    return start, length - start if rng.random() < 0.4 else int(rng.integers(length - start)) + 1


def is_vertical_first(old, new):
    shrinks = old[0] - new[0], old[1] - new[1]
    return int(PIL.__version__.split(".")[0]) >= 13 and shrinks[1] > max(0, 2 * shrinks[0])


def check_resize(native, version, rng):
    old, new = (tuple(rng.integers(1, rng.choice([6, 40, 100]), 2).tolist()) for _ in range(2))
    new = tuple(a if rng.random() < 0.1 else b for a, b in zip(old, new, strict=True))
    pixels, method = noise(rng, *old), int(rng.integers(4))
    (x, width), (y, height) = part_of(rng, new[0]), part_of(rng, new[1])
    box = (0, 0, *old)
    if method and rng.random() < 0.3:
        (a, b), (c, d) = part_of(rng, old[0]), part_of(rng, old[1])
        box = a + rng.choice([0, 0.3]), c, a + b, c + d - rng.choice([0, 0.1])
    left, right = native.window(method, (old[0], new[0], 0, x, *box[::2]), width)
    top, bottom = native.window(method, (old[1], new[1], 0, y, *box[1::2]), height)
    source, target = pixels[top:bottom, left:right].copy(), np.empty((height, width, 4), np.uint8)
    across, down = (old[0], new[0], left, x, *box[::2]), (old[1], new[1], top, y, *box[1::2])
    native.resize(version, source, target, method, across, down, is_vertical_first(old, new))
    expected = image_of(pixels).resize(new, method, box).crop((x, y, x + width, y + height))
    assert_equal(target, expected, version, method, across, down)


def with_hue_shifted(image, shift):
    hue, saturation, value = image.convert("HSV").split()
    hue = hue.point(lambda level: (level + shift) % 256)
    return Image.merge("HSV", (hue, saturation, value)).convert("RGB")


def applied(native, version, kernel, pixels, *numbers, target=None):
    target = np.empty_like(pixels) if target is None else target
    native.apply(version, kernel, pixels, target, numbers)
    return target


def check_colours(native, version, rng, pixels=None):
    pixels = noise(rng, *rng.integers(1, 70, 2)) if pixels is None else pixels
    image, apply = image_of(pixels), functools.partial(applied, native, version)
    factor, shift = float(rng.choice([0, 1, 1.1, rng.uniform(-1, 3)])), int(rng.integers(256))
    assert_equal(apply("grey", pixels), image.convert("L").convert("RGB"), version)
    assert native.luma_sum(version, pixels) == np.asarray(image.convert("L")).sum()
    expected = ImageEnhance.Color(image).enhance(factor)
    assert_equal(apply("saturate", pixels, IS_FUSED, factor), expected, version, factor)
    assert_equal(apply("shift_hue", pixels, shift), with_hue_shifted(image, shift), version, shift)


def check_bytes(native, version, rng):
    size = rng.integers(1, 70, 2)
    pixels, other = noise(rng, *size)[:: rng.choice([1, -1])], noise(rng, *size)
    image, apply = image_of(pixels), functools.partial(applied, native, version)
    factor = float(rng.choice([0, 1, 0.1, rng.uniform(-1, 3)]))
    expected = Image.blend(image_of(other), image, factor)
    assert_equal(apply("blend", pixels, IS_FUSED, factor, target=other), expected, version, factor)
    assert_equal(apply("mirror", pixels), image.transpose(Image.FLIP_LEFT_RIGHT), version)
    counts = apply("histogram", pixels, target=np.empty((3, 256, 4), np.uint8))
    assert counts.view(np.uint32).ravel().tolist() == image.histogram()


def check_remap(native, version, rng):
    pixels, table = noise(rng, *rng.integers(1, 40, 2)), rng.integers(0, 256, (3, 256), np.uint8)
    pixels, target = pixels[:, :: rng.choice([1, -1])], np.empty_like(pixels)
    source, out = (x.transpose(2, 0, 1)[None, :3] for x in (pixels, target))
    native.lookup(version, source, table, out)
    assert_equal(target, image_of(pixels).point(table.ravel().tolist()), version)


def check_repack(native, version, rng):
    pixels = noise(rng, *rng.integers(1, 40, 2))
    for channels in 1, 3:
        few, back = np.empty((*pixels.shape[:2], channels), np.uint8), np.empty_like(pixels)
        native.repack(version, pixels, few)
        native.repack(version, few, back)
        assert np.array_equal(few, pixels[..., :channels])
        assert (back[..., :3] == few).all()


def check_rearrange(native, version, rng):
    pixels = rng.integers(0, 256, (rng.integers(1, 5), rng.integers(16, 70), 3), np.uint8)
    view = pixels[tuple(slice(None, None, rng.choice([1, -1])) for _ in range(3))]
    planes = view.transpose(2, 0, 1)[None]
    for target in np.empty(planes.shape, "u1"), np.empty_like(pixels).transpose(2, 0, 1)[None]:
        native.rearrange(version, planes, target)
        assert np.array_equal(target, planes)


def check_png(native, _version, rng):
    width, height = (int(rng.integers(1, rng.choice([5, 40, 400]))) for _ in "xy")
    runs = rng.integers(0, 256, size := height * (width + 1), np.uint8)
    runs[rng.random(size) < rng.choice([0, 0, 0.97])] = 0  # as in a mask
    rows = runs.repeat(rng.choice([1, 1, 3, 300]))[:size].reshape(height, -1)
    rows[:, 0] = rng.integers(0, 5, height)
    target, stream = np.empty((height, width, 1), np.uint8), zlib.compress(rows.tobytes())
    assert native.png_unfilter(rows.tobytes(), target)
    assert target.tobytes() == Image.frombytes("L", (width, height), stream, "zip", "L").tobytes()
    for shape in (height + 1, width, 1), (height, width + 1, 1), (height, width, 3):
        assert not native.png_unfilter(rows.tobytes(), np.empty(shape, np.uint8))
    rows[-1, 0] = 5
    assert not native.png_unfilter(rows.tobytes(), target)


HOST_CHECKS = check_repack, check_rearrange, check_png
"""The checks of kernels that `driver.c` lacks."""


def check_filters(native, version, rng):
    """A Pillow that fuses products and sums may round otherwise, and then filters by itself."""
    pixels = noise(rng, rng.integers(1, rng.choice([8, 60, 300])), rng.integers(1, 30))
    image, apply = image_of(pixels), functools.partial(applied, native, version)
    radii = [float(rng.choice([0, 1, rng.integers(13), *rng.uniform(0, [2, 2, 12])])) for _ in "xy"]
    expected = image.filter(ImageFilter.BoxBlur(radii))
    assert_equal(apply("blur", pixels, False, *radii), expected, version, radii)
    if IS_FUSED:
        return
    expected = image.filter(ImageFilter.GaussianBlur(radii))
    assert_equal(apply("blur", pixels, True, *radii), expected, version, radii)
    side, offset = int(rng.choice([3, 5])), float(rng.choice([0, 128, rng.normal()]))
    weights = (rng.integers(-2, 6, 25) if rng.random() < 0.7 else rng.normal(size=25)).tolist()
    divisor = sum(weights[: side * side]) or 1
    expected = image.filter(ImageFilter.Kernel((side, side), weights[: side**2], divisor, offset))
    got = apply("convolve", pixels, side, divisor, offset, *weights)
    assert_equal(got, expected, version, side, weights)


def any_matrix(rng):
    """Shifts and shears along one axis, maps that land on pixels' edges, and any others."""
    a, b = rng.normal(0, 0.4), rng.normal(0, 10)
    free = (rng.normal(0, [0.5, 0.5, 9] * 2) + np.eye(2, 3).ravel()).tolist()
    matrices = [[1, a, 0, 0, 1, 0], [1, 0, 0, a, 1, 0], [1, 0, b, 0, 1, 0], [1, 0, 0, 0, 1, b]]
    matrices += [free, free, [round(2 * x) / 2 for x in free]]
    depth = rng.uniform(-0.002, 0.01, 2).tolist() if rng.random() < 0.2 else [0, 0]
    return *matrices[rng.integers(len(matrices))], *depth


def check_warp(native, version, rng):
    old, new = (
        (int(rng.integers(1, rng.choice([6, 60, 200]))), int(rng.integers(1, 40))) for _ in "ab"
    )
    pixels, matrix = noise(rng, *old), any_matrix(rng)
    method = int(rng.choice([0, 2, 3]))
    (x, width), (y, height) = part_of(rng, new[0]), part_of(rng, new[1])
    kind = Image.PERSPECTIVE if any(matrix[6:]) or not method else Image.AFFINE
    expected = image_of(pixels).transform(new, kind, matrix, method, fillcolor=(1, 2, 3))
    numbers, target = (method, 0x030201, *old, 0, 0, x, y, *matrix), noise(rng, width, height)
    applied(native, version, "warp", pixels, *numbers, target=target)
    if not IS_FUSED:
        assert_equal(target, expected.crop((x, y, x + width, y + height)), version, numbers)


def check_every_colour(native, version, rng):
    every = np.arange(1 << 24, dtype="<u4").view(np.uint8).reshape(4096, 4096, 4)
    check_colours(native, version, rng, every)


def scrambled(rng, array):
    """The same values, in memory of any order and direction."""
    order = rng.permutation(4) if rng.random() < 0.5 else np.arange(4)
    steps = tuple(slice(None, None, int(rng.choice([1, 1, -1]))) for _ in range(4))
    return array[steps].transpose(order).copy().transpose(np.argsort(order))[steps]


def check_lookup(native, version, rng):
    shape = *rng.integers(1, 4, 3), rng.integers(1, 200)
    shape = shape if rng.random() < 0.9 else (1, 3, 224, 224)
    source = scrambled(rng, rng.integers(0, 256, shape, np.uint8))
    table = rng.integers(0, 256, (shape[1], 256)).astype(rng.choice(["u1", "f2", "f4", "f4", "f8"]))
    spare = np.empty(np.prod(shape) + 64, table.dtype)
    aligned = spare[-spare.ctypes.data % 64 // table.itemsize :][: np.prod(shape)].reshape(shape)
    target = aligned if rng.random() < 0.3 else scrambled(rng, aligned)
    native.lookup(version, source, table, target)
    assert np.array_equal(target, table[np.arange(shape[1])[:, None, None], source]), version


CHECKS = [check_resize, check_colours, check_bytes, check_filters, check_warp, check_lookup]
CHECKS.append(check_remap)


def library_of(native):
    names = "std_error CreateDecompress mem_src read_header start_decompress crop_scanline"
    names += " skip_scanlines read_scanlines destroy_decompress"
    functions = (ctypes.CDLL(_imaging.__file__)[f"jpeg_{name}"] for name in names.split())
    table = struct.pack("9P", *(ctypes.cast(x, ctypes.c_void_p).value for x in functions))
    interface = int(_imaging.jpeglib_version.replace(".", ""))
    return native.jpeg_library(table, interface, {62: 632, 80: 656}[interface])


def jpeg_of(rng):
    image = image_of(noise(rng, *rng.integers(1, rng.choice([8, 40, 150]), 2)))
    options = {"quality": int(rng.integers(5, 101)), "subsampling": int(rng.integers(3))}
    options |= {"optimize": rng.random() < 0.3, "restart_marker_blocks": int(rng.choice([0, 0, 3]))}
    image.convert(rng.choice(["RGB", "RGB", "L"])).save(file := io.BytesIO(), "JPEG", **options)
    return file.getvalue(), image.size


def damaged(rng, file):
    file = bytearray(file)
    for _ in range(rng.integers(1, 4)):
        at = int(rng.integers(len(file)))
        file[at : at + rng.integers(3)] = rng.choice([rng.bytes(1), b"\xff", b"\xff\xd0", b"\x11"])
    return bytes(file)


def check_jpeg(native, library, rng, *, damages=False):
    """A file that is found sound never fails in Pillow, and a region has Pillow's pixels."""
    file, size = jpeg_of(rng)
    file = damaged(rng, file) if damages else file
    is_sound = native.jpeg_is_sound(library, file, *size)
    (left, width), (top, height) = part_of(rng, size[0]), part_of(rng, size[1])
    target = np.empty((height, width + native.SPARE_COLUMNS, 4), np.uint8)
    column = native.jpeg_decode(library, file, left, top, width, target)
    assert damages or (is_sound and column >= 0)
    if is_sound:
        try:
            image = Image.open(io.BytesIO(file))
        except OSError:
            return  # and so the file never gets as far as the decoder
        expected = image.convert("RGB").crop((left, top, left + width, top + height))
        if column >= 0:
            assert_equal(target[:, column : column + width], expected, size, left, top, file)


def fuzz(native, library, rng):
    """Arguments that are nearly right. Each call must be refused, or stay inside its arrays."""

    def number():
        return int(rng.choice([*range(-1, 12), *range(12), 40, 1 << 20, 2**31 - 1, -(2**31)]))

    def amounts(count):
        usual = [0, 0, 1, 2, 3, 3, 5, 12, 0.3, 1e-30, 11.99] * max(1, count // 3)
        return tuple(rng.choice([*usual, -1, -0.7, 1e9, -1e9, number(), np.nan], count).tolist())

    def array(*shape):
        shape = [x if rng.random() < 0.95 else int(rng.integers(5)) for x in shape]
        made = np.zeros(shape, np.uint8 if rng.random() < 0.9 else np.float32)
        return made[tuple(slice(None, None, int(rng.choice([1] * 12 + [-1, 2]))) for _ in shape)]

    version, size = rng.choice([*native.VERSIONS * 9, "other"]), rng.integers(1, 10, 2).tolist()
    source, target, method = array(*size, 4), array(*size, 4), int(rng.integers(-1, 5))
    axes = [
        (
            side,
            number(),
            *rng.integers(-1, 3, 2).tolist(),
            rng.choice([0, 0, 0.5, -1, np.nan]),
            rng.choice([side, side, 0.6, number()]),
        )
        for side in (number(), number())
    ]
    calls = [
        (native.window, method, axes[0], number()),
        (native.resize, version, source, target, method, *axes, number()),
        (native.luma_sum, version, source),
        (native.repack, version, source, array(*size, rng.integers(5))),
        (native.repack, version, array(*size, rng.integers(5)), target),
        *((native.apply, version, name, source, target, amounts(n)) for name, n in STEPS.items()),
        (native.apply, version, "warp", source, array(3, 150, 4), (method, *map(abs, amounts(15)))),
        (native.lookup, version, array(2, 3, *size), array(3, 256), array(2, 3, *size)),
        (native.rearrange, version, *(array(1, 2, 17, 3).transpose(0, 3, 1, 2) for _ in "ab")),
        (native.png_unfilter, rng.bytes(60), array(*size, 1)),
        (native.jpeg_decode, library, jpeg_of(rng)[0], number(), number(), number(), target),
        (native.jpeg_is_sound, library, jpeg_of(rng)[0][: abs(number())], number(), number()),
    ]
    for function, *arguments in calls:
        with contextlib.suppress(ValueError):
            function(*arguments)
    check_jpeg(native, library, rng, damages=True)
    check_png(native, version, rng)


def report_times(native):
    rng = np.random.default_rng(0)
    big, small = noise(rng, 500, 375), noise(rng, 224, 224)
    photo, crop, out = image_of(big), image_of(small), np.empty_like(small)
    table, planes = np.zeros((3, 256), "f4"), np.empty((1, 3, 224, 224), "f4")
    axes, rows = ((500, 224, 0, 0, 0, 500), (375, 224, 0, 0, 0, 375), False), {}
    for name, x in FILTERS.items():
        rows[f"resize, {name}"] = (
            lambda x=x: photo.resize((224, 224), x),
            lambda v, x=x: native.resize(v, big, out, x, *axes),
        )

    def add(name, theirs, kernel, *numbers, target=out):
        rows[name] = theirs, lambda v: native.apply(v, kernel, small, target, numbers)

    add("grey", lambda: crop.convert("L"), "grey")
    add("saturation", lambda: ImageEnhance.Color(crop).enhance(1.2), "saturate", IS_FUSED, 1.2)
    add("hue", lambda: with_hue_shifted(crop, 9), "shift_hue", 9)
    add("blend", functools.partial(Image.blend, crop, crop.copy(), 1.2), "blend", IS_FUSED, 1.2)
    add("histogram", crop.histogram, "histogram", target=np.empty((3, 256, 4), np.uint8))
    for x in 1, 2, 10:
        blur = functools.partial(crop.filter, ImageFilter.GaussianBlur(x))
        add(f"Gaussian blur, radius {x}", blur, "blur", True, x, x)
    for kind in ImageFilter.SMOOTH, ImageFilter.SMOOTH_MORE:
        (side, _), divisor, offset, weights = kind.filterargs
        numbers = side, divisor, offset, *weights, *[0] * (25 - side * side)
        add(f"filter, {side} x {side}", functools.partial(crop.filter, kind), "convolve", *numbers)
    warps = {"rotation": (0.9, 0.44, -38, -0.44, 0.9, 60), "shear": (1, 0.27, 0, 0, 1, 0)}
    for (name, matrix), x in itertools.product(warps.items(), ["nearest", "bilinear", "bicubic"]):
        theirs = functools.partial(crop.transform, crop.size, Image.AFFINE, matrix, FILTERS[x])
        add(f"{name}, {x}", theirs, "warp", FILTERS[x], 0, *crop.size, 0, 0, 0, 0, *matrix, 0, 0)
    rows["contrast's mean"] = (
        lambda: crop.convert("L").histogram(),
        lambda v: native.luma_sum(v, small),
    )
    rows["lookup to float planes"] = (
        lambda: [band.point(table[0].tolist(), "F") for band in crop.split()],
        lambda v: native.lookup(v, small.transpose(2, 0, 1)[None, :3], table, planes),
    )
    print(f"| Microseconds | Pillow {PIL.__version__} | {' | '.join(native.VERSIONS)} |")
    for name, (theirs, ours) in rows.items():
        steps = [theirs, *(lambda v=v, ours=ours: ours(v) for v in native.VERSIONS)]
        times = (min(timeit.repeat(step, number=1, repeat=50)) for step in steps)
        print(f"| {name} | {' | '.join(f'{x * 1e6:,.0f}' for x in times)} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--extension")
    parser.add_argument("--emulated")
    parser.add_argument("--cases", type=int, default=200)
    parser.add_argument("--fuzz", type=int, default=0)
    parser.add_argument("--quick", action="store_true", help="do not try every colour")
    parser.add_argument("--time", action="store_true")
    args = parser.parse_args()
    native = Emulated(args.emulated) if args.emulated else load(args.extension)
    rng = np.random.default_rng(0)
    for version in native.VERSIONS[bool(args.emulated) :]:
        for check in [*CHECKS, *HOST_CHECKS * (not args.emulated)] * args.cases:
            check(native, version, rng)
        if not args.quick:
            check_every_colour(native, version, rng)
        print(f"{version}: equal to Pillow {PIL.__version__}")
    for _ in range(args.fuzz):
        check_jpeg(native, library := library_of(native), rng)
        fuzz(native, library, rng)
    if args.time:
        report_times(native)


if __name__ == "__main__":
    main()
