"""Dry runs, which find out whether a dataset can be vectorised, and why not. Any process."""

import dataclasses
import traceback

from stoker.compiler.batch.program import Program
from stoker.compiler.batch.run import DryRun, Lookup, place_in
from stoker.compiler.errors import Mismatch, Unsupported
from stoker.compiler.explain import Explanation, Obstacle
from stoker.fetch.interface import Traits
from stoker.fetch.spec import FetchSpec

INDICES = [0, 1]
"""A dry run's indices. The sampler may not be asked early, and `__len__` is the user's code."""
_MAX_BRANCHES = 32


def _obstacle(error: BaseException) -> Obstacle:
    place = place_in(reversed(list(traceback.walk_tb(error.__traceback__)))) or (None, None)
    if isinstance(error, Unsupported):
        return Obstacle(error.reason, error.cure, *place)
    text = traceback.format_exception_only(error)[0].strip()
    cure = "if other indices work, they may still be compiled"
    return Obstacle(f"trying indices 0 and 1 raised {text}", cure, *place)


def try_once(program: Program, dry_run: DryRun) -> BaseException | None:
    """Make one dry run, and return what stopped it, if anything did."""
    try:
        program.try_out(INDICES, dry_run)
    except (Unsupported, Mismatch, Exception) as error:
        return error
    return None


def traits_of(spec: FetchSpec) -> Traits:
    """Guess the traits from every branch. This also reads the source before workers are forked."""
    program, dry_run = Program(spec, None, Lookup()), DryRun()
    if try_once(program, dry_run) is not None:
        return Traits()
    if dry_run.has_conditions and any(
        isinstance(x, Unsupported) for x in try_every_branch(program, dry_run)
    ):
        return Traits()
    looks_closed = (
        dry_run.is_closed
        and program.collates
        and spec.has_integer_indices
        and not (dry_run.loops or dry_run.draws_owned)
    )
    return Traits(needs_worker=False if looks_closed else None, vectorized=True)


def try_every_branch(program: Program, dry_run: DryRun) -> list[BaseException]:
    """Take both branches of each condition that varies by sample, and return what stopped any."""
    stops, dry_run.decisions = [], []
    for _ in range(_MAX_BRANCHES):
        dry_run.decided, loops = 0, dict(dry_run.loops)
        if (stop := try_once(program, dry_run)) is not None:
            stops.append(stop)
            dry_run.loops = loops  # such as those that format an error's message
        del dry_run.decisions[dry_run.decided :]
        while dry_run.decisions and dry_run.decisions[-1]:
            dry_run.decisions.pop()
        if not dry_run.decisions:
            return stops
        dry_run.decisions[-1] = True
    dry_run.is_closed = False
    return stops


def explain(spec: FetchSpec) -> Explanation:
    """List the steps that would run once a batch, and the lines that would not."""
    program, dry_run = Program(spec, None, Lookup()), DryRun()
    if (stop := try_once(program, dry_run)) is not None:
        return Explanation(False, obstacles=[_obstacle(stop)])
    obstacles = [
        dataclasses.replace(one, reason=f"a batch that gets here runs uncompiled: {one.reason}")
        for one in map(
            _obstacle, (x for x in try_every_branch(program, dry_run) if isinstance(x, Unsupported))
        )
    ]
    for name, place in dry_run.loops:
        reason = f"{name} is called for each sample"
        obstacles.append(Obstacle(reason, "do it once, in __init__", *(place or (None, None))))
    collate = ["default_collate"] if program.collates else []
    return Explanation(True, [*dry_run.steps, *collate], list(dict.fromkeys(obstacles)))
