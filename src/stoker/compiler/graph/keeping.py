"""Which step of an image's recipe the cache keeps: the smallest before the first draw. Any process.

That choice is a guess from the first samples, which `slots.py` overrules where a step turns out to
vary. A wrong one costs only hits, since a record's key is the file's digest and all its steps.
"""

import functools
from typing import Any

from stoker.compiler.graph.sources import Cache
from stoker.introspect import generators
from stoker.introspect.fingerprints import generator_digest

Kinds = tuple[type, ...]


class Keeper:
    def __init__(self, dataset: Any, cache: Cache) -> None:
        self.cache, self._dataset, self.is_slow = cache, dataset, False
        self.trusts_links = True
        """False after a file had a link, but not the record that was wanted."""
        self.has_kept_bytes = False
        self._fixed: set[Kinds] = {()}
        self._random: set[Kinds] = set()
        self._states: list[int] | None = None
        self._sizes = self._count = 0

    @functools.cached_property
    def _generators(self) -> list[Any]:
        return [*generators.with_globals(generators.find({"dataset": self._dataset})).values()]

    def watch(self, is_on: bool) -> None:
        """Around a sample from which it is to learn."""
        self._states = [*map(generator_digest, self._generators)] if is_on else None

    def is_fixed(self, kinds: Kinds) -> bool:
        """Whether steps of those kinds precede any draw. The last has just been put off."""
        if self._states is not None and kinds:
            has_drawn = self._states != [*map(generator_digest, self._generators)]
            (self._random if has_drawn else self._fixed).add(kinds)
        return kinds in self._fixed and kinds not in self._random

    def prefers_bytes(self, size: int) -> bool:
        """Given one more image's size: whether they will not all fit, and each miss is dear."""
        self._sizes, self._count = self._sizes + size, self._count + 1
        needed = self._sizes / self._count * self.cache.expected_files
        return needed > self.cache.capacity and self.is_slow
