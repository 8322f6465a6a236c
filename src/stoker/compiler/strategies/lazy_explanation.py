"""How `explain()` describes the fusing of image steps. Runs in the trainer."""

import dataclasses
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from stoker.compiler.analysis import hints_of
from stoker.compiler.explain import Explanation, Obstacle
from stoker.compiler.registry import FAILED_LIBRARIES, lowerings_hold
from stoker.kernels import pixels

_NO_EXTENSION = Obstacle(
    "stoker was installed without its C extension, so image files take about twice as long",
    "install a C compiler and Python's headers, and then stoker again",
)


def _library_limits(steps: list[str]) -> Iterator[Obstacle]:
    for library, error in FAILED_LIBRARIES.items():
        yield Obstacle(f"this version of {library} is not supported ({error})", "upgrade stoker")
    if "PIL.Image" in FAILED_LIBRARIES:
        return
    from stoker.compiler.lowerings import opened, pillow

    if "open" in steps and opened.decoder() is None:
        reason = "files are decoded whole, since this Pillow's libjpeg-turbo cannot be reached"
        yield Obstacle(reason, "on Linux and macOS, install Pillow's own wheel")
    if not pillow.RESIZES:
        yield Obstacle("this Pillow is not known, so it resizes by itself", "upgrade stoker")


def _materialised_at(file: str, line: int, owner: str) -> Obstacle:
    where = f", in {owner}," if owner else ""
    return Obstacle(
        f"this line{where} needs the image's pixels, so only the steps before it are fused",
        "if a crop or a resize follows and the order does not matter, move it before this line",
        file,
        line,
    )


def explain_lazy(
    dataset: Any, otherwise: Explanation, rejection: str, places: Iterable[tuple[str, int, str]]
) -> Explanation:
    """Describe a dataset's image steps. `otherwise` says why it does not run once a batch."""
    if "PIL.Image" not in sys.modules or not (steps := hints_of(dataset).image_steps):
        return otherwise
    return explain_fusing(steps, otherwise, rejection, places)


def explain_fusing(
    steps: list[str], otherwise: Explanation, rejection: str, places: Iterable[tuple[str, int, str]]
) -> Explanation:
    """Describe those image steps, and what keeps any from being fused."""
    obstacles = [_materialised_at(*place) for place in sorted(places)]
    if not pixels.VERSION:
        refusal = _NO_EXTENSION
    elif not lowerings_hold():
        refusal = Obstacle("a function of Pillow or torchvision has been replaced", "restore it")
    elif rejection:
        refusal = Obstacle(f"fusing the image steps was turned off, because {rejection}")
    else:
        return Explanation(True, steps, [*obstacles, *_library_limits(steps)], deferred=True)
    rest = obstacles if "open" in steps else [*obstacles, *otherwise.obstacles]
    return dataclasses.replace(otherwise, obstacles=[refusal, *rest])
