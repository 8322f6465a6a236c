"""Caching a call of an object that is pure in its arguments and its own state. Any process.

Examples are a tokenizer, and the fixed steps at the start of a library's `Compose`. The object may
change before a deferred call would run, so a hit loads the result at once. Each miss is watched,
and is stored only if it has done nothing but compute its result.
"""

import collections
import contextlib
import functools
import logging
import statistics
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from stoker.compiler.lazy.run import LazyRun
from stoker.compiler.memo import records, sites
from stoker.compiler.memo.arguments import Inputs, Unkeyable, signature
from stoker.compiler.memo.calls import Call
from stoker.compiler.memo.cuts import gain_of
from stoker.compiler.memo.execution import digest_of
from stoker.compiler.memo.keeping import cpu_clock, keying_seconds
from stoker.compiler.memo.records import MISSING
from stoker.compiler.memo.results import NEW, SIZE
from stoker.compiler.memo.settings import key_of
from stoker.compiler.memo.sites import CallSite
from stoker.compiler.memo.tracer import Tracer
from stoker.compiler.registry import OPS, Op
from stoker.introspect import generators
from stoker.introspect.fingerprints import generator_digest
from stoker.introspect.libraries import is_unpatched, package_of

_CHECKED_RUNS, _JUDGED_RUNS = 2, 7
_HIT_SECONDS = 600e-6
"""The rough cost of a hit, with its share of the miss before it."""
_QUICK = "is too quick to be worth caching"
_MAX_DESCRIPTIONS = 32
"""A site closes if it has needed so many in one epoch, as for an object made for each sample."""


class Subject:
    """An object whose calls are cached, as it was when it was described.

    A subclass takes the object, and raises `Unkeyable` unless it knows all about it.
    """

    text: str
    """Covers all of the object's state that a result depends on."""
    arrays: list[Any] = []  # noqa: RUF012
    """The object's own arrays, with which a stored result must share no memory."""
    logger: logging.Logger | None = None
    """The logger to which a call may write."""

    is_known_pure = False
    """Whether no call edits its arguments or draws, so that only the first are checked for that."""
    load = staticmethod(records.load)

    def is_current(self) -> bool:
        raise NotImplementedError

    def generators(self) -> list[Any]:
        """Return the generators that a call could reach."""
        return [*generators.GLOBALS.values()]

    def to_plain(self, result: Any) -> Any:
        """Return what is stored of a result, or raise `ValueError`."""
        return result

    def from_plain(self, plain: Any) -> Any:
        """Return the result of a hit."""
        return plain

    def count_unstorable(self) -> None:
        """Hear of a result that has no record."""


S = TypeVar("S", bound=Subject)


class _Subjects:
    def __init__(self) -> None:
        self.by_id: dict[int, tuple[Any, Any]] = {}
        self.descriptions: collections.Counter[CallSite] = collections.Counter()
        self.savings: dict[CallSite, list[float]] = collections.defaultdict(list)


_SUBJECTS: "weakref.WeakKeyDictionary[Tracer, _Subjects]" = weakref.WeakKeyDictionary()


def define_method(owner: type, name: str, lower: Callable[..., Any], **details: Any) -> None:
    """Add an entry for a method that only its lowering knows anything about."""
    function = vars(owner).get(name)
    if function is not None and is_unpatched(function, owner):
        label = f"{package_of(owner)}.{owner.__name__}.{name}"
        OPS[id(function)] = Op(
            label, function, None, lower=lower, lowers_real_values=True, **details
        )


def subject_for(
    run: LazyRun, function: Any, owner: Any, kind: Callable[[Any], S]
) -> tuple[CallSite, S] | None:
    """Return the site of a call and its object's description, or None if it is not to be cached."""
    tracer = run.tracer
    if tracer is None or (site := run.starting_site(OPS[id(function)])) is None:
        return None
    subjects = _SUBJECTS.get(tracer) or _SUBJECTS.setdefault(tracer, _Subjects())
    if (known := subjects.by_id.get(id(owner))) is not None and known[1].is_current():
        return site, known[1]
    subjects.descriptions[site] += 1
    if subjects.descriptions[site] > _MAX_DESCRIPTIONS:
        site.close(sites.UNKNOWN)
    run.count_one_off()
    try:
        subject = kind(owner)
    except Exception:  # `Unkeyable`, or a version of the library that has other attributes
        return None
    subjects.by_id[id(owner)] = owner, subject
    return site, subject


def result_of(
    run: LazyRun,
    site: CallSite,
    method: Any,
    subject: Subject,
    options: str,
    function: Callable[..., Any],
    *data: Any,
) -> Any:
    """Return `function(*data)`, from the cache if possible, or `MISSING` having done nothing.

    `options` must cover what else the result depends on, besides the subject. The data may hold
    proxies, and the paths of `lazy.readers.named_file`. The function gets copies of its containers.
    """
    tracer = run.tracer
    assert tracer is not None
    settings, label = tracer.settings.current(), tracer.label(OPS[id(method)])
    inputs = Inputs(takes_images=True)
    try:
        text, frozen, _ = inputs.freeze_all(data, {})
    except Unkeyable:
        return MISSING
    if not (settings.text and label):
        return MISSING
    if subject.logger is not None:
        options = f"{options} {subject.logger.isEnabledFor(logging.WARNING)}"
    key = key_of(f"whole 1 {label} {settings.text} {subject.text} {options} {text}")
    librarian = tracer.librarian
    if (plain := subject.load(librarian.cache, int(key, 16))) is not MISSING:
        librarian.count_recurrence(site)
        librarian.saved_seconds += site.last_gain
        librarian.count([x.source for x in inputs.files], is_hit=True)
        if librarian.observer is not None:
            librarian.observer(site, _size_of(plain), site.last_gain)
        return subject.from_plain(plain)
    if not librarian.cache.wants(site.record_size):
        librarian.gains += 1
        librarian.refusals += 1
        return MISSING
    call = Call(
        key, site, tracer.order + 1, settings, function, frozen, {}, inputs.refs, inputs.files
    )
    if site.follows_draw is not False and not site.looks_constant(
        call, [subject.text, options, signature(frozen)]
    ):
        return MISSING
    if not librarian.admits(call, run.files.sample_name):
        return MISSING
    return _compute(tracer, call, subject, inputs)


def _size_of(plain: Any) -> int:
    return len(plain) if type(plain) is bytes else sum(map(len, records.encode(plain)))


@contextlib.contextmanager
def _listening(logger: logging.Logger | None) -> Iterator[list[Any]]:
    """Collect what is logged, while each message takes its usual course."""
    heard: list[Any] = []
    # Without a handler of its own, a logger would have used Python's last resort.
    while logger is not None and not logger.handlers:
        logger = logger.parent
    if logger is None:
        yield heard
        return
    listener = logging.Handler()
    listener.emit = heard.append  # type: ignore[method-assign, assignment]
    logger.addHandler(listener)
    try:
        yield heard
    finally:
        logger.removeHandler(listener)


def _compute(tracer: Tracer, call: Call, subject: Subject, inputs: Inputs) -> Any:
    """Make a new call, and store its result if a hit would do just what the call did."""
    site = call.site
    site.runs += 1
    site.count_try()
    reachable = [x.object_of(x.root) for x in inputs.memories] + inputs.copied
    is_checked = site.runs <= _CHECKED_RUNS or not subject.is_known_pure
    checked, watched = (reachable, subject.generators()) if is_checked else ([], [])
    digests, draws = [*map(digest_of, checked)], [*map(generator_digest, watched)]
    is_intact = is_apart = False
    started = cpu_clock()
    try:
        prepared = call.bound(inputs.current)
        with _listening(subject.logger) as logged:
            result, is_quiet = tracer.warnings.call(
                site.origin, functools.partial(site.relay, prepared)
            )
        seconds = cpu_clock() - started
        is_intact = digests == [*map(digest_of, checked)]
        plain = _separate(subject, result, reachable)
        is_apart = is_intact and plain is not MISSING
    finally:
        if not is_apart:  # the result may be a view of an argument, which is then the one to store
            for memory in inputs.memories:
                memory.release(is_keyed=is_intact)
    if logged:  # a message that is logged only once would make later calls look quiet
        site.close(sites.UNKNOWN)
    is_pure = is_apart and is_quiet and not logged and draws == [*map(generator_digest, watched)]
    if is_pure and inputs.are_unchanged() and call.has_same_files():
        started = time.perf_counter()
        if subject.is_current():
            costs = time.perf_counter() - started + _HIT_SECONDS + keying_seconds(inputs)
            call.entry = [NEW, _judge(tracer, call, seconds - costs), _size_of(plain)]
            site.last_gain = gain_of(call.ancestors(), call.entry[SIZE])
            tracer.librarian.store(call, plain)
    return result


def _judge(tracer: Tracer, call: Call, saved: float) -> float:
    """Return the seconds that the site's calls usually save, and close it if they save none.

    A miss costs more than a hit does, so a site's results are stored either all or not at all.
    """
    savings = _SUBJECTS[tracer].savings[call.site]
    if len(savings) < _JUDGED_RUNS:
        savings.append(saved)
    usual = statistics.median_low(savings)
    if len(savings) == _JUDGED_RUNS and usual <= 0 and not call.refs:
        call.site.close(_QUICK)
    return usual


def _separate(subject: Subject, result: Any, arguments: list[Any]) -> Any:
    """Return a result's plain form, or `MISSING` if it has none or shares another's memory."""
    try:
        plain = subject.to_plain(result)
        if type(plain) is not bytes:
            records.describe([plain, arguments, subject.arrays])
    except ValueError:
        subject.count_unstorable()
        return MISSING
    return plain
