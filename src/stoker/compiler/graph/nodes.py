"""Nodes, which are values that have not been computed yet, and their cache keys. Any process.

A key is derived from a node's fields, so no parameter can be left out of it by mistake. The names
of the primitives and the order of their fields are therefore part of the format of `cache_dir`.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from stoker.compiler.graph.sources import Source


@dataclasses.dataclass(frozen=True)
class Primitive:
    """An operation, with its parameters as fields.

    A key has every field but those with `compare=False`, which the others or the file determine.
    """

    def apply(self, node: "Node", *inputs: Any) -> Any:
        """Compute the node's whole value from the values of its inputs, as the library does."""
        raise NotImplementedError


@functools.cache
def _key_fields(kind: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(kind) if field.compare]


class ValueSpec(NamedTuple):
    """What is known about a value before it is computed."""

    kind: type
    dtype: Any = None
    """The dtype of an array or a tensor, or the mode of an image."""
    shape: Any = None
    """The shape of an array or a tensor, or the width and height of an image."""
    channels: int = 0
    """How many of an image's channels may differ from each other."""


class Memo:
    """The renderer's notes on a node. They change how its value is found, never the value."""

    users = 0
    was_read = False
    value: Any = None
    through_cache: Callable[..., Any] | None = None


class Node(NamedTuple):
    """An image, an array, a tensor or a container of those, as the steps that compute it."""

    primitive: Primitive
    inputs: "tuple[Node, ...]"
    spec: ValueSpec
    source: Source | None
    """The file that its first input, or the node itself, is computed from."""
    depth: int
    memo: Memo

    def then(self, primitive: Primitive, spec: ValueSpec) -> "Node":
        """Return the node that applies a primitive to this one."""
        return Node(primitive, (self,), spec, self.source, self.depth + 1, Memo())

    def chain(self) -> "list[Node]":
        """Return this node, its first input, that node's first input, and so on."""
        nodes = [self]
        while nodes[-1].inputs:
            nodes.append(nodes[-1].inputs[0])
        return nodes

    def recipe(self) -> str:
        """Return, as text, all that the value depends on besides the contents of `source`."""
        primitive, spec = self.primitive, self.spec
        kind: Any = type(primitive)
        fields = map(vars(primitive).get, _key_fields(kind))
        values = [x.hex() if type(x) is bytes else x for x in fields]
        if not self.inputs:
            return " ".join(filter(None, map(str, values)))
        values += map(Node.key, self.inputs[1:])
        parameters = values[0] if len(values) == 1 else tuple(values) or ""
        return f"{self.inputs[0].recipe()} {kind.__name__} {spec.dtype} {spec.shape} {parameters}"

    def key(self) -> int:
        assert self.source is not None, "only a value that comes from a file has a key"
        return self.source.key(self.recipe())

    def by_library(self) -> Any:
        """Compute the value with the libraries' own functions at every step."""
        return self.primitive.apply(self, *(x.by_library() for x in self.inputs))


def leaf(primitive: Primitive, spec: ValueSpec, source: Source | None) -> Node:
    """Return a node that has no input but, perhaps, a file."""
    return Node(primitive, (), spec, source, 0, Memo())
