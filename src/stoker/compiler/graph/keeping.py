"""Learning which of an image's steps come before the first draw, and so can be cached.

Any process. This is a guess from the first samples, which `image_cache.py` overrules where a step
turns out to vary. A wrong guess costs only hits, since a key has the file's digest and every step.
"""

import functools
from typing import Any

from stoker.compiler.graph.sources import RecordCache
from stoker.introspect import generators
from stoker.introspect.fingerprints import generator_digest

Steps = tuple[str, ...]
"""The names of the primitives that have been applied to an image, in order."""


class Keeper:
    """What one run has learnt about the images that are worth storing."""

    def __init__(self, dataset: Any, cache: RecordCache) -> None:
        self.cache, self._dataset, self.is_slow = cache, dataset, False
        self.trusts_links = True
        """False after a file had a link, but not the record that was wanted."""
        self.has_kept_bytes = False
        self.last_admitted = "", ""
        """The latest slot for a size of file, and its value, which need not be looked up again."""
        self.fixed: set[Steps] = {()}
        self.random: set[Steps] = set()
        self._states: list[int] | None = None
        self._has_drawn = False
        self._total_bytes = self._images = 0

    @functools.cached_property
    def _generators(self) -> list[Any]:
        return [*generators.with_globals(generators.find({"dataset": self._dataset})).values()]

    @property
    def is_watching(self) -> bool:
        return self._states is not None

    def watch(self, is_on: bool) -> None:
        """Begin or end a sample to learn from."""
        self._states = [*map(generator_digest, self._generators)] if is_on else None
        self._has_drawn = False

    def observe(self, steps: Steps) -> None:
        """Note whether the watched sample has drawn, now that the last of these steps is due."""
        if steps:
            if not self._has_drawn:
                self._has_drawn = self._states != [*map(generator_digest, self._generators)]
            (self.random if self._has_drawn else self.fixed).add(steps)

    def is_fixed(self, steps: Steps) -> bool:
        """Return whether these steps have always come before any draw."""
        return steps in self.fixed and steps not in self.random

    def prefers_bytes(self, size: int) -> bool:
        """Count an image's size, and return whether images overflow the cache on slow storage."""
        self._total_bytes, self._images = self._total_bytes + size, self._images + 1
        needed = self._total_bytes / self._images * self.cache.expected_files
        return needed > self.cache.capacity and self.is_slow
