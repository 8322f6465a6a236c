"""`exclude=`: attributes that workers do without. Found in the trainer, replaced in a worker.

The trainer's object is untouched, so excluding cannot speed up a fork. Names reach through a
`Subset`, and one that does not exist is an error when the loader is made.
"""

import difflib
import types
from collections.abc import Iterable
from typing import Any, NamedTuple, NoReturn

from torch.utils.data import Subset

from stoker.introspect.walk import own_attributes, rebind

_USES = "bool call contains enter eq float getitem index int iter len next setitem array fspath"
_OPERATORS = "add sub mul truediv matmul lt le gt ge"
_replaced: list[Any] = []


class ExcludedError(RuntimeError):
    pass


class Excluded:
    """A placeholder for an excluded attribute, which raises on use."""

    __slots__ = ("_name",)

    def __init__(self, name: str) -> None:
        self._name = name

    def _refuse(self, *_arguments: Any, **_options: Any) -> NoReturn:
        raise ExcludedError(
            f"dataset.{self._name} was excluded, so workers do not have it. "
            f"Remove {self._name!r} from the loader's exclude= to use it there."
        )

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        self._refuse()

    def __reduce__(self) -> tuple[Any, ...]:
        return Excluded, (self._name,)

    def __repr__(self) -> str:
        return f"<excluded attribute {self._name!r}>"


for _use in [*_USES.split(), *_OPERATORS.split(), *(f"r{x}" for x in _OPERATORS.split()[:5])]:
    setattr(Excluded, f"__{_use}__", Excluded._refuse)


class Target(NamedTuple):
    owner: Any
    attribute: str
    name: str


def targets(dataset: Any, names: Iterable[str]) -> list[Target]:
    return [_target(dataset, name) for name in names]


def exists(dataset: Any, name: str) -> bool:
    try:
        _target(dataset, name)
    except ValueError:
        return False
    return True


def _target(dataset: Any, name: str) -> Target:
    owner = value = dataset
    for attribute in name.split("."):
        owner = value
        while type(owner) is Subset and attribute not in own_attributes(owner):
            owner = owner.dataset
        present = own_attributes(owner)
        if attribute not in present:
            similar = difflib.get_close_matches(attribute, present) or sorted(present)[:20]
            raise ValueError(
                f"exclude names {name!r}, but this {type(owner).__name__} has no instance "
                f"attribute {attribute!r}. It has: {', '.join(similar) or 'none'}."
            )
        value = present[attribute]
    return Target(owner, attribute, name)


def replace(found: Iterable[Target]) -> None:
    """Replace the attributes by placeholders.

    Only for a forked worker, which has its own copies.
    """
    for owner, attribute, name in found:
        # Keep the value, or its finalizer could close a connection or remove a folder that the
        # trainer still uses.
        _replaced.append(own_attributes(owner).get(attribute))
        rebind(owner, attribute, Excluded(name))


def reduce_without(owner: Any, found: Iterable[Target]) -> Any:
    """Return how pickle would reduce `owner` if its excluded attributes were placeholders."""
    copy, kind = _copy_without(owner, found), type(owner)
    try:
        return copy.__reduce_ex__(5)
    finally:
        if hasattr(kind, "__del__"):  # this could close what the copy shares with the original
            members = {"__slots__": (), "__del__": lambda _: None}
            object.__setattr__(
                copy,
                "__class__",
                types.new_class("Copy", (kind,), {}, lambda space: space.update(members)),
            )


def _copy_without(owner: Any, found: Iterable[Target]) -> Any:
    """Return a shallow copy of `owner` with placeholders, without calling the user's code."""
    kind = type(owner)
    base: Any = next(
        base for base in kind.__mro__ if not base.__flags__ & 1 << 9
    )  # not a heap type
    copy = base.__new__(kind)
    if base in (dict, list, set):
        base.__init__(copy, owner)
    for attribute, value in own_attributes(owner).items():
        rebind(copy, attribute, value)
    for target in found:
        rebind(copy, target.attribute, Excluded(target.name))
    return copy
