"""Storing and fetching the values of traced calls. Any process.

A *manifest* is one record with the entries of a chain of calls, under the key of the first. So a
later epoch needs one lookup for a chain, and one for the value at its end.
"""

import contextlib
import math
import operator
import os
import time
import zlib
from collections.abc import Callable, Iterable
from typing import Any

import xxhash

from stoker.compiler.graph.sources import RecordCache, Source
from stoker.compiler.memo import cuts, records, sites
from stoker.compiler.memo.arguments import Inputs
from stoker.compiler.memo.calls import Call, Objects, replay
from stoker.compiler.memo.cuts import BYTE_SECONDS, gain_of
from stoker.compiler.memo.records import MISSING
from stoker.compiler.memo.results import RELATION, SECONDS, SIZE, SMALL, size_of
from stoker.compiler.memo.settings import run_under
from stoker.compiler.memo.sites import CallSite

_MANIFEST = "calls 1"
"""The kind and the version of the records, which is part of their keys."""
_FILE_SECONDS, _COPY_SECONDS = 30e-6, 100e-6
"""The rough cost of identifying a file, and a real array."""
_MARGIN, _FILE_MARGIN = 100e-6, 200e-6
"""What a value and a file must save beyond that. A miss runs cold, and so seems slower."""
_MAX_TINY_DATASET = 128
"""The margin favours keeping for so few samples, since a wrong guess costs only milliseconds."""
cpu_clock = time.perf_counter if os.name == "nt" else time.thread_time
"""Leaves out the time that a busy machine gave to others. That of Windows is too coarse."""
_JUDGED_RUNS = 16
_MAX_FULLY_WATCHED = 256
"""A dataset of so few samples may have too few sampled slots to show that a step varies."""
_HITS_AT_ONCE = 8
_seconds_of = operator.itemgetter(SECONDS)

Observer = Callable[[CallSite, int, float], None]
"""Hears of a value that is stored or found: its site, its size and the seconds that a hit saves."""


def keying_seconds(inputs: Inputs, *, is_decoder: bool = False) -> float:
    """Return about how long a hit takes to identify a call's real arguments and its own files.

    A decoder is timed on bytes in hand. Its reader would open the file too, which costs as much.
    """
    unlinked = [x.contents() for x in inputs.own_sources if x.link is None]
    size = 4 * sum(map(size_of, inputs.copied)) + sum(map(len, unlinked))
    files = 0 if is_decoder else len(inputs.own_sources)
    return _FILE_SECONDS * files + _COPY_SECONDS * len(inputs.copied) + BYTE_SECONDS * size


def _is_sampled(slot: str) -> bool:
    """Return whether a slot is among those that are watched in every epoch."""
    return not zlib.crc32(slot.encode(errors="replace")) % 8


def _manifest_key(key: str) -> int:
    return xxhash.xxh3_128_intdigest(f"{_MANIFEST} {key}".encode())


class Manifest:
    def __init__(self, first: Call) -> None:
        self.key = first.key
        self.rank = bool(first.files), first.order
        """A call joins the highest of its inputs' manifests. Those without a file may be shared."""
        self.entries: dict[str, Any] = {}


class Librarian:
    """Decides what is worth its place in the cache, and fetches it."""

    def __init__(self, cache: RecordCache) -> None:
        self.cache = cache
        self.gains = 0
        """How many values have been found, or have been worth storing."""
        self.refusals = 0
        """How many of the gains the cache had no room for."""
        self.stored_seconds = 0.0
        """How much time one hit on each of the values that were worth storing will save."""
        self.saved_seconds = 0.0
        """How long the calls that were found once took, as far as that is known."""
        self.is_slow = False
        """Whether the storage is so slow that any file is worth keeping."""
        self.observer: Observer | None = None
        self.known: dict[str, Any] = {}
        """The entries of the manifests that this sample has found."""
        self._useful: set[Manifest] = set()
        """The manifests to store. A stream may have begun one many samples ago."""
        self._ends: list[Call] = []
        """The calls of this sample that have a small result, or a result that had no record."""

    def look_up(self, key: str, site: CallSite) -> Any:
        """Return the entry of a call that begins a manifest, or None."""
        if (record := self.cache.get(_manifest_key(key))) is None:
            return None
        self.count_recurrence(site)
        self.known |= (entries := records.from_json(record))
        self.saved_seconds += sum(map(_seconds_of, entries.values()))
        return self.known.get(key)

    def count_recurrence(self, site: CallSite) -> None:
        site.count_gain()
        site.hits += 1
        if site.hits % _HITS_AT_ONCE == 1:
            self.cache.count_hits(site.name, _HITS_AT_ONCE)

    def begin_manifest(self, first: Call, sample: str) -> Manifest | None:
        """Begin a chain, unless its site makes calls that do not recur."""
        return Manifest(first) if self.admits(first, sample) else None

    def admits(self, call: Call, sample: str) -> bool:
        """Return whether a new call may be stored, given the key that this sample had before."""
        cache, site, key = self.cache, call.site, call.key
        inputs = [x.version.key for x in call.refs] or [x.text for x in call.files]
        slot = f"{site.name} of {sample} {inputs}" if sample or inputs else f"{site.name} {key}"
        is_small = 0 < cache.expected_files <= _MAX_FULLY_WATCHED
        if site.runs >= _JUDGED_RUNS and not (is_small or _is_sampled(slot)):
            return True
        if site.follows_draw is False and cache.differs(slot, key):
            slot = f"{slot} again"  # an attribute or a setting may have changed just once
        if cache.admits(site.name, slot, key, is_strict=False):
            return cache.fill(slot, key)
        if cache.is_closed(site.name):
            site.close(sites.VARYING)
        return not site.closed_because

    def end_sample(self) -> None:
        if any(0 < call.site.runs < _JUDGED_RUNS for call in self._ends):
            self._cut()
        while self._ends:
            call = self._ends.pop()
            is_counted = call.files and call.files[0].source.is_counted  # type: ignore[union-attr]
            if call.entry[RELATION] == SMALL and not is_counted:
                self._settle_small(call)
        while self._useful:
            manifest = self._useful.pop()
            self.cache.put(_manifest_key(manifest.key), [records.to_json(manifest.entries)])
        self.known.clear()

    def _cut(self) -> None:
        room = self.cache.capacity / max(1, self.cache.expected_files)
        for site in cuts.sites_to_close(self._ends, room):
            site.close(sites.POOR)
            self.cache.close_site(site.name)

    def count(self, sources: Iterable[Source | None], *, is_hit: bool) -> None:
        """Count a hit or a miss for each file, or one for a value that comes from none."""
        self.gains += 1
        if not (files := [*filter(None, sources)]):
            self.cache.count(is_hit)
        for source in files:
            source.count(is_hit=is_hit)
            source.remember()

    def _read(self, version: Call) -> Any:
        value = run_under(version.settings, records.load, self.cache, int(version.key, 16))
        version.is_stored = value is not MISSING
        return value

    def value_alone(self, call: Call) -> Any:
        """Return a value that was stored without a manifest, as by the first release."""
        if (value := self._read(call)) is not MISSING:
            self.count([x.source for x in call.files], is_hit=True)
        return value

    def fetch(self, root: Call, version: Call) -> Objects:
        """Return the objects of a memory, from its record or else by computing them."""
        if root.is_handle or (value := self._read(version)) is MISSING:
            return replay(root, version, lambda x: MISSING if x is version else self._read(x))
        self._count_hit(version)
        return {root: value}

    def read_into(self, version: Call, offset: int, target: memoryview) -> bool:
        """Copy some of the bytes of an array or a tensor, and return whether it has a record."""
        if is_read := records.load_bytes(self.cache, int(version.key, 16), offset, target):
            self._count_hit(version)
        return is_read

    def _count_hit(self, version: Call) -> None:
        self.count([x.source for x in version.files], is_hit=True)
        if self.observer is not None:
            size = version.entry[SIZE]
            self.observer(version.site, size, gain_of(version.ancestors(), size))

    def _worth(self, chain: list[Call], size: int) -> float:
        """Return by how many margins a hit's gain exceeds the margin. Above zero, it pays."""
        files, gain = len(chain[0].files), gain_of(chain, size)
        if self.is_slow and files:
            return math.inf
        if 0 < self.cache.expected_files <= _MAX_TINY_DATASET:
            return math.inf if gain > -_MARGIN else 0.0
        return gain / (_MARGIN + _FILE_MARGIN * files) - 1

    def _keep_chain(self, chain: list[Call]) -> None:
        for call in chain:
            if call.manifest is not None:
                self._useful.add(call.manifest)

    def note_small(self, call: Call) -> None:
        """Note a result that its entry holds. It may be all that comes of its chain."""
        if call.files or call.manifest is not None:
            self._ends.append(call)

    def _settle_small(self, call: Call) -> None:
        if call.manifest is None:
            self.count([x.source for x in call.files], is_hit=True)
        elif call.manifest not in self._useful:
            if (worth := self._worth(chain := call.ancestors(), 0)) <= 0:
                return
            self.gains += 1
            self.stored_seconds += gain_of(chain, 0)
            self._keep_chain(chain)
            for each in chain:
                each.site.count_gain(1 + worth)
            if call.files:
                self.count([x.source for x in call.files], is_hit=False)

    def store(self, version: Call, value: Any) -> None:
        """Store a memory's object, if a hit would save time."""
        self._ends.append(version)
        chain, size = version.ancestors(), version.entry[SIZE]
        if (worth := self._worth(chain, size)) <= 0:
            return
        for call in chain:
            call.site.count_gain(1 + worth)
            call.site.record_size = size
        self.stored_seconds += gain_of(chain, size)
        sources = [x.source for x in version.files if x.source is not None]
        if self.cache.wants(size) and all(x.may_be_kept for x in sources):
            names = {call.site.name for call in chain}
            if self._put(version.site, int(version.key, 16), value, sources, names):
                version.is_stored = True
                self._keep_chain(chain)
        self.count(sources, is_hit=False)
        if self.observer is not None:
            self.observer(version.site, size, max(0.0, gain_of(chain, size)))

    def _put(
        self, site: CallSite, key: int, value: Any, sources: list[Source], names: set[str]
    ) -> bool:
        """Store a value until one of the named sites closes."""
        with contextlib.suppress(ValueError):
            parts = records.encode(value)
            origins = [name for source in sources for name in source.claim_slot()]
            return self.cache.put(key, parts, [*names, *origins])
        site.count_failure()
        return False
