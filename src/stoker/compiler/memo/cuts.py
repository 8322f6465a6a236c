"""Choosing the step after which a sample's calls run eagerly in every epoch. Any process.

An earlier cut is better if more samples then fit in the cache, or if the calls after it are
quicker to run than to skip. Nothing here can change a result.
"""

import operator
from collections.abc import Iterable

from stoker.compiler.memo.calls import Call
from stoker.compiler.memo.results import RELATION, SECONDS, SIZE, SMALL
from stoker.compiler.memo.sites import CallSite

STEP_SECONDS = 25e-6
"""The rough cost of skipping a call, together with what timing it adds to its time."""
FETCH_SECONDS = 15e-6
BYTE_SECONDS = 0.2e-9
"""The rough cost of fetching a value, and of each of its bytes."""
_MARGIN = 50e-6
"""How many seconds more than the present cut an earlier one must save a sample."""
_VOTES = 3


def gain_of(chain: Iterable[Call], size: int) -> float:
    """Return the seconds that a hit saves on those calls, with a record of that size."""
    saved: float = sum(call.entry[SECONDS] - STEP_SECONDS for call in chain)
    return saved - FETCH_SECONDS - size * BYTE_SECONDS


def _connected(ends: list[Call]) -> list[list[Call]]:
    """Return the calls that lead to `ends`, in order, in groups that share no value."""
    links: dict[Call, list[Call]] = {call: [] for call in ends}
    for call in (found := [*links]):
        for needed in (x for ref in call.refs for x in ref):
            if needed not in links:
                found.append(needed)
            links[call].append(needed)
            links.setdefault(needed, []).append(call)
    groups, left = [], dict.fromkeys(found)
    while left:
        for call in (group := [left.popitem()[0]]):
            for linked in links[call]:
                if linked in left:
                    del left[linked]
                    group.append(linked)
        groups.append(sorted(group, key=operator.attrgetter("order")))
    return groups


def _benefits(calls: list[Call], ends: list[Call], room: float) -> list[float]:
    """Return the seconds that a cut after each call saves a sample, given the share that fits."""
    last_use = {ref.version: at for at, call in enumerate(calls) for ref in call.refs}
    last_use |= {x: len(calls) for x in ends if x.entry[RELATION] != SMALL}
    benefits, saved = [], 0.0
    stored: list[Call] = []
    for at, call in enumerate(calls):
        saved += call.entry[SECONDS] - STEP_SECONDS
        stored = [x for x in (*stored, call) if last_use.get(x, at) > at]
        size = sum(x.entry[SIZE] for x in stored)
        gain = saved - FETCH_SECONDS * len(stored) - size * BYTE_SECONDS
        has_record = not any(x.root.is_handle for x in stored)
        benefits.append(gain * min(1.0, room / max(1, size)) * has_record)
    return benefits


def sites_to_close(ends: list[Call], room: float) -> list[CallSite]:
    """Return the sites that have come after the best cut in several samples in a row.

    `ends` are the calls whose results one sample needed, and `room` is its share of the cache.
    """
    before: set[CallSite] = set()
    after: set[CallSite] = set()
    for calls in _connected(ends):
        benefits = _benefits(calls, ends, room)
        is_better = (best := max(benefits)) > _MARGIN + max(0.0, benefits[-1])
        count = benefits.index(best) + 1 if is_better else len(calls)
        before.update(call.site for call in calls[:count])
        after.update(call.site for call in calls[count:])
        if is_better:
            calls[0].site.count_gain()  # it must still be traced when the cut is made
    for site in before | after:
        site.votes = 0 if site in before else site.votes + 1
    return [site for site in after if site.votes >= _VOTES]
