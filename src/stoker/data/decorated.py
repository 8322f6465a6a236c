"""Pickling a function whose name a decorator has taken over. Any process."""

import contextlib
import operator
import sys
import types


def rename_if_replaced(function: object, wrapper: object, attribute: str) -> None:
    """Point pickle at `wrapper.attribute` if the function's own name now means `wrapper`.

    Pickle sends a function as its name, and refuses if that name leads to another object.
    """
    if isinstance(function, types.FunctionType):
        with contextlib.suppress(AttributeError, KeyError):
            name = function.__qualname__
            if operator.attrgetter(name)(sys.modules[function.__module__]) is wrapper:
                function.__qualname__ = f"{name}.{attribute}"
