"""The graph's node for a call of a library's own function, and computing one later. Any process.

A call that returns new memory is that memory's *root*. Each call that then writes to the memory is
a new *version* of it, and a record holds the root's object at one version. A *view* is never
stored: its call runs again on the root's object, which gives it the same strides and aliases.

A root that has no record format, such as an open archive, is a *handle*. Any call may change a
handle unseen, so each one counts as a write.
"""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from stoker.compiler.graph.sources import Source
from stoker.compiler.memo.records import MISSING
from stoker.compiler.memo.settings import Settings, run_under

if TYPE_CHECKING:
    from stoker.compiler.memo.keeping import Manifest
    from stoker.compiler.memo.sites import CallSite

Objects = dict["Call", Any]
"""The object of a root, and those of its views that have been made, by the call of each."""


class Ref(NamedTuple):
    """An argument that is the result of a call, with its memory at one version."""

    value: "Call"
    version: "Call"


class Frozen(NamedTuple):
    """An argument that is keyed by its contents, and that can be made again as it is now."""

    text: str
    recipe: str
    """The part of `text` that would be the same for every file."""
    now: Callable[[], Any]
    later: Callable[[], Any]
    source: Source | None = None
    is_unchanged: Callable[[], bool] | None = None
    """Checks a file that the library reads by its name."""


class Call:
    """A call with its arguments frozen. `entry` describes its result, once that is known."""

    entry: list[Any]
    parent: "Call | None" = None
    """The root whose memory its result is a view of."""
    manifest: "Manifest | None" = None
    """The manifest that describes it, if it has run in this sample."""
    is_handle = is_stored = is_decoder = False

    def __init__(
        self,
        key: str,
        site: "CallSite",
        order: int,
        settings: Settings,
        function: Any,
        arguments: list[Any],
        keywords: dict[str, Any],
        refs: list[Ref],
        files: tuple[Frozen, ...],
    ) -> None:
        self.key, self.site, self.order, self.settings = key, site, order, settings
        self.function, self.arguments, self.keywords = function, arguments, keywords
        self.refs = refs
        self.files = files
        """The files that it, or any call before it, has read."""

    @property
    def root(self) -> "Call":
        return self.parent or self

    def has_same_files(self) -> bool:
        """Return whether the files that a library reads by name still match the key."""
        return all(x.is_unchanged() for x in self.files if x.is_unchanged)

    def bound(self, resolve: Callable[[Any], Any]) -> "functools.partial[Any]":
        """Return the call, with what `resolve` gives for each `Ref` and `Frozen`."""
        arguments = [_thawed(x, resolve) if type(x) in _THAWED else x for x in self.arguments]
        keywords = self.keywords and _thawed(self.keywords, resolve)
        return functools.partial(self.function, *arguments, **keywords)

    def ancestors(self) -> "list[Call]":
        """Return this call and all that it needs, back to the values that have records."""
        found, seen = [self], {self}
        for call in found:
            for ref in call.refs:
                for needed in ref:
                    if needed not in seen and not needed.is_stored:
                        seen.add(needed)
                        found.append(needed)
        return found


_THAWED = {Ref, Frozen, list, tuple, dict}


def _thawed(value: Any, resolve: Callable[[Any], Any]) -> Any:
    kind = type(value)
    if kind is Ref or kind is Frozen:
        return resolve(value)
    if kind is list or kind is tuple:
        return kind([_thawed(x, resolve) for x in value])
    return {key: _thawed(x, resolve) for key, x in value.items()} if kind is dict else value


def object_of(value: Call, objects: Objects) -> Any:
    """Return the object of a root or of one of its views, which is made if need be."""
    if value not in objects:
        base = object_of(value.refs[0].value, objects)
        make = value.bound(lambda x: base if type(x) is Ref else x.later())
        objects[value] = run_under(value.settings, make)
    return objects[value]


def replay(root: Call, version: Call, read: Callable[[Call], Any]) -> Objects:
    """Compute a memory at one version, from records and from the calls that lead to it.

    The calls run in their first order, on objects of their own. So they cannot fail, and nothing
    that the dataset has done since to other results affects them.
    """
    calls: set[Call] = set()
    loaded: dict[Call, tuple[Call, Any]] = {}
    wanted = [(root, version)]
    for memory, call in wanted:
        if not memory.is_handle and (value := read(call)) is not MISSING:
            loaded[call] = memory, value
        elif call not in calls:
            calls.add(call)
            needs = dict.fromkeys((x.value.root, x.version) for x in call.refs)
            wanted += [x for x in needs if x not in wanted]
    memories: dict[Call, Objects] = {}

    def resolve(x: Any) -> Any:
        return object_of(x.value, memories[x.value.root]) if type(x) is Ref else x.later()

    for call in sorted({*calls, *loaded}, key=lambda x: x.order):
        if call in calls:
            result = run_under(call.settings, lambda x: x.bound(resolve)(), call)
            memories.setdefault(call.root, {})[call] = result
        if call in loaded:
            memory, value = loaded[call]
            memories[memory] = {memory: value}
    return memories[root]
