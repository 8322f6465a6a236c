"""Tracing a sample's pure calls, so that later epochs can skip them. Any process.

A call that has succeeded before cannot fail. So the first call with each key runs at its line, and
its entry is stored. A later call with that key just returns a proxy.
"""

import functools
import itertools
import threading
import weakref
from typing import TYPE_CHECKING, Any

from stoker.compiler import examples
from stoker.compiler.errors import Mismatch
from stoker.compiler.graph.keeping import Keeper
from stoker.compiler.lazy.values import Prepared, given, is_pending, materialise
from stoker.compiler.memo import execution, results, sites
from stoker.compiler.memo.arguments import Inputs, Unkeyable, signature
from stoker.compiler.memo.calls import Call, Objects, key_of
from stoker.compiler.memo.keeping import (
    BYTE_SECONDS,
    Librarian,
    Observer,
    cpu_clock,
    keying_seconds,
)
from stoker.compiler.memo.quiet import WarningWatch
from stoker.compiler.memo.records import MISSING
from stoker.compiler.memo.results import DERIVED, KIND, NEW, NOTHING, RELATION, SAME, SECONDS, SMALL
from stoker.compiler.memo.settings import SettingsWatch, label_of
from stoker.compiler.memo.sites import CallSite
from stoker.compiler.memo.tracked import Memory, Tracked
from stoker.compiler.registry import Op

if TYPE_CHECKING:
    from stoker.compiler.lazy.run import LazyRun

_MAX_CALLS = 512
"""How many calls of one sample are traced."""
_MAX_OCCURRENCES = 64
_CHECKED_RUNS = 2
_UNTIMED_BYTES = 1 << 20
"""Bigger real arguments are copied only for a call that has proved much slower than that."""

CallSites = dict[Any, CallSite]
"""A run's sites. They may be handed on to the next epoch's run."""


class Tracer:
    """The state of one lazy run's traced calls."""

    def __init__(self, run: "LazyRun", keeper: Keeper, known_sites: CallSites) -> None:
        self.run: LazyRun = weakref.proxy(run)  # a cycle would keep the cache's memory for longer
        self.keeper, self.sites = keeper, known_sites
        self.librarian = Librarian(keeper.cache)
        self.settings, self.warnings = SettingsWatch(), WarningWatch()
        self.last_refusal: tuple[Any, str] = None, ""
        """The latest place where a call was not traced, and why."""
        self._labels: dict[Op, str | None] = {}
        self._occurrences: dict[Any, int] = {}
        self._orders = itertools.count()
        self._last_order = self._thread = 0

    def begin_sample(self) -> None:
        self.librarian.end_sample()
        self.librarian.is_slow = self.run.files.is_slow
        self._occurrences.clear()
        self._last_order, self._thread = next(self._orders) + _MAX_CALLS, threading.get_ident()

    def watch(self, observer: Observer | None) -> None:
        """Begin a sample to learn from, or with None end it."""
        self.keeper.watch(observer is not None)
        self.librarian.observer = observer

    def site_of(self, op: Op) -> CallSite | None:
        """Return the site of the call that is being prepared, or None if that is closed."""
        if threading.get_ident() != self._thread:  # as for a generator that the dataset hands on
            return None
        place = self.run.site, op
        count = self._occurrences[place] = self._occurrences.get(place, 0) + 1
        if count > _MAX_OCCURRENCES:
            return None
        site = self.sites.get((place, count)) or self._add_site(op, (place, count))
        if site.follows_draw is None and self.keeper.is_watching:
            site.follows_draw = self.has_drawn(site.name)
        if site.closed_because:
            self.last_refusal = self.run.site, site.closed_because
            return None
        return site

    def has_drawn(self, name: str) -> bool:
        """Return whether the watched sample has drawn yet. `name` must be new each time."""
        self.keeper.observe((name,))
        return not self.keeper.is_fixed((name,))

    def _add_site(self, op: Op, key: Any) -> CallSite:
        name = f"{op.name} {self.run.line_of(self.run.site)} {self.run.site[2]} {key[1]}"
        site = self.sites[key] = CallSite(name, self.run.users_line())
        if self.librarian.cache.is_closed(name):
            site.close(sites.BIGGER)
        if not (op.is_checked or op.reads_file):
            try:
                examples.check(op)
            except Mismatch as mismatch:
                self.run.checks.fault = str(mismatch)
                site.close(sites.UNKNOWN)
        return site

    def label(self, op: Op) -> str | None:
        if op not in self._labels:
            self._labels[op] = label_of(op)
        return self._labels[op]

    def call(self, op: Op, arguments: Any, keywords: Any) -> Prepared | None:
        """Prepare a call of a pure function, or of one that writes to its first argument."""
        if (site := self.site_of(op)) is None:
            return None
        if not site.may_start and not any(map(is_pending, (*arguments, *keywords.values()))):
            return None
        return self.prepare(site, op, op.function, arguments, keywords)

    def prepare(
        self,
        site: CallSite,
        op: Op,
        function: Any,
        arguments: Any,
        keywords: Any,
        decoded_key: str = "",
    ) -> Prepared | None:
        """Prepare a traced call, or return None.

        `decoded_key` is given for a reader's decoder, which depends on no setting and never warns.
        """
        settings, label, order = self.settings.current(), self.label(op), next(self._orders)
        if not (settings.text and label) or order > self._last_order:
            return None
        if not op.allows(arguments, keywords) or (op.guard and not op.guard.holds()):
            return None
        takes_images = op.gives_new_memory or op.name.startswith("numpy.")
        inputs = Inputs(takes_images=takes_images, max_bytes=site.copy_limit or _UNTIMED_BYTES)
        try:
            text, frozen, named = inputs.freeze_all(arguments, keywords)
        except Unkeyable:
            is_worth_timing = inputs.is_too_big and not (site.copy_limit or site.follows_draw)
            return self._timed(site, function, arguments, keywords) if is_worth_timing else None
        if op.writes and not execution.may_write(frozen, inputs):
            return None
        key = decoded_key or key_of(f"{label} {settings.text} {text}")
        call = Call(key, site, order, settings, function, frozen, named, inputs.refs, inputs.files)
        is_new = any(x.version.manifest for x in inputs.refs)
        entry = self.librarian.known.get(key) or (
            None if is_new else self.librarian.look_up(key, site)
        )
        if entry and (entry[RELATION] == SMALL or results.kind_named(entry[KIND])):
            call.entry = entry
            return given(self._recall(call, inputs, arguments))
        if decoded_key and (value := self.librarian.value_alone(call)) is not MISSING:
            return given(value)
        if not self._is_admitted(call, inputs):
            return None
        call.is_quiet = bool(decoded_key)
        return functools.partial(self._execute, call, op, inputs, arguments)

    def _timed(self, site: CallSite, function: Any, arguments: Any, keywords: Any) -> Prepared:
        named = {name: materialise(value) for name, value in keywords.items()}
        eager = self.run.from_site(
            functools.partial(function, *map(materialise, arguments), **named)
        )

        def run() -> Any:
            started, result = cpu_clock(), eager()
            site.copy_limit = max(1, int((cpu_clock() - started) / BYTE_SECONDS / 8))
            return result

        return run

    def _is_admitted(self, call: Call, inputs: Inputs) -> bool:
        """Decide whether to trace a call that is new, and find its manifest."""
        site, librarian = call.site, self.librarian
        manifests = [x.version.manifest for x in call.refs if x.version.manifest]
        if call.refs:
            site.may_start, site.takes_proxies = False, True
        if not manifests and not librarian.cache.wants(site.record_size):
            librarian.gains += 1  # the cache is full or paused, and other samples may be in it
            if inputs.copied:
                site.count_try(is_refused=True)
            return False
        if site.follows_draw is not False:
            own = signature([call.arguments, call.keywords])
            if not site.looks_constant(call, own):
                self.last_refusal = self.run.site, sites.RANDOM
                return False
        if not call.refs:
            site.count_try()
        if manifests:
            call.manifest = max(manifests, key=lambda x: x.rank)
        else:
            call.manifest = librarian.begin_manifest(call, self.run.files.sample_name)
        return call.manifest is not None

    def _recall(self, call: Call, inputs: Inputs, arguments: Any) -> Any:
        """Return the result of a call that has an entry, without making it."""
        for memory in execution.written(call, inputs):
            memory.version, memory.objects = call, None
        if call.entry[RELATION] != SMALL:
            return self._proxy(call, inputs, arguments, None)
        if call.files:
            self.librarian.count([x.source for x in call.files], is_hit=True)
        return results.value_in(call.entry)

    def _proxy(self, call: Call, inputs: Inputs, arguments: Any, objects: Objects | None) -> Any:
        how, kind = call.entry[RELATION], results.kind_named(call.entry[KIND])
        assert kind is not None
        if how == NEW:
            call.is_handle = results.is_handle(kind)
            return Tracked(Memory(call, self.librarian, objects), call, kind)
        memory = inputs.memories[0]
        call.parent = memory.root
        if how in (SAME, NOTHING):
            return arguments[0] if how == SAME else None
        memory.is_read_only |= how == DERIVED and not memory.root.is_handle
        if objects and memory.objects:
            memory.objects |= objects
        return Tracked(memory, call, kind)

    def _execute(self, call: Call, op: Op, inputs: Inputs, arguments: Any) -> Any:
        """Make a new call. If its result cannot be tracked, neither are its arguments from now."""
        site, entry = call.site, None
        site.runs += 1
        try:
            attempt = execution.Attempt(self, call, op, inputs, site.runs <= _CHECKED_RUNS)
            result = attempt.run()
            entry = attempt.entry_for(result)
        finally:
            if entry is None:
                for memory in inputs.memories:
                    memory.release(is_keyed=False)
        if entry is None:
            return result
        assert call.manifest is not None
        entry[SECONDS] = round(entry[SECONDS] - keying_seconds(inputs), 6)
        call.entry = call.manifest.entries[call.key] = entry
        for memory in execution.written(call, inputs):
            memory.version = call
        if entry[RELATION] != SMALL:
            return self._proxy(call, inputs, arguments, {call: result})
        self.librarian.offer_small(call)
        return result
