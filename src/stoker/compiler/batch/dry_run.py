"""Finding out whether a dataset compiles, and saying why not. Any process."""

import dataclasses
import linecache
import traceback
from dataclasses import dataclass, field

from stoker.compiler.batch.lookup import Lookup
from stoker.compiler.batch.program import Program
from stoker.compiler.batch.run import Survey, place_in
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


def try_once(program: Program, survey: Survey) -> BaseException | None:
    try:
        program.survey(INDICES, survey)
    except (Unsupported, Mismatch, Exception) as error:
        return error
    return None


def traits_of(spec: FetchSpec) -> Traits:
    """From every way through the code. This also reads the source before any worker is forked."""
    program, survey = Program(spec, None, Lookup()), Survey()
    if try_once(program, survey) is not None:
        return Traits()
    if survey.has_conditions and any(
        isinstance(x, Unsupported) for x in try_every_way(program, survey)
    ):
        return Traits()
    looks_closed = (
        survey.is_closed
        and program.collates
        and spec.has_integer_indices
        and not (survey.loops or survey.draws_owned)
    )
    return Traits(needs_worker=False if looks_closed else None, vectorized=True)


def try_every_way(program: Program, survey: Survey) -> list[BaseException]:
    """Force each condition that differs between samples both ways. Returns what stopped a way."""
    stops, survey.decisions = [], []
    for _ in range(_MOST_WAYS):
        survey.decided, loops = 0, dict(survey.loops)
        if (stop := try_once(program, survey)) is not None:
            stops.append(stop)
            survey.loops = loops  # such as those that word an error
        del survey.decisions[survey.decided :]
        while survey.decisions and survey.decisions[-1]:
            survey.decisions.pop()
        if not survey.decisions:
            return stops
        survey.decisions[-1] = True
    survey.is_closed = False
    return stops


def explain(spec: FetchSpec) -> Explanation:
    program, survey = Program(spec, None, Lookup()), Survey()
    if (stop := try_once(program, survey)) is not None:
        return Explanation(False, obstacles=[_obstacle(stop)])
    obstacles = [
        dataclasses.replace(one, reason=f"a batch that comes here runs as written: {one.reason}")
        for one in map(
            _obstacle, (x for x in try_every_way(program, survey) if isinstance(x, Unsupported))
        )
    ]
    for name, place in survey.loops:
        reason = f"{name} is called for each sample"
        obstacles.append(Obstacle(reason, "do it once, in __init__", *(place or (None, None))))
    collate = ["default_collate"] if program.collates else []
    return Explanation(True, [*survey.steps, *collate], list(dict.fromkeys(obstacles)))
