"""Dry runs, which find out whether a dataset can be vectorised, and why not. Any process."""

import dataclasses
import traceback
from collections.abc import Sequence
from typing import NamedTuple

import torch

from stoker.compiler.batch.program import Program
from stoker.compiler.batch.rewrite import RUN
from stoker.compiler.batch.run import DryRun, Lookup, SourceLine
from stoker.compiler.errors import Mismatch, Unsupported
from stoker.compiler.explain import Explanation, Obstacle
from stoker.fetch.interface import Traits
from stoker.fetch.spec import FetchSpec
from stoker.warn import OWN_FAULT, StokerWarning, warn_user

INDICES = [0, 1]
"""A dry run's indices. The sampler may not be asked early, and `__len__` is the user's code."""
_MAX_BRANCHES = 32


def _place(lines: Sequence[SourceLine]) -> SourceLine | tuple[None, None]:
    """Return the last of the lines, preferring the user's own to torch's and torchvision's."""
    own = [line for line in lines if not line[0].startswith(torch.__path__[0])]
    return (own or lines)[-1] if lines else (None, None)


def _obstacle(error: BaseException) -> Obstacle:
    frames = [(frame.f_code, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    place = _place([(x.co_filename, line) for x, line in frames if x.co_varnames[:1] == (RUN,)])
    if isinstance(error, Unsupported):
        return Obstacle(error.reason, error.cure, *place)
    text = traceback.format_exception_only(error)[0].strip()
    cure = "if other indices work, they may still be compiled"
    return Obstacle(f"trying indices 0 and 1 raised {text}", cure, *place)


class Stop(NamedTuple):
    """What ended a dry run."""

    error: BaseException
    obstacle: Obstacle


def try_once(program: Program, dry_run: DryRun) -> Stop | None:
    """Make one dry run, and return what stopped it, if anything did."""
    try:
        program.try_out(INDICES, dry_run)
    except (Unsupported, Mismatch, Exception) as error:
        stop = Stop(error, _obstacle(error))
        # A traceback leads to every caller's frame, and the cycle would keep the iterator alive.
        error.__traceback__ = error.__context__ = error.__cause__ = None
        return stop
    return None


def traits_of(spec: FetchSpec) -> Traits:
    """Guess the traits from every branch. This also reads the source before workers are forked."""
    program, dry_run = Program(spec, None, Lookup()), DryRun()
    if (stop := try_once(program, dry_run)) is not None:
        if isinstance(stop.error, Mismatch):  # the step is now off, so no worker will meet it
            warn_user(f"A step runs uncompiled, because {stop.error}. {OWN_FAULT}", StokerWarning)
        return Traits()
    if dry_run.has_conditions and _refusals(program, dry_run):
        return Traits()
    is_closed = dry_run.is_closed and not (dry_run.loops or dry_run.draws_owned)
    suits_trainer = is_closed and program.collates and spec.has_integer_indices
    return Traits(needs_worker=False if suits_trainer else None, vectorized=True)


def _refusals(program: Program, dry_run: DryRun) -> list[Obstacle]:
    stops = try_every_branch(program, dry_run)
    return [stop.obstacle for stop in stops if isinstance(stop.error, Unsupported)]


def try_every_branch(program: Program, dry_run: DryRun) -> list[Stop]:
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
        return Explanation(False, obstacles=[stop.obstacle])
    obstacles = [
        dataclasses.replace(one, reason=f"a batch that gets here runs uncompiled: {one.reason}")
        for one in _refusals(program, dry_run)
    ]
    for name, lines in dry_run.loops:
        reason = f"{name} is called for each sample"
        obstacles.append(Obstacle(reason, "do it once, in __init__", *_place(lines)))
    collate = ["default_collate"] if program.collates else []
    return Explanation(True, [*dry_run.steps, *collate], list(dict.fromkeys(obstacles)))
