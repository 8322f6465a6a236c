"""Releases the resources that a forked child must not keep. Runs in every process.

A child that inherits one of stoker's descriptors keeps a channel open after its owner has died, and
a child that inherits an idle buffer keeps its memory allocated. So every such object registers
here, and one fork hook releases them all in each child.
"""

import contextlib
import os
import sys
import threading
import weakref
from collections.abc import Iterator
from typing import Protocol


class Inherited(Protocol):
    def disown(self) -> None:
        """Release this resource in a forked child, without disturbing the parent's use of it."""


count = 0
"""A count that rises at each fork. Memory held while it changed may be in use in a child."""

_registered: weakref.WeakSet[Inherited] = weakref.WeakSet()
_thread = threading.local()


def register(resource: Inherited) -> None:
    _registered.add(resource)


@contextlib.contextmanager
def keeping(*resources: object) -> Iterator[None]:
    """Let the child that this thread forks next keep `resources`."""
    _thread.kept = resources
    try:
        yield
    finally:
        _thread.kept = ()


def flush_output() -> None:
    """Flush the standard streams. Text still buffered at a fork would be printed twice."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()


def _before() -> None:
    global count
    count += 1


def _in_child() -> None:
    kept = {id(resource) for resource in getattr(_thread, "kept", ())}
    _thread.kept = ()
    for resource in list(_registered):
        if id(resource) not in kept:
            _registered.discard(resource)
            resource.disown()


if hasattr(os, "register_at_fork"):
    # Count both before and after the fork, so that a buffer which another thread leases in between
    # is also seen to have been held during a fork.
    os.register_at_fork(before=_before, after_in_parent=_before, after_in_child=_in_child)
