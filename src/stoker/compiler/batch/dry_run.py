"""Finding out whether a dataset compiles, and saying why not. Any process."""

import dataclasses
import linecache
import traceback
from dataclasses import dataclass, field

from stoker.compiler.batch.program import Program
from stoker.compiler.batch.run import DryRun, Lookup, place_in
from stoker.compiler.errors import Mismatch, Unsupported
from stoker.fetch.interface import Traits
from stoker.fetch.spec import FetchSpec
from stoker.sizes import counted

INDICES = [0, 1]
"""Those that are tried. The sampler may not be asked early, and `__len__` is the user's code."""
_MOST_WAYS = 32


@dataclass(frozen=True)
class Obstacle:
    reason: str
    cure: str = ""
    file: str | None = None
    line: int | None = None

    def __str__(self) -> str:
        lines = [self.reason[0].upper() + self.reason[1:] + "."]
        if self.file is not None and self.line is not None:
            source = linecache.getline(self.file, self.line).strip()
            lines = [f"{self.file}:{self.line}: {source}", f"  {lines[0]}"]
        return "\n".join(lines + [f"  Cure: {self.cure}."] * bool(self.cure))


@dataclass(frozen=True, repr=False)
class Explanation:
    """What `loader.explain()` gives. It prints as a report."""

    compiled: bool
    steps: list[str] = field(default_factory=list)
    """Those that run once a batch, or that are put off."""
    obstacles: list[Obstacle] = field(default_factory=list)
    """What keeps the dataset from being compiled, or makes some of it slow."""
    deferred: bool = False
    """Whether it runs once a sample with its image steps put off, and not once a batch."""
    cache: str = ""
    """For a dataset that reads files: what the cache holds, and what more of it would gain."""

    @property
    def summary(self) -> str:
        if self.compiled:
            mode = "image steps fused" if self.deferred else "once a batch"
            return mode + f", but for {counted(len(self.obstacles), 'step')}" * bool(self.obstacles)
        first = self.obstacles[0]
        return f"no: {first.reason}" + f" ({first.file}:{first.line})" * (first.file is not None)

    def __repr__(self) -> str:
        rest = [*map(str, self.obstacles), *[f"Cache: {self.cache}"] * bool(self.cache)]
        if not self.compiled:
            return "\n".join(["The dataset runs as written.", *rest])
        mode = "its image steps are fused" if self.deferred else "runs once a batch"
        lines = [f"The dataset is compiled, and {mode}.", f"Steps: {', '.join(self.steps)}"]
        return "\n".join([*lines, *rest])


def refused(reason: str, cure: str = "") -> Explanation:
    return Explanation(False, obstacles=[Obstacle(reason, cure)])


def _obstacle(error: BaseException) -> Obstacle:
    place = place_in(reversed(list(traceback.walk_tb(error.__traceback__)))) or (None, None)
    if isinstance(error, Unsupported):
        return Obstacle(error.reason, error.cure or "none is known but to do without it", *place)
    text = traceback.format_exception_only(error)[0].strip()
    cure = "if other indices work, they may still be compiled"
    return Obstacle(f"trying indices 0 and 1 raised {text}", cure, *place)


def try_once(program: Program, dry_run: DryRun) -> BaseException | None:
    try:
        program.try_out(INDICES, dry_run)
    except (Unsupported, Mismatch, Exception) as error:
        return error
    return None


def traits_of(spec: FetchSpec) -> Traits:
    """From every way through the code. This also reads the source before any worker is forked."""
    program, dry_run = Program(spec, None, Lookup()), DryRun()
    if try_once(program, dry_run) is not None:
        return Traits()
    if dry_run.has_conditions and any(
        isinstance(x, Unsupported) for x in try_every_way(program, dry_run)
    ):
        return Traits()
    looks_closed = (
        dry_run.is_closed
        and program.collates
        and spec.has_integer_indices
        and not (dry_run.loops or dry_run.draws_owned)
    )
    return Traits(needs_worker=False if looks_closed else None, vectorized=True)


def try_every_way(program: Program, dry_run: DryRun) -> list[BaseException]:
    """Force each condition that differs between samples both ways. Returns what stopped a way."""
    stops, dry_run.decisions = [], []
    for _ in range(_MOST_WAYS):
        dry_run.decided, loops = 0, dict(dry_run.loops)
        if (stop := try_once(program, dry_run)) is not None:
            stops.append(stop)
            dry_run.loops = loops  # such as those that word an error
        del dry_run.decisions[dry_run.decided :]
        while dry_run.decisions and dry_run.decisions[-1]:
            dry_run.decisions.pop()
        if not dry_run.decisions:
            return stops
        dry_run.decisions[-1] = True
    dry_run.is_closed = False
    return stops


def explain(spec: FetchSpec) -> Explanation:
    program, dry_run = Program(spec, None, Lookup()), DryRun()
    if (stop := try_once(program, dry_run)) is not None:
        return Explanation(False, obstacles=[_obstacle(stop)])
    obstacles = [
        dataclasses.replace(one, reason=f"a batch that comes here runs as written: {one.reason}")
        for one in map(
            _obstacle, (x for x in try_every_way(program, dry_run) if isinstance(x, Unsupported))
        )
    ]
    for name, place in dry_run.loops:
        reason = f"{name} is called for each sample"
        obstacles.append(Obstacle(reason, "do it once, in __init__", *(place or (None, None))))
    collate = ["default_collate"] if program.collates else []
    return Explanation(True, [*dry_run.steps, *collate], list(dict.fromkeys(obstacles)))
