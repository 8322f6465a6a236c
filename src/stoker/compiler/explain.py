"""What `explain()` returns. Runs in the trainer."""

import html
import linecache
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from stoker.fetch.decision import KeptValue
from stoker.sizes import counted, format_seconds, format_size, printable


def _sentence(reason: str) -> str:
    is_name = "." in reason.partition(" ")[0]  # such as numpy.sort
    return (reason if is_name else reason[0].upper() + reason[1:]) + "."


@dataclass(frozen=True)
class Obstacle:
    """A reason that keeps a dataset from being compiled, or that makes a part of it slow."""

    reason: str
    cure: str = ""
    """What to change, if anything is known to help."""
    file: str | None = None
    line: int | None = None

    def __str__(self) -> str:
        lines = [_sentence(self.reason)]
        if self.file is not None and self.line is not None:
            source = linecache.getline(self.file, self.line).strip()
            lines = [f"{self.file}:{self.line}: {source}", f"  {lines[0]}"]
        return "\n".join(lines + [f"  To fix: {self.cure}."] * bool(self.cure))


class ExplainedLine(NamedTuple):
    """A line of the dataset's source, or a library's transform that the line calls."""

    file: str
    line: int
    code: str
    step: str = ""
    """The class of the transform, if this is one."""
    share: float = 0.0
    """The share of an uncompiled sample's time, without the lines and transforms that it calls."""
    seconds: float = 0.0
    mode: str = ""
    """Either "vectorised", "fused", "cached" or "eager". A `def` line has none."""
    reason: str = ""
    """Why it is eager, if it matters."""
    cure: str = ""


def listing(lines: Iterable[ExplainedLine]) -> Iterator[tuple[str, str]]:
    """Yield the lines as (label, text) pairs, under their files' names and with their advice."""
    file = None
    for line in lines:
        if line.file != file:
            yield "", (file := line.file)
        label = f"{line.share:4.0%} {line.mode}" if line.mode else ""
        indent = " " * (len(line.code) - len(line.code.lstrip()) + 8)
        yield label, indent + line.step if line.step else f"{line.line:4}  {line.code}"
        if line.reason:
            yield "", f"{indent}^ {_sentence(line.reason)}"
        if line.cure:
            yield "", f"{indent}  To fix: {line.cure}."


@dataclass(frozen=True, repr=False)
class Explanation:
    """The result of `loader.explain()`. It prints as a report."""

    compiled: bool
    steps: list[str] = field(default_factory=list)
    """The steps that run once a batch, or that are deferred."""
    obstacles: list[Obstacle] = field(default_factory=list)
    deferred: bool = False
    """Whether the dataset runs once a sample with its image steps fused, not once a batch."""
    cache: str = ""
    """What the cache of files holds, and what a bigger one would gain."""
    collate: str = ""
    """How the collate function is compiled, if it is."""
    cached: bool = False
    """Whether the dataset runs once a sample with no image step, and the cache keeps a part."""
    lines: tuple[ExplainedLine, ...] = ()
    """The source that a few samples ran, if they were profiled."""
    note: str = ""
    """Why there are no lines."""

    @property
    def summary(self) -> str:
        """The one line that `stats()` shows."""
        if self.cached:
            return "fixed steps cached"
        if self.compiled:
            mode = "image steps fused" if self.deferred else "once a batch"
            exceptions = f", except for {counted(len(self.obstacles), 'step')}"
            return mode + exceptions * bool(self.obstacles)
        first = self.obstacles[0]
        return f"no: {first.reason}" + f" ({first.file}:{first.line})" * (first.file is not None)

    @property
    def headline(self) -> str:
        if self.cached:
            return "The dataset runs once a sample, and the cache keeps its fixed steps."
        if not self.compiled:
            return "The dataset is not compiled."
        mode = "its image steps are fused" if self.deferred else "runs once a batch"
        return f"The dataset is compiled, and {mode}."

    def details(self) -> list[str]:
        """Return the report's lines of text below the headline, except for the source."""
        shown = {(x.file, x.line, x.reason) for x in self.lines}
        texts = [f"Steps: {', '.join(self.steps)}"] * bool(self.compiled and self.steps)
        texts += [str(x) for x in self.obstacles if (x.file, x.line, x.reason) not in shown]
        if not self.compiled and any(x.file for x in self.obstacles):
            texts.append("The compiler stops at the first obstacle, so others may follow it.")
        texts += [f"Cache: {self.cache}"] * bool(self.cache)
        texts += [f"The collate function is compiled: {self.collate}."] * bool(self.collate)
        if seconds := sum(x.seconds for x in self.lines):
            texts.append(f"An uncompiled sample takes {format_seconds(seconds)}:")
        return "\n".join([*texts, self.note]).strip().splitlines()

    def __repr__(self) -> str:
        source = [f"{label:16}{text}" for label, text in listing(self.lines)]
        return "\n".join(map(printable, [self.headline, *self.details(), *source]))

    def _repr_html_(self) -> str:
        headline, *rest = map(html.escape, repr(self).split("\n"))
        body = "\n".join(f"<b>{x}</b>" if x[4:11] == " eager " else x for x in rest)
        # MathJax leaves this class alone, so a dollar sign in the source stays one.
        return f'<div class="tex2jax_ignore"><b>{headline}</b><pre>{body}</pre></div>'


def refused(reason: str, cure: str = "") -> Explanation:
    """Return the explanation of a dataset that is not compiled."""
    return Explanation(False, obstacles=[Obstacle(reason, cure)])


def _quoted(line: tuple[str, int]) -> str:
    return f"{line[0]}:{line[1]}: {linecache.getline(*line).strip()}"


def describe_kept(values: Iterable[KeptValue], samples: int) -> Iterator[str]:
    """Say up to which lines a sample is cached, and why no further, given an epoch's length."""
    for value in sorted(values):
        yield f"Kept up to {_quoted(value.line)}"
        whole = f", or {format_size(value.size * samples)} in all" * bool(samples)
        saved = f" A hit saves {format_seconds(value.seconds)}." * (value.seconds > 0)
        yield f"  That is {format_size(value.size)} a sample{whole}.{saved}"
        if value.stopped_at[1]:
            yield f"  The next step {value.reason}: {_quoted(value.stopped_at)}"
