"""The exceptions that end a compiled run early. Any process.

None derives from `Exception`, so no handler that is meant for the user's errors catches them.
"""


class Unsupported(BaseException):
    """The code does something that the compiler does not support, so it has to run eagerly."""

    def __init__(self, reason: str, cure: str = "") -> None:
        self.reason, self.cure = reason, cure


class Mismatch(BaseException):
    """A registry entry gave a different result from the installed library."""


class Diverged(BaseException):
    """The samples take different branches here. The argument is a mask of those that take one."""


def is_from_binding(error: TypeError) -> bool:
    """Return whether the error is for arguments that do not fit the function just called."""
    return error.__traceback__ is not None and error.__traceback__.tb_next is None
