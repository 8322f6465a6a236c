import numpy as np
import pytest
from kernels import harness

from stoker.kernels.pixels import native

each_version = pytest.mark.parametrize("version", native.VERSIONS)


@each_version
@pytest.mark.parametrize("check", [*harness.CHECKS, *harness.HOST_CHECKS])
def test_a_kernel_gives_what_the_library_does(check, version):
    rng = np.random.default_rng(1)
    for _ in range(300):
        check(native, version, rng)


def test_every_colour_comes_out_as_in_pillow():
    harness.check_every_colour(native, native.VERSIONS[-1], np.random.default_rng(1))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("damages", [False, True])
def test_a_region_of_a_jpeg_has_pillows_pixels(damages):
    rng, library = np.random.default_rng(1), harness.library_of(native)
    for _ in range(1000):
        harness.check_jpeg(native, library, rng, damages=damages)


PIXELS = np.zeros((4, 4, 4), np.uint8)
SAME = 4, 4, 0, 0, 0, 4


@pytest.mark.parametrize(
    ("kernel", "arguments", "message"),
    [
        ("apply", ("grey", PIXELS, PIXELS[:3].copy(), ()), "sizes differ"),
        ("apply", ("grey", PIXELS[:, ::2], PIXELS[:, :2].copy(), ()), "wrong shape"),
        ("apply", ("shift_hue", PIXELS, PIXELS.copy(), (256,)), "out of range"),
        ("apply", ("blur", PIXELS, PIXELS.copy(), (1, 1, np.nan)), "out of range"),
        ("apply", ("blur", PIXELS, PIXELS.copy(), (1, 1)), "no such"),
        ("resize", (PIXELS, PIXELS.copy(), 2, (9, 4, 0, 0, 0, 9), SAME, 0), "too small"),
        ("resize", (PIXELS, PIXELS.copy(), 2, (4, 4, 0, 1, 0, 4), SAME, 0), "no such"),
        ("lookup", (PIXELS[None], np.zeros((3, 256), "u1"), PIXELS[None].copy()), "differ"),
    ],
)
def test_arguments_that_do_not_fit_are_refused(kernel, arguments, message):
    with pytest.raises(ValueError, match=message):
        getattr(native, kernel)("portable", *arguments)
