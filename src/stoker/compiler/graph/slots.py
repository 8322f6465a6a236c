"""An image's place in the cache. A record is its pixels, row by row, and nothing else.

Any process.
"""

import platform

import numpy as np
import PIL
from PIL import _imaging

from stoker.compiler.graph.nodes import Box, File, Node, Part, Step, applied
from stoker.compiler.graph.sources import Cache
from stoker.kernels import pixels

VERSIONS = " ".join(
    [PIL.__version__, str(getattr(_imaging, "libjpeg_turbo_version", "")), platform.machine()]
)


def _bytes_of(node: Node) -> int:
    return node.size[0] * node.size[1] * node.channels


def assign(last: Node) -> None:
    """Have the smallest of an image's fixed steps go through the cache."""
    if last.file is None or last.file.keeper is None:
        return
    chain = [last]
    while isinstance(step := chain[-1], Step):
        chain.append(step.source)
    if not any(node.through for node in chain):
        best = min((node for node in chain if node.is_fixed), key=_bytes_of)
        best.through = _through_cache


def _site_of(node: Node) -> str:
    return " ".join(["steps", *(kind.__name__ for kind in node.kinds)])


def _varies(node: Node, cache: Cache, slot: str, recipe: str) -> bool:
    """Return whether these steps have ever differed for one file, or for files of one size."""
    assert node.file is not None
    site = _site_of(node)
    by_size = f"{site} {node.file.size} {node.file.recipe()} {node.depth}"
    if not cache.admits(site, by_size, recipe, is_strict=True):
        return True
    return not (cache.fill(by_size, recipe) and cache.admits(site, slot, recipe, is_strict=True))


def _through_cache(node: Node, box: Box) -> Part:
    file = node.file
    assert isinstance(file, File) and file.keeper is not None
    source, keeper, cache, recipe = file.contents, file.keeper, file.keeper.cache, node.recipe()
    key, row = source.key(f"{VERSIONS} {recipe}"), node.size[0] * node.channels
    file.views += 1
    record = cache.get(key, box.top * row, (box.top + box.height) * row)
    if record is not None and len(record) == box.height * row:
        file.count(is_hit=True)
        keeper.trusts_links = True
        source.remember()
        rows = np.frombuffer(record, np.uint8).reshape(box.height, node.size[0], node.channels)
        return rows[:, box.left : box.left + box.width], None
    slot = f"view {file.views} {file.passed_over} of {source.digest.hex()}"
    if isinstance(node, Step) and node.kinds and _varies(node, cache, slot, recipe):
        file.views, file.passed_over = file.views - 1, file.passed_over + 1
        assign(node.source)
        return node.compute(box)
    is_linked = source.data is None
    has_bytes = (is_linked or keeper.has_kept_bytes) and source.has_kept_bytes()
    file.count(is_hit=has_bytes)
    keeper.trusts_links &= has_bytes or not is_linked
    if keeper.prefers_bytes(_bytes_of(node)) and source.link is not None:
        keeper.has_kept_bytes |= not has_bytes and source.keep_bytes()
    elif source.wants(_bytes_of(node)) and (not node.kinds or cache.fill(slot, recipe)):
        image = applied(*node.compute(node.whole))
        parts = [pixels.narrowed(image, node.channels).data.cast("B")]
        if source.keep(key, parts, *[_site_of(node)] * bool(node.kinds)):
            source.remember()
        return box.of(image), None
    return node.compute(box)
