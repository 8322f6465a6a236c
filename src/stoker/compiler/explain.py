"""What `explain()` says of a dataset that has image steps. Runs in the trainer."""

import dataclasses
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from stoker.compiler.analysis import reach
from stoker.compiler.batch.dry_run import Explanation, Obstacle
from stoker.compiler.registry import FAILED_LIBRARIES, lowerings_hold
from stoker.kernels import pixels

_NO_EXTENSION = Obstacle(
    "stoker was installed without its C extension, so image files take about twice as long",
    "install a C compiler and Python's headers, and then stoker again",
)


def _limits(steps: list[str]) -> Iterator[Obstacle]:
    for library, error in FAILED_LIBRARIES.items():
        yield Obstacle(f"this version of {library} has no rules ({error})", "upgrade stoker")
    if "PIL.Image" in FAILED_LIBRARIES:
        return
    from stoker.compiler.lazy import opened, pillow

    if "open" in steps and opened.decoder() is None:
        reason = "files are decoded whole, since this Pillow's libjpeg-turbo cannot be reached"
        yield Obstacle(reason, "on Linux and macOS, install Pillow's own wheel")
    if not pillow.RESIZES:
        yield Obstacle("this Pillow is not known, so it resizes by itself", "upgrade stoker")


def _at(file: str, line: int, owner: str) -> Obstacle:
    where = f", in {owner}," if owner else ""
    return Obstacle(
        f"this line{where} has no rule, so the image is made here. The steps before it are fused",
        "where the order does not matter, crop and resize before it",
        file,
        line,
    )


def explain(
    dataset: Any, otherwise: Explanation, undeferred: str, real_at: Iterable[tuple[str, int, str]]
) -> Explanation:
    """`otherwise` says why it does not run once a batch."""
    if "PIL.Image" not in sys.modules or not (steps := reach.steps_of(dataset)):
        return otherwise
    obstacles = [_at(*place) for place in sorted(real_at)]
    if not pixels.VERSION:
        refusal = _NO_EXTENSION
    elif not lowerings_hold():
        refusal = Obstacle("a function of Pillow or torchvision has been replaced", "leave it be")
    elif undeferred:
        refusal = Obstacle(f"its image steps are not fused, because {undeferred}")
    else:
        return Explanation(True, steps, [*obstacles, *_limits(steps)], deferred=True)
    rest = obstacles if "open" in steps else [*obstacles, *otherwise.obstacles]
    return dataclasses.replace(otherwise, obstacles=[refusal, *rest])
