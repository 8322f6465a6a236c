"""Adding up a clock's readings for each line that loading runs. Runs in a subprocess."""

import inspect
import sys
from collections import defaultdict
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, NamedTuple, TypeVar

from stoker.introspect.libraries import is_users

T = TypeVar("T")

_STEPS = "__call__", "forward"
_ENTRIES = "__getitem__", "__getitems__", "__iter__", "__next__"
_PLUMBING = {"stoker", "torch", "numpy", "pandas", *sys.stdlib_module_names}


class CodePlace(NamedTuple):
    file: str
    first_line: int
    """The line where its function begins."""
    line: int
    step: str = ""
    """The class of the library's transform that the line is running, if any."""

    def in_any_function(self) -> "CodePlace":
        """Drop the function's first line, which moves when a decorated function is rewritten."""
        return self._replace(first_line=0)


def _place_of(frame: FrameType) -> CodePlace:
    return CodePlace(frame.f_code.co_filename, frame.f_code.co_firstlineno, frame.f_lineno)


def _library_caller(frame: FrameType) -> CodePlace | None:
    """Return the line that calls a frame if it is a library's, such as a stage of a stream."""
    if (caller := frame.f_back) is None:
        return None
    package = str(caller.f_globals.get("__name__")).partition(".")[0]
    return None if package in _PLUMBING else _place_of(caller)


class LineClock:
    """Charges the clock to the innermost line of the user's code, or else of a library's dataset.

    `on_call` sees the frame of every call.
    """

    def __init__(
        self, clock: Callable[[], float], on_call: Callable[[FrameType], None] | None = None
    ) -> None:
        self.totals: dict[CodePlace, float] = defaultdict(float)
        """The places, in the order in which they first ran."""
        self._clock, self._observer, self._last = clock, on_call, 0.0
        self._stack: list[tuple[CodePlace, bool]] = []
        """Each open place, and whether it is in the user's code."""
        self._kinds: dict[CodeType, str] = {}

    def run(self, work: Callable[[], T]) -> T:
        sys.settrace(self._on_call)
        try:
            return work()
        finally:
            sys.settrace(None)

    def _kind_of(self, frame: FrameType) -> str:
        module, name = str(frame.f_globals.get("__name__")), frame.f_code.co_name
        if is_users(module):
            return "user"
        if name in _ENTRIES and module.partition(".")[0] not in _PLUMBING:
            return "entry"
        return "step" if name in _STEPS and not module.startswith("stoker") else ""

    def _on_call(self, frame: FrameType, _event: str, _argument: Any) -> Any:
        if self._observer is not None:
            self._observer(frame)
        code = frame.f_code
        if (kind := self._kinds.get(code)) is None:
            kind = self._kinds[code] = self._kind_of(frame)
        if not kind:
            return None
        self._charge()
        is_opened = self._open(frame, kind)
        self._last = self._clock()
        return self._on_event if is_opened else None

    def _open(self, frame: FrameType, kind: str) -> bool:
        """Begin a place for this call, unless it is a part of the current one."""
        outer, is_in_users = self._stack[-1] if self._stack else (None, False)
        if kind == "step":
            transform = frame.f_locals.get("self")
            is_list = inspect.getattr_static(transform, "transforms", None) is not None
            outer = outer or _library_caller(frame)
            if outer is None or outer.step or is_list or transform is None:
                return False
            frame.f_trace_lines = False
            place = outer._replace(step=type(transform).__name__)
        elif kind == "entry" and (is_in_users or (outer and outer.step)):
            return False
        else:
            place = _place_of(frame)
        self._stack.append((place, is_in_users or kind == "user"))
        return True

    def _on_event(self, frame: FrameType, event: str, _argument: Any) -> Any:
        self._charge()
        if event == "return":
            self._stack.pop()
        elif event == "line":
            place, is_in_users = self._stack[-1]
            self._stack[-1] = place._replace(line=frame.f_lineno), is_in_users
        self._last = self._clock()
        return self._on_event

    def _charge(self) -> None:
        now = self._clock()
        if self._stack:
            self.totals[self._stack[-1][0]] += now - self._last
