"""Pillow's images as records, and as arguments of traced calls. Any process."""

import copy
import functools
from typing import Any

import numpy as np
from PIL import Image, ImageFile, ImagePalette
from PIL.TiffImagePlugin import IFDRational

from stoker.compiler.graph import rendering
from stoker.compiler.graph.nodes import Node
from stoker.compiler.lazy.run import LazyRun
from stoker.compiler.lowerings import images
from stoker.compiler.lowerings.arrays import LazyArray, is_image_array
from stoker.compiler.lowerings.opened import Opened, OpenedPng
from stoker.compiler.memo import arguments, records, results
from stoker.compiler.memo.arguments import Inputs
from stoker.compiler.memo.calls import Frozen
from stoker.compiler.memo.settings import add_setting
from stoker.compiler.registry import OPS

_USUAL = vars(Image.new("L", (1, 1))).keys()
_array = np.array


def _to_plain(image: Image.Image) -> Any:
    if not vars(image).keys() <= {*_USUAL, "_exif"} or vars(image).get("_exif") or image.readonly:
        raise ValueError("it has more state than its pixels")
    palette: Any = image.palette
    if palette is not None:
        if palette.dirty or palette.rawmode or type(palette.palette) is not bytes:
            raise ValueError("its palette is not settled")
        core = image.im.getpalettemode()
        palette = palette.mode, palette.palette, core, image.im.getpalette(core, core)
    return image.mode, image.size, image.info, palette, image.tobytes()


def _from_plain(plain: Any) -> Image.Image:
    mode, size, info, palette, pixels = plain
    image: Any = Image.frombytes(mode, size, pixels)
    image.info = info
    if palette is not None:
        image.palette = ImagePalette.ImagePalette(*palette[:2])
        image.putpalette(palette[3], palette[2])
        image.load()
        image.palette = ImagePalette.ImagePalette(*palette[:2])
    return image  # type: ignore[no-any-return]


def _rendered(run: LazyRun, node: Node, info: Any) -> Image.Image:
    """Render a private copy. The cache of images is read but not filled, as a result will be."""
    source, keeper = node.source, run.keeper
    assert source is not None and keeper is not None
    before, source.may_be_kept = (source.may_be_kept, keeper.trusts_links), False
    try:
        image: Image.Image = rendering.value_of(node, run)
    finally:
        source.may_be_kept, keeper.trusts_links = before
    image.info = copy.deepcopy(info)
    return image


def _freeze_image(image: Any, inputs: Inputs) -> Frozen | None:
    if not inputs.takes_images or (node := images.node_of(image)) is None or node.source is None:
        return None
    info, (frozen,), _ = Inputs(takes_images=False, max_bytes=0).freeze_all([image.info], {})
    recipe = node.recipe()
    render = functools.partial(_rendered, image.run, node, frozen)
    return Frozen(f"image({node.source.key(recipe):x} {info})", recipe, render, render, node.source)


def _freeze_png(png: OpenedPng, inputs: Inputs) -> Frozen | None:
    if not inputs.takes_images or (node := png.load()) is None or node.source is None:
        return None
    if "transparency" in png.info:
        return None
    info, (frozen,), _ = Inputs(takes_images=False, max_bytes=0).freeze_all([png.info], {})
    palette, recipe = copy.deepcopy(png.parsed.palette), node.recipe()

    def decoded() -> Image.Image:
        image = node.primitive.apply(node)
        image.palette, image.info = copy.deepcopy((palette, frozen))
        return image  # type: ignore[no-any-return]

    return Frozen(
        f"image({node.source.key(recipe):x} {info})", recipe, decoded, decoded, node.source
    )


def _track_array(array: LazyArray, _inputs: Inputs) -> Any:
    """Turn a deferred `np.array(image)` into a traced call, so that it can have views."""
    if is_image_array(array) and not array.is_shared and (tracer := array.run.tracer) is not None:
        image = images.LazyImage(array.run, array.node.inputs[0], {})
        if (prepared := tracer.call(OPS[id(_array)], (image,), {})) is not None:
            array.adopt(prepared())
    return array.value if array.base is None else array.base


def _spans(image: Image.Image) -> list[range] | None:
    """Return an address that stands for the pixels, unless those are another object's memory."""
    return None if image.readonly else [range(id(image.im), id(image.im) + 1)]


def register() -> None:
    results.SPANS[Image.Image] = _spans
    for owner, name in (ImageFile, "LOAD_TRUNCATED_IMAGES"), (Image, "MAX_IMAGE_PIXELS"):
        add_setting(
            functools.partial(getattr, owner, name), functools.partial(setattr, owner, name)
        )
    records.add_format(
        IFDRational, "rational 1", lambda x: (x.numerator, x.denominator), lambda x: IFDRational(*x)
    )
    records.add_format(Image.Image, "image 1", _to_plain, _from_plain)
    arguments.COPIED_KINDS.add(Image.Image)
    arguments.FREEZERS[OpenedPng] = _freeze_png
    arguments.FREEZERS.update(
        {images.LazyImage: _freeze_image, Opened: _freeze_image, LazyArray: _track_array}
    )
