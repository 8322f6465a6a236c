"""Caching a call of an object that is pure in its arguments and its own state. Any process.

Examples are a tokenizer, and the fixed steps at the start of a library's `Compose`. The object may
change before a deferred call would run, so a hit loads the result at once.
"""

from collections.abc import Callable
from typing import Any

from stoker.compiler.lazy.run import LazyRun
from stoker.compiler.memo import records
from stoker.compiler.memo.arguments import Inputs, Unkeyable, signature
from stoker.compiler.memo.calls import Call, Ref, key_of
from stoker.compiler.memo.execution import digest_of
from stoker.compiler.memo.keeping import cpu_clock, gain_of, keying_seconds
from stoker.compiler.memo.records import MISSING
from stoker.compiler.memo.results import NEW, relation, size_of
from stoker.compiler.memo.sites import CallSite
from stoker.compiler.memo.tracer import Tracer
from stoker.compiler.registry import Op

_CHECKED_RUNS = 2
_MAX_COPIED_BYTES = 64 << 20


def site_for(run: LazyRun, op: Op) -> CallSite | None:
    """Return the site of the call that a lowering has got, or None if it is not worth caching."""
    site = None if run.tracer is None else run.tracer.site_of(op)
    return site if site is not None and site.may_start else None


def result_of(
    run: LazyRun, site: CallSite, op: Op, state: str, function: Callable[..., Any], *data: Any
) -> Any:
    """Return `function(*data)`, from the cache if possible, or `MISSING` having done nothing.

    `state` must cover all else that the result depends
    on. The data may hold proxies, and the `Frozen` paths of `lazy.readers.named_file`. The function
    must change nothing, and the result's parts need record formats.
    """
    tracer = run.tracer
    assert tracer is not None
    settings, label = tracer.settings.current(), tracer.label(op)
    inputs = Inputs(takes_images=True, max_bytes=_MAX_COPIED_BYTES)
    try:
        text, frozen, _ = inputs.freeze_all(data, {})
    except Unkeyable:
        return MISSING
    if not (settings.text and label):
        return MISSING
    key = key_of(f"whole 1 {label} {settings.text} {state} {text}")
    librarian = tracer.librarian
    if (value := records.load(librarian.cache, int(key, 16))) is not MISSING:
        librarian.count_recurrence(site)
        librarian.count([x.source for x in inputs.files], is_hit=True)
        if librarian.observer is not None:
            librarian.observer(site, size_of(value), site.last_gain)
        return value
    if not librarian.cache.wants(site.record_size):
        librarian.gains += 1
        return MISSING
    call = Call(key, site, 0, settings, function, frozen, {}, inputs.refs, inputs.files)
    if site.follows_draw is not False and not site.looks_constant(call, [state, signature(frozen)]):
        return MISSING
    if not librarian.admits(call, run.files.sample_name):
        return MISSING
    return _compute(tracer, call, inputs)


def _compute(tracer: Tracer, call: Call, inputs: Inputs) -> Any:
    site, memories = call.site, {x.root: x for x in inputs.memories}
    site.runs += 1
    reachable = [x.object_of(x.root) for x in inputs.memories] + inputs.copied
    before = [*map(digest_of, reachable)] if site.runs <= _CHECKED_RUNS else None
    is_apart, started = False, cpu_clock()
    try:
        prepared = call.bound(
            lambda x: memories[x.value.root].object_of(x.value) if type(x) is Ref else x.now()
        )
        result, is_quiet = tracer.warnings.call(site, tracer.run.from_site(prepared))
        seconds = cpu_clock() - started
        is_intact = before is None or before == [*map(digest_of, reachable)]
        is_apart = is_intact and relation(result, reachable, is_fresh=True, may_view=False) == NEW
    finally:
        if not is_apart:
            for memory in inputs.memories:
                memory.release(is_keyed=False)
    if is_apart and is_quiet and all(x.is_unchanged() for x in call.files if x.is_unchanged):
        call.entry = [NEW, seconds - keying_seconds(inputs), size_of(result)]
        site.count_try()
        site.last_gain = gain_of(call.ancestors(), size_of(result))
        tracer.librarian.store(call, result)
    return result
