"""Reading an image through the cache. A record is its pixels, row by row. Any process."""

import functools

import numpy as np
from PIL import Image

from stoker.compiler.graph.images import Box, Converted, Decoded, Region, applied, compute, whole
from stoker.compiler.graph.keeping import Keeper, Steps
from stoker.compiler.graph.nodes import Node
from stoker.kernels import pixels


def _bytes_of(node: Node) -> int:
    return node.spec.shape[0] * node.spec.shape[1] * node.spec.channels  # type: ignore[no-any-return]


def steps_of(node: Node) -> Steps:
    """Return the names of a node's steps, but for conversions, which only some files need."""
    kinds = [type(x.primitive) for x in node.chain()[-2::-1]]
    return tuple([kind.__name__ for kind in kinds if kind is not Converted])


def choose_step(last: Node, keeper: Keeper) -> None:
    """Have the smallest of the steps before an image's first draw go through the cache."""
    if last.source is None:  # it may be made of several images, each from a file
        for node in last.inputs:
            choose_step(node, keeper)
        return
    chain = last.chain()
    if any(node.memo.through_cache for node in chain):
        return
    best, best_steps, steps = chain.pop(), Steps(), Steps()
    for node in reversed(chain):
        if (kind := type(node.primitive)) is not Converted:
            steps += (kind.__name__,)
        if not keeper.is_fixed(steps):
            break
        if _bytes_of(node) <= _bytes_of(best):
            best, best_steps = node, steps
    best.memo.through_cache = functools.partial(_through_cache, keeper, best_steps)


def _varies(node: Node, keeper: Keeper, site: str, slot: str, recipe: str) -> bool:
    """Return whether these steps have ever differed for one file, or for files of one size."""
    first, cache = node.chain()[-1], keeper.cache
    by_size = f"{site} {first.spec.shape} {first.recipe()} {node.depth}"
    if keeper.last_admitted != (by_size, recipe):
        if not (
            cache.admits(site, by_size, recipe, is_strict=True) and cache.fill(by_size, recipe)
        ):
            return True
        keeper.last_admitted = by_size, recipe
    return not cache.admits(site, slot, recipe, is_strict=True)


def _through_cache(keeper: Keeper, steps: Steps, node: Node, box: Box) -> Region:
    source, cache, recipe = node.source, keeper.cache, node.recipe()
    assert source is not None
    key, width, channels = source.key(recipe), node.spec.shape[0], node.spec.channels
    source.views += 1
    record = cache.get(key, box.top * width * channels, (box.top + box.height) * width * channels)
    if record is not None and len(record) == box.height * width * channels:
        source.count(is_hit=True)
        keeper.trusts_links = True
        source.remember()
        rows = np.frombuffer(record, np.uint8).reshape(box.height, width, channels)
        return rows[:, box.left : box.left + box.width], None
    site = " ".join(["steps", *steps])
    slot = f"view {source.views} {source.varying_steps} of {source.digest.hex()}"
    if steps and _varies(node, keeper, site, slot, recipe):
        source.views, source.varying_steps = source.views - 1, source.varying_steps + 1
        choose_step(node.inputs[0], keeper)
        return compute(node, box)
    is_linked = source.data is None
    has_bytes = (is_linked or keeper.has_kept_bytes) and source.has_kept_bytes()
    source.count(is_hit=has_bytes)
    keeper.trusts_links &= has_bytes or not is_linked
    if keeper.prefers_bytes(_bytes_of(node)) and source.link is not None:
        keeper.has_kept_bytes |= not has_bytes and source.keep_bytes()
    elif source.wants(_bytes_of(node)) and (not steps or cache.fill(slot, recipe)):
        image = applied(*compute(node, whole(node)))
        parts = [pixels.repacked(image, channels).data.cast("B")]
        if source.keep(key, parts, *[site] * bool(steps)):
            source.remember()
        return box.of(image), None
    return compute(node, box)


def decoded(node: Node) -> Image.Image:
    """Return the image of a `Decoded` node in any mode. Its record is Pillow's raw bytes."""
    source, primitive = node.source, node.primitive
    assert source is not None and isinstance(primitive, Decoded)
    if source.cache is None:
        return primitive.image or primitive.apply(node)
    record = source.cache.get(key := source.key(f"{node.recipe()} raw"))
    source.count(is_hit=record is not None)
    if record is not None:
        source.remember()
        return Image.frombytes(primitive.mode, node.spec.shape, bytes(record))
    image = primitive.image or primitive.apply(node)
    if source.wants(len(raw := image.tobytes())) and source.keep(key, [raw]):
        source.remember()
    return image
