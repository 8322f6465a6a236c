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

_REAL_IMAGES = 2
_verdicts: dict[str | int, str | None] = {}
"""A memo of the checks that this process has made, each with its fault if it found one."""


@functools.cache
def noise() -> Image.Image:
    return Image.frombytes("RGB", (48, 40), hashlib.shake_128().digest(48 * 40 * 3))


def _is_right(node: Node, box: Box, part: Part) -> bool:
    return np.array_equal(applied(*part)[..., :3], box.of(from_pillow(node.by_pillow()))[..., :3])


class KernelChecks:
    """Makes each check that this process has not made yet, and holds the first fault."""

    def __init__(self) -> None:
        self.count = 0
        self.fault = next(filter(None, [*_verdicts.values()]), None)
        """A difference from the installed Pillow. Nothing is deferred after one."""

    def _record(self, check: str | int, is_right: bool, fault: str) -> None:
        self.count += 1
        _verdicts[check] = None if is_right else f"{fault} than the installed Pillow gives"

    def passes(self, name: str, trials: Callable[[Node], Iterable[Node]]) -> bool:
        """Return whether a step may be deferred. At its first use, `trials` applies it to noise."""
        if name not in _verdicts:
            boxes = ((x, Box(3, 5, x.size[0] - 6, x.size[1] - 7)) for x in trials(Stored(noise())))
            is_right = all(_is_right(node, box, node.part(box)) for node, box in boxes)
            self._record(name, is_right, f"{name} gives other pixels")
        self.fault = self.fault or _verdicts[name]
        return self.fault is None

    def rendered(self, node: Node) -> Part:
        """Compute a whole image, and compare the first few in this process with Pillow's."""
        if _REAL_IMAGES and _REAL_IMAGES - 1 not in _verdicts:
            number = next((x for x in range(_REAL_IMAGES) if x not in _verdicts), 0)
            # A copy goes past the cache, so that nothing is stored before it has been compared.
            is_right = _is_right(trial := node.afresh(), node.whole, trial.part(node.whole))
            self._record(number, is_right, "an image has other pixels")
            self.fault = self.fault or _verdicts[number]
        if self.fault is not None:
            return from_pillow(node.by_pillow()), None
        slots.assign(node)
        return node.part(node.whole)
