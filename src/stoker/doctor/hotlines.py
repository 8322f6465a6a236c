"""Finds the lines of the user's code where loading spends its time. Runs in a trial's process."""

import inspect
import linecache
from collections import defaultdict
from collections.abc import Callable
from types import FrameType
from typing import Any

from stoker.metrics import clock
from stoker.pools import is_users_module
from stoker.system import signals

_TICK_SECONDS = 0.001
_SHOWN = 8
_STEPS = "__call__", "forward"
_ENTRIES = ("__getitem__", "__getitems__", "__iter__", "__next__")


Place = tuple[str, int, str]
"""A file, a line, and the transform that the line was running, if any."""


def _blamed(frame: FrameType | None) -> Place | None:
    """Return the innermost line in the user's own files, or else in a library's dataset."""
    entry, step = None, ""
    while frame is not None and frame.f_code is not hottest.__code__:
        code, place = frame.f_code, (frame.f_code.co_filename, frame.f_lineno or 0, step)
        if is_users_module(frame.f_globals.get("__name__")):
            return place
        ours = frame.f_globals.get("__name__", "").startswith(("stoker", "torch.utils.data.datal"))
        if entry is None and code.co_name in _ENTRIES and not ours:
            entry = place
        if code.co_name in _STEPS and (transform := frame.f_locals.get("self")) is not None:
            is_list = inspect.getattr_static(transform, "transforms", None) is not None
            step = step if is_list else type(transform).__name__
        frame = frame.f_back
    return entry


def hottest(work: Callable[[], object]) -> list[dict[str, Any]]:
    """Run `work` and return its costliest lines by wall time, so that waiting on I/O counts."""
    seconds: dict[Place | None, float] = defaultdict(float)
    last = clock()

    def on_tick(frame: FrameType | None) -> None:
        nonlocal last
        # Ticks merge during a long call into C, so each counts for the time since the one before.
        now = clock()
        seconds[_blamed(frame)] += now - last
        last = now

    with signals.ticking(_TICK_SECONDS, on_tick):
        work()
    total = sum(seconds.values())
    ranked = sorted(((time, place) for place, time in seconds.items() if place), reverse=True)
    return [
        {
            "share": time / total,
            "file": file,
            "line": line,
            "step": step,
            "code": linecache.getline(file, line).strip(),
        }
        for time, (file, line, step) in ranked[:_SHOWN]
        if time > 0.02 * total
    ]
