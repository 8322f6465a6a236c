"""The ways in which a compiled run ends early. Any process.

They are no `Exception`s, so that no handler that is meant for the user's errors catches them.
"""

from typing import Any


class Unsupported(BaseException):
    """The code does something that has no rule, so it has to run as written."""

    def __init__(self, reason: str, cure: str = "") -> None:
        self.reason, self.cure = reason, cure


class Mismatch(BaseException):
    """A rule gave something else than the installed library does."""


class Diverged(BaseException):
    """The samples go different ways here. Those of `mask` go one, and the others do not."""

    def __init__(self, mask: Any) -> None:
        self.mask = mask


def is_from_binding(error: TypeError) -> bool:
    """Whether the frame that caught it called a function with arguments that do not fit."""
    return error.__traceback__ is not None and error.__traceback__.tb_next is None
