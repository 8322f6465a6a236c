"""Drawing the box of a random resized crop as torchvision does, in half the calls of torch.

Any process.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from stoker.compiler.lowerings.pillow import are

Crop = tuple[int, int, int, int]
"""Top, left, height and width."""
_TRIES = 10
_agrees: dict[Any, bool] = {}
"""A memo of whether each of torchvision's functions has drawn what `_draw` does."""


@functools.lru_cache(64, typed=True)
def logarithms(_default_dtype: torch.dtype, *ratio: float) -> list[float]:
    return torch.tensor(ratio).log().tolist()


def is_range(bounds: Any) -> bool:
    return are(bounds, 2, {int, float}) and 1e-6 < bounds[0] <= bounds[1] < 1e6


def _draw(size: Any, scale: Any, ratio: Any, logs: Any, generator: Any = None) -> Crop:
    (full_width, full_height), cell = size, torch.empty(1)
    for _ in range(_TRIES):
        area = full_width * full_height * cell.uniform_(*scale, generator=generator).item()
        aspect = cell.uniform_(*logs, generator=generator).exp_().item()
        width, height = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if 0 < width <= full_width and 0 < height <= full_height:
            place = torch.empty(1, dtype=torch.int64)
            top = place.random_(0, full_height - height + 1, generator=generator).item()
            left = place.random_(0, full_width - width + 1, generator=generator).item()
            return int(top), int(left), height, width
    # The largest box of an allowed shape, in the middle.
    width = round(full_height * ratio[1]) if full_width / full_height > ratio[1] else full_width
    height = round(full_width / ratio[0]) if full_width / full_height < ratio[0] else full_height
    return (full_height - height) // 2, (full_width - width) // 2, height, width


def draw(
    function: Any, eagerly: Callable[[], Crop], size: Any, scale: Any, ratio: Any, logs: Any
) -> Crop:
    """Return the box that `eagerly` would draw with torchvision's function.

    The first time, both draw, from equal generators, and are compared.
    """
    if not _agrees.get(function, True):
        return eagerly()
    if function in _agrees:
        return _draw(size, scale, ratio, logs)
    generator = torch.Generator().set_state(torch.get_rng_state())
    ours, theirs = _draw(size, scale, ratio, logs, generator), eagerly()
    _agrees[function] = ours == theirs and torch.equal(generator.get_state(), torch.get_rng_state())
    return theirs
