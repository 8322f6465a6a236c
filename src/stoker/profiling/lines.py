"""Turns a profile into the lines of `explain()`, with a mode and advice. Runs in the trainer."""

import linecache
import textwrap
from collections import defaultdict
from collections.abc import Iterator

from stoker.compiler.explain import ExplainedLine, Explanation
from stoker.compiler.memo import sites
from stoker.profiling.line_clock import CodePlace
from stoker.profiling.sampling import SampleProfile

_MATTERS, _VISIBLE = 0.1, 0.01
_SHORT_FUNCTION = 20
"""A function that ran more lines than this shows only those whose share is visible."""

CACHE_IS_OFF = "it gives the same in every epoch, but the cache is off", 'pass cache_bytes="auto"'
_UNKNOWN = (
    "what it calls cannot be fused or cached",
    "if it gives the same in every epoch, move it into a dataset under stoker.cache(); if it is "
    "random, apply it to whole batches in device_transform=",
)
_CURES = {
    sites.RANDOM: "do all fixed work before the first draw, where the cache can keep it",
    sites.VARYING: "put the steps whose arguments stay the same first",
    sites.UNKNOWN: _UNKNOWN[1],
}


class _Labeller:
    """Says how each place runs under the loader's decision, which `explanation` reports."""

    def __init__(self, profile: SampleProfile, explanation: Explanation, has_cache: bool) -> None:
        self._profile, self._explanation, self._has_cache = profile, explanation, has_cache
        self._obstacles = {(x.file, x.line): x for x in explanation.obstacles}
        self._is_vectorised = explanation.compiled and not (
            explanation.deferred or explanation.cached
        )
        self._deferred = profile.deferred
        fused = [place for place, count in self._deferred.items() if count]
        in_order = (x for x in map(CodePlace.in_any_function, profile.seconds) if x in fused)
        self._fusing = {(place.file, place.line) for place in fused}
        # An image is decoded for its first step, and that is the least that a hit saves.
        decodes = profile.has_hits and explanation.deferred
        self._decoding = next(in_order, None) if decodes else None

    def _is_deferred(self, place: CodePlace) -> bool:
        place = place.in_any_function()
        if place.step and place not in self._deferred:  # it was replaced as a whole
            return (place.file, place.line) in self._fusing
        return bool(self._deferred.get(place))

    def _is_fused(self, place: CodePlace) -> bool:
        profile, line = self._profile, (place.file, place.line)
        is_traced = line in profile.cacheable and line not in profile.fused and not place.step
        return self._explanation.deferred and self._is_deferred(place) and not is_traced

    def _is_cacheable(self, place: CodePlace) -> bool:
        profile, line = self._profile, (place.file, place.line)
        is_kept = self._is_deferred(place) if place.step else line not in profile.uncacheable
        is_decoding = place.in_any_function() == self._decoding
        is_skipped = place.in_any_function() in profile.skipped
        return is_decoding or is_skipped or (line in profile.cacheable and is_kept)

    def mode(self, place: CodePlace) -> str:
        if self._is_vectorised:
            return "eager" if (place.file, place.line) in self._obstacles else "vectorised"
        if self._has_cache and self._explanation.compiled and self._is_cacheable(place):
            return "cached"
        return "fused" if self._is_fused(place) else "eager"

    def _has_eager_time(self) -> bool:
        seconds = self._profile.seconds
        eager = sum(x for place, x in seconds.items() if self.mode(place) == "eager")
        return eager >= _MATTERS * sum(seconds.values())

    def advice(self, place: CodePlace, share: float, mode: str) -> tuple[str, str]:
        """Return why a place is slow and what to write instead, if that matters."""
        line = place.file, place.line
        if share >= _MATTERS and self._is_cacheable(place) and not self._has_cache:
            return CACHE_IS_OFF
        if mode != "eager":
            return "", ""
        if not place.step and (obstacle := self._obstacles.get(line)):
            return obstacle.reason, obstacle.cure if self._has_eager_time() else ""
        if share < _MATTERS:
            return "", ""
        if reason := self._profile.uncacheable.get(line):
            return f"a call here {reason}", _CURES.get(reason, "")
        has_one_cause = self._obstacles and not self._explanation.compiled
        if has_one_cause and not place.step and share < 0.5:
            return "", ""  # the obstacle keeps every line eager
        return _UNKNOWN


def explained_lines(
    profile: SampleProfile, explanation: Explanation, has_cache: bool
) -> Iterator[ExplainedLine]:
    """Yield the lines that ran, function by function."""
    labeller, seconds = _Labeller(profile, explanation, has_cache), profile.seconds
    total = sum(seconds.values()) or 1.0
    blamed = {(x.file, x.line) for x in explanation.obstacles}
    for (file, first), places in _by_function(seconds).items():
        matters = {x.line for x in places if seconds[x] >= _VISIBLE * total}
        matters |= {x.line for x in places if (file, x.line) in blamed}
        numbers = sorted({first, *(x.line for x in places)})
        if not matters:
            continue
        if len(numbers) > _SHORT_FUNCTION:
            numbers = sorted({first, *matters})
        for number, code in zip(numbers, _source(file, numbers), strict=True):
            own = [x for x in places if x.line == number]
            if not own or code.lstrip().startswith(("def ", "async def ", "@")):
                yield ExplainedLine(file, number, code)
                continue
            for place in own:
                share, mode = seconds[place] / total, labeller.mode(place)
                advice = labeller.advice(place, share, mode)
                yield ExplainedLine(
                    file, number, code, place.step, share, seconds[place], mode, *advice
                )


def _by_function(seconds: dict[CodePlace, float]) -> dict[tuple[str, int], list[CodePlace]]:
    functions = defaultdict(list)
    for place in seconds:
        functions[place.file, place.first_line].append(place)
    return functions


def _source(file: str, numbers: list[int]) -> list[str]:
    texts = [linecache.getline(file, number).rstrip().expandtabs(4) for number in numbers]
    return textwrap.dedent("\n".join(texts)).split("\n")
