"""Comparing the kernels with the installed Pillow: on noise first, then on real images.

Any process. Neither is the proof, which is the tests' business. They catch an unusual build.
"""

import functools
import hashlib
from collections.abc import Callable, Iterable

import numpy as np
from PIL import Image

from stoker.compiler.graph import slots
from stoker.compiler.graph.nodes import Box, Node, Part, Stored, applied, from_pillow
from stoker.compiler.lazy.log import LOG

_REAL_IMAGES = 2
_compared = 0
_passed: dict[object, bool] = {}


@functools.cache
def noise() -> Image.Image:
    return Image.frombytes("RGB", (48, 40), hashlib.shake_128().digest(48 * 40 * 3))


def _is_right(node: Node, box: Box, part: Part) -> bool:
    return np.array_equal(applied(*part)[..., :3], box.of(from_pillow(node.by_pillow()))[..., :3])


def passes(name: str, trials: Callable[[Node], Iterable[Node]]) -> bool:
    """Whether a step may be put off. At its first use, `trials` applies it to noise."""
    if name not in _passed:
        LOG.one_offs += 1
        boxes = ((x, Box(3, 5, x.size[0] - 6, x.size[1] - 7)) for x in trials(Stored(noise())))
        _passed[name] = all(_is_right(node, box, node.part(box)) for node, box in boxes)
    if not _passed[name]:
        LOG.fault = f"{name} gives other pixels than the installed Pillow does"
    return _passed[name]


def rendered(node: Node) -> Part:
    global _compared
    if _compared < _REAL_IMAGES:
        _compared += 1
        LOG.one_offs += 1
        # On a copy, so that nothing gets into the cache before it has been compared.
        if not _is_right(trial := node.afresh(), node.whole, trial.part(node.whole)):
            LOG.fault = "an image has other pixels than the installed Pillow gives"
    if LOG.fault is not None:
        return from_pillow(node.by_pillow()), None
    slots.assign(node)
    return node.part(node.whole)
