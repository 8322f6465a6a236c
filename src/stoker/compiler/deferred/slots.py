"""An image's place in the cache. A record is its pixels, row by row, and nothing else.

Any process.
"""

import platform

import numpy as np
import PIL
from PIL import _imaging

from stoker.compiler.deferred.log import LOG
from stoker.compiler.deferred.nodes import Box, File, Node, Part, Step, applied
from stoker.kernels import pixels

VERSIONS = " ".join(
    [PIL.__version__, str(getattr(_imaging, "libjpeg_turbo_version", "")), platform.machine()]
)


def _bytes_of(node: Node) -> int:
    return node.size[0] * node.size[1] * node.channels


def assign(last: Node) -> None:
    """Have the best of its steps go through the cache."""
    if last.file is None or last.file.keeper is None:
        return
    chain = [last]
    while isinstance(step := chain[-1], Step):
        chain.append(step.source)
    if not any(node.through for node in chain):
        best = min((node for node in chain if node.is_fixed), key=_bytes_of)
        best.through = _through_cache


def _through_cache(node: Node, box: Box) -> Part:
    file = node.file
    assert isinstance(file, File) and file.keeper is not None
    source, keeper, cache = file.contents, file.keeper, file.keeper.cache
    key, row = source.key(f"{VERSIONS} {node.recipe()}"), node.size[0] * node.channels
    record = cache.get(key, box.top * row, (box.top + box.height) * row)
    if record is not None and len(record) == box.height * row:
        file.count(is_hit=True)
        keeper.trusts_links = True
        source.remember()
        rows = np.frombuffer(record, np.uint8).reshape(box.height, node.size[0], node.channels)
        return rows[:, box.left : box.left + box.width], None
    is_linked = source.data is None
    has_bytes = (is_linked or keeper.has_kept_bytes) and source.has_kept_bytes()
    file.count(is_hit=has_bytes)
    keeper.trusts_links &= has_bytes or not is_linked
    if keeper.prefers_bytes(_bytes_of(node)):
        if not has_bytes and cache.wants(len(source.contents())):
            source.keep_bytes()
            keeper.has_kept_bytes = True
    elif cache.wants(_bytes_of(node)):
        image = applied(*node.compute(node.whole))
        if LOG.fault is None and cache.put(
            key, [pixels.narrowed(image, node.channels).data.cast("B")]
        ):
            source.remember()
        return box.of(image), None
    return node.compute(box)
