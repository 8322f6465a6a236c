"""Tracing a sample's pure calls, so that later epochs can skip them. Any process.

A call that has succeeded before cannot fail. So the first call with each key runs at its line, and
its entry is stored. A later call with that key just returns a proxy.
"""

import functools
import weakref
from threading import get_ident
from typing import TYPE_CHECKING, Any

import numpy as np

from stoker.compiler import examples
from stoker.compiler.errors import Mismatch
from stoker.compiler.graph.keeping import Keeper
from stoker.compiler.lazy.values import Prepared, eagerly, given, is_pending
from stoker.compiler.memo import execution, results, sites
from stoker.compiler.memo.arguments import Inputs, Unkeyable, signature
from stoker.compiler.memo.calls import Call, Objects
from stoker.compiler.memo.cuts import BYTE_SECONDS
from stoker.compiler.memo.keeping import Librarian, Observer, cpu_clock, keying_seconds
from stoker.compiler.memo.quiet import WarningWatch
from stoker.compiler.memo.records import MISSING
from stoker.compiler.memo.results import DERIVED, KIND, NEW, NOTHING, RELATION, SAME, SECONDS, SMALL
from stoker.compiler.memo.settings import (
    ALL_SETTINGS,
    NUMPY_SETTINGS,
    SettingsWatch,
    key_of,
    label_of,
    slow_settings,
)
from stoker.compiler.memo.sites import CallSite
from stoker.compiler.memo.tracked import Memory, Tracked
from stoker.compiler.registry import Op

if TYPE_CHECKING:
    from stoker.compiler.lazy.run import LazyRun

_MAX_CALLS = 512
"""How many calls of one sample are traced."""
_MAX_OCCURRENCES, _MAX_RECORDS = 64, 256
_CHECKED_RUNS = 2
_SHARED = {int, bool, type(None)}
"""Equal values of these classes may be one object, so an id does not tell where one came from."""
_UNTIMED_BYTES = 1 << 20
"""Bigger real arguments are copied only for a call that has proved much slower than that."""

CallSites = dict[Any, CallSite]
"""A run's sites. They may be handed on to the next epoch's run."""


class Tracer:
    """The state of one lazy run's traced calls."""

    records = 0
    """The size of the batch, if each "sample" is really one. A loop's turns then share sites."""

    def __init__(self, run: "LazyRun", keeper: Keeper, known_sites: CallSites) -> None:
        self.run: LazyRun = weakref.proxy(run)  # a cycle would keep the cache's memory for longer
        self.keeper, self.sites = keeper, known_sites
        self.librarian = Librarian(keeper.cache)
        self.settings, self._numpy_settings = map(SettingsWatch, (ALL_SETTINGS, NUMPY_SETTINGS))
        self.warnings = WarningWatch()
        self.last_refusal: tuple[Any, str] = None, ""
        """The latest place where a call was not traced, and why."""
        self._labels: dict[Op, str | None] = {}
        self._turns: dict[Any, int] = {}
        """How often this sample has called each function at each place."""
        self._small_results: dict[int, Any] = {}
        self._awaits_repeats = False
        """Whether this sample has had a call that may be traced once it has proved constant."""
        self.order = 0
        """How many calls have been traced."""
        self._last_order = self._thread = 0

    def begin_batch(self) -> None:
        slow = slow_settings()
        self.settings.begin_batch(slow)
        self._numpy_settings.begin_batch(slow)

    def begin_sample(self) -> None:
        self.librarian.end_sample()
        self._small_results.clear()
        self._awaits_repeats = False
        self._turns.clear()
        self.librarian.is_slow = self.keeper.is_slow
        calls = _MAX_CALLS * (_MAX_RECORDS if self.records else 1)
        self._last_order, self._thread = self.order + calls, get_ident()

    def watch(self, observer: Observer | None) -> None:
        """Begin a sample to learn from, or with None end it."""
        self.keeper.watch(observer is not None)
        self.librarian.observer = observer

    def site_of(self, op: Op) -> CallSite | None:
        """Return the site of the call that is being prepared, or None if that is closed."""
        if get_ident() != self._thread:  # as for a generator that the dataset hands on
            return None
        place = self.run.site, op
        turn = self._turns[place] = self._turns.get(place, 0) + 1
        count = 1 if self.records else turn
        if count > _MAX_OCCURRENCES:
            return None
        if (site := self.sites.get((place, count))) is None:
            site = self.sites[place, count] = self._new_site(op, count)
        if self.records:
            site.count_visit(self.records, is_same_batch=turn > 1)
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

    def _new_site(self, op: Op, count: int) -> CallSite:
        run = self.run
        name = f"{op.name} {run.line_of(run.site)} {run.site[2]} {count}"
        site = CallSite(name, run.users_line(), run.relay())
        site.may_start = not op.name.startswith("operator.")
        if self.librarian.cache.is_closed(name):
            site.close(sites.POOR)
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
        has_proxy = arguments and type(arguments[0]) is Tracked and arguments[0].value is None
        if not (
            has_proxy or site.may_start or any(map(is_pending, (*arguments, *keywords.values())))
        ):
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
        inputs = Inputs(takes_images=op.copies_images, max_bytes=site.copy_limit or _UNTIMED_BYTES)
        try:
            text, frozen, named = inputs.freeze_all(arguments, keywords)
        except Unkeyable:
            is_worth_timing = inputs.is_too_big and not (site.copy_limit or site.follows_draw)
            is_worth_timing &= op.name not in execution.ELEMENTWISE
            return self._timed(site, function, arguments, keywords) if is_worth_timing else None
        is_numpy = op.is_numpy and inputs.has_only_arrays
        settings = (self._numpy_settings if is_numpy else self.settings).current()
        label = self._labels[op] if op in self._labels else self.label(op)
        if not (settings.text and label) or not (is_numpy or not op.guard or op.guard.holds()):
            return None
        if op.writes and not execution.may_write(frozen, inputs):
            return None
        key = decoded_key or key_of(f"{label} {settings.text} {text}")
        self.order = order = self.order + 1
        call = Call(key, site, order, settings, function, frozen, named, inputs.refs, inputs.files)
        entry = self.librarian.known.get(key)
        if entry is None and inputs.manifest is None:
            entry = self.librarian.look_up(key, site)
        if entry is not None and (entry[RELATION] == SMALL or results.kind_named(entry[KIND])):
            call.entry = entry
            return given(self._result(call, inputs, arguments, None))
        if decoded_key and (value := self.librarian.value_alone(call)) is not MISSING:
            return given(value)
        if not op.allows(arguments, keywords):
            site.count_failure()
        elif order <= self._last_order and self._is_admitted(call, inputs):
            call.is_decoder = bool(decoded_key)
            if not execution.depends_on_temporaries(call, op, inputs):
                return functools.partial(self._execute, call, op, inputs, arguments, keywords)
            site.count_failure()
        return None

    def _timed(self, site: CallSite, function: Any, arguments: Any, keywords: Any) -> Prepared:
        eager = self.run.from_site(eagerly(function, arguments, keywords))

        def run() -> Any:
            started, result = cpu_clock(), eager()
            site.copy_limit = max(1, int((cpu_clock() - started) / BYTE_SECONDS / 8))
            return result

        return run

    def _is_admitted(self, call: Call, inputs: Inputs) -> bool:
        """Decide whether to trace a call that is new, and find its manifest."""
        site, librarian = call.site, self.librarian
        if call.refs:
            site.may_start, site.takes_proxies = False, True
        if inputs.manifest is None and not librarian.cache.wants(site.record_size):
            librarian.gains += 1  # the cache is full or paused, and other samples may be in it
            librarian.refusals += 1
            self.run.credit()
            if inputs.copied:
                site.count_try(is_refused=True)
            return False
        if site.follows_draw is not False:
            if self._awaits_repeats:  # so an argument may yet become a traced result
                return False
            own = signature([call.arguments, call.keywords], self._small_results)
            if not site.looks_constant(call, own):
                self.last_refusal = self.run.site, sites.RANDOM
                self._awaits_repeats |= not site.closed_because
                return False
        if not call.refs:
            site.count_try()
        call.manifest = inputs.manifest or librarian.begin_manifest(
            call, self.run.files.sample_name
        )
        return call.manifest is not None

    def _result(self, call: Call, inputs: Inputs, arguments: Any, objects: Objects | None) -> Any:
        """Return what the dataset gets from a call. `objects` has the result, if it has run."""
        how, memories = call.entry[RELATION], inputs.memories
        call.site.uses += 1
        is_write = how in (SAME, NOTHING)
        if is_write or inputs.has_handles:
            for memory in memories:
                if memory.root.is_handle or (is_write and memory is memories[0]):
                    memory.version = call
                    memory.objects = None if objects is None else memory.objects
        if how == SMALL:
            self.librarian.note_small(call)
            value = results.value_in(call.entry) if objects is None else objects[call]
            if type(value) not in _SHARED:
                self._small_results[id(value)] = value
            return value
        if is_write:
            call.parent = memories[0].root
            return arguments[0] if how == SAME else None
        kind: Any = results.kind_named(call.entry[KIND])
        if how == NEW:
            call.is_handle = kind is not np.ndarray and results.is_handle(kind)
            return Tracked(Memory(call, self.librarian, objects), call, kind)
        memory = memories[0]
        call.parent = memory.root
        memory.is_read_only |= how == DERIVED and not memory.root.is_handle
        if objects and memory.objects:
            memory.objects |= objects
        return Tracked(memory, call, kind)

    def _execute(self, call: Call, op: Op, inputs: Inputs, arguments: Any, keywords: Any) -> Any:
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
            if execution.may_hold_copies(call, op, result):
                return site.relay(eagerly(call.function, arguments, keywords))
            return result
        assert call.manifest is not None
        if inputs.copied or inputs.own_sources:
            entry[SECONDS] -= keying_seconds(inputs, is_decoder=call.is_decoder)
        entry[SECONDS] = round(entry[SECONDS], 6)
        call.entry = call.manifest.entries[call.key] = entry
        return self._result(call, inputs, arguments, {call: result})
