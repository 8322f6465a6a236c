"""The entries for scikit-image, which imports each of its modules at first use. Any process."""

import sys
from typing import Any

from stoker.compiler.lazy.readers import ending_in
from stoker.compiler.libraries.common import PICTURES, installed
from stoker.compiler.memo.settings import add_versions
from stoker.compiler.registry import Guard, Only, define_later, reads_file


class _UsualPlugin(Guard):
    """Fails after `skimage.io.use_plugin` has chosen another reader than imageio."""

    def holds(self) -> bool:
        store = getattr(sys.modules.get("skimage.io.manage_plugins"), "plugin_store", None)
        return store is None or [name for name, _ in store["imread"][:1]] == ["imageio"]


def _define(module: str, names: str, examples: str, count: int = 9, **details: Any) -> None:
    """Add functions that take so many arguments before their output."""
    details.setdefault("requires", (Only("output", None), Only("in_place", None)))
    define_later(f"skimage.{module}", names, examples=examples, max_arguments=count, **details)


add_versions("skimage", lambda: installed("scipy imageio pillow"))
_READER: dict[str, Any] = {"effect": reads_file(0), "lower": ending_in(PICTURES)}
_READER |= {"guard": _UsualPlugin([]), "requires": (Only("plugin", None),)}
_define("io._io", "imread", "image_file", 2, **_READER)

_COLOURS = "rgb2gray rgb2lab rgb2hsv rgb2hed rgb2ycbcr rgb2yuv rgb2xyz hsv2rgb ycbcr2rgb hed2rgb"
_define("color.colorconv", f"{_COLOURS} lab2rgb gray2rgb", "pixels / 255")
_define("color.colorconv", "rgba2rgb", "x[None] / 9")
_define("util.dtype", "img_as_float img_as_float32 img_as_float64 img_as_ubyte img_as_uint", "grey")
_define("transform._warps", "resize downscale_local_mean resize_local_mean", "x, (i, i)")
_define("transform._warps", "rescale rotate", "x, i")
_define("exposure.exposure", "rescale_intensity equalize_hist adjust_gamma adjust_log", "x")
_define("exposure._adapthist", "equalize_adapthist", "grey, i")
_define("exposure.histogram_matching", "match_histograms", "x, y")
_define("filters._gaussian", "gaussian", "x", 2)
_define("filters._median", "median", "grey", 2)
_define("filters._unsharp_mask", "unsharp_mask", "x")
_define("filters.edges", "sobel scharr prewitt laplace", "x")
_define("filters.ridges", "frangi sato", "x, [1]")
_define("filters.thresholding", "threshold_otsu threshold_local threshold_sauvola", "grey")
_define("morphology.gray", "erosion dilation opening closing", "grey", 2)
_BINARY = "binary_erosion binary_dilation binary_opening binary_closing"
_define("morphology.binary", _BINARY, "", 2)  # an example would warn that they are deprecated
_define("morphology.misc", "remove_small_objects remove_small_holes", "grey > 1", 3)
_define("morphology._skeletonize", "skeletonize thin", "grey > 1")
_define("morphology.footprints", "disk ball diamond", "i")
_define("measure._label", "label", "grey")
_define("measure._find_contours", "find_contours", "x")
_define("measure.block", "block_reduce", "x, i")
_define("segmentation.boundaries", "find_boundaries", "grey")
_define("segmentation.slic_superpixels", "slic", "pixels, i")
_define("feature._canny", "canny", "x")
_define("feature.texture", "local_binary_pattern", "grey, 8, 1")
_define("transform.radon_transform", "radon", "grey, circle=False")
_define("feature._hog", "hog", "grey, cells_per_block=(1, 1)")
_define("draw.draw", "polygon", "x[0], y[0]")
_define("draw._polygon2mask", "polygon2mask", "(4, 4), x[:, :2]")
