"""What the deferred mode has met in this process. It steers choices, never data. Any process."""

import sys
from typing import NamedTuple

TWIN_MARK = "stoker.compiler.lazy.calls"
"""The module among the constants of every rewritten function."""


class Place(NamedTuple):
    """A line that needed a real image, and the transform that it is part of."""

    file: str
    line: int
    owner: str


class Log:
    def __init__(self) -> None:
        self.steps = 0
        """How many have been put off."""
        self.files = 0
        """How many have been opened."""
        self.one_offs = 0
        """How often something was done that is slow and done only once."""
        self.places: set[Place] | None = None
        """They are noted while this is a set."""
        self.fault: str | None = None
        """A difference from the installed library. Nothing is put off after one."""

    def note_place(self) -> None:
        if (places := self.places) is None:
            return
        frame, mark, twins = sys._getframe(), sys.modules[TWIN_MARK], []
        while frame := frame.f_back:  # type: ignore[assignment]
            if any(constant is mark for constant in frame.f_code.co_consts):
                twins.append(frame)
        names = [getattr(x.f_code, "co_qualname", x.f_code.co_name).split(".") for x in twins]
        owners = (
            x[-2] for x in names if len(x) > 1 and x[-1] in ("forward", "__call__", "transform")
        )
        if twins:
            places.add(Place(twins[0].f_code.co_filename, twins[0].f_lineno, next(owners, "")))


LOG = Log()
