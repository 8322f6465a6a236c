"""Computing the value of a node that starts from an image, with the kernels. Any process."""

import functools
import hashlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from PIL import Image

from stoker.compiler.graph import image_cache, images
from stoker.compiler.graph.checks import KernelChecks
from stoker.compiler.graph.images import Box, Region, applied, from_pillow, region_of, whole
from stoker.compiler.graph.keeping import Keeper
from stoker.compiler.graph.nodes import Memo, Node, Primitive
from stoker.kernels import pixels

_SPOT_CHECKS: tuple[str, ...] = "the first image", "the second image"


class RenderContext(Protocol):
    checks: KernelChecks
    keeper: Keeper | None


@dataclass(frozen=True)
class ToArray(Primitive):
    """Copies an RGB image to an array of rows, columns and channels."""

    def apply(self, _node: Node, *inputs: Any) -> Any:
        return np.array(inputs[0])


@functools.cache
def noise() -> Image.Image:
    return Image.frombytes("RGB", (48, 40), hashlib.shake_128().digest(48 * 40 * 3))


def _is_right(node: Node, box: Box) -> bool:
    expected = box.of(from_pillow(node.by_library()))
    return np.array_equal(images.read(node, box)[..., :3], expected[..., :3])


def is_right_on_noise(trials: Callable[[Node], Iterable[Node]]) -> bool:
    """Return whether the kernels agree with Pillow on the nodes that `trials` makes of noise."""
    nodes = trials(images.stored(noise()))
    return all(_is_right(x, Box(3, 5, x.spec.shape[0] - 6, x.spec.shape[1] - 7)) for x in nodes)


def _uncached_copy(node: Node) -> Node:
    return node._replace(inputs=tuple(map(_uncached_copy, node.inputs)), memo=Memo())


def pixels_of(node: Node, context: RenderContext) -> Region:
    """Compute a whole image. The first few in a process are compared with Pillow's."""
    checks = context.checks
    for name in _SPOT_CHECKS:
        if not checks.is_made(name):
            # The comparison is made on a copy, so that nothing is stored before it has passed.
            checks.passes(name, lambda x: _is_right(x, whole(x)), _uncached_copy(node))
            break
    if checks.fault is not None:
        return from_pillow(node.by_library()), None
    if context.keeper is not None:
        image_cache.choose_step(node, context.keeper)
    return region_of(node, whole(node))


def _is_cheap_in_pillow(node: Node) -> bool:
    """Return whether Pillow has no more work to do for a step than the kernel has."""
    is_shared = node.memo.users > 1 or node.memo.was_read
    is_nearest = type(node.primitive) is images.Resized and not node.primitive.method
    is_cheap = type(node.primitive) in (images.Jpeg, images.Decoded, images.Converted)
    return (is_cheap or (is_nearest and node.spec.dtype == "L")) and not is_shared


def value_of(node: Node, context: RenderContext) -> Any:
    """Compute an image, or the array of one."""
    if node.spec.kind is Image.Image:
        is_cached = context.keeper is not None and node.source is not None
        if not is_cached and all(map(_is_cheap_in_pillow, node.chain())):
            return node.by_library()
        return images.to_pillow(applied(*pixels_of(node, context)), node.spec.dtype)
    return pixels.repacked(applied(*pixels_of(node.inputs[0], context)), 3)


Patch = tuple[tuple[Any, ...], pixels.Array]
"""An index of slices into a tensor, and the values that were assigned to it, as integers."""


def write(
    node: Node, table: bytes, patches: Iterable[Patch], target: pixels.Array, context: RenderContext
) -> None:
    """Render an image's channels through 256 values each, into integers of those values' size."""
    values = np.frombuffer(table, target.dtype).reshape(-1, 256)
    image, before = pixels_of(node, context)
    values = values if before is None else images.composed(before, values)
    pixels.lookup(pixels.planes_of(image, len(values)), values, target[None])
    for index, patch in patches:
        target[index] = patch


def held_bytes(node: Node) -> int:
    """Return how much memory a node holds on to, in the files or the pixels that it starts from."""
    while len(node.inputs) == 1:
        node = node.inputs[0]
    if node.inputs:
        return sum(map(held_bytes, node.inputs))
    width, height = node.spec.shape
    image: int = 0 if type(node.primitive) is images.Jpeg else 4 * width * height
    return image + (0 if node.source is None else node.source.held_bytes)
