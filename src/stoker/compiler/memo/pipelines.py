"""The fixed steps at the start of a library's `Compose`, which maps one dict to another.

Any process.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

from stoker.compiler.lazy.values import materialise
from stoker.compiler.memo.arguments import Unkeyable
from stoker.compiler.memo.configured import Subject
from stoker.compiler.memo.object_state import ObjectState, Rules

Changes = tuple[list[Any], dict[Any, Any]]
"""The keys of a step's result, and those of its values that the step has not just passed on."""


class FixedSteps(Subject):
    """The longest leading run of a pipeline's steps that the rules admit."""

    def __init__(
        self, pipeline: Any, rules: Rules, candidates: Sequence[Any], *shared: Any
    ) -> None:
        """`shared` are the classes and objects that the steps depend on besides themselves."""
        self.pipeline, self._states = pipeline, [ObjectState(rules, *shared)]
        with contextlib.suppress(Unkeyable):
            for step in candidates:
                self._states.append(ObjectState(rules, step))
        if len(self._states) == 1:
            raise Unkeyable
        self._keep(candidates[: len(self._states) - 1])

    def _keep(self, steps: Sequence[Any]) -> None:
        self.steps = [*steps]
        del self._states[len(steps) + 1 :]
        self.objects = [x for state in self._states for x in state.objects]
        self.arrays = [*{id(x): x for state in self._states for x in state.arrays}.values()]
        # Two steps may be one object, which then has two places in the list.
        identities = [*map(id, self.objects)]
        self.text = f"{[x.text for x in self._states]} {[*map(identities.index, identities)]}"

    def is_current(self) -> bool:
        leading = self.pipeline.transforms[: len(self.steps)]
        is_same = [*map(id, leading)] == [*map(id, self.steps)]
        return is_same and all(state.is_current() for state in self._states)

    def count_unstorable(self) -> None:
        """Try one step fewer, since the last may give a small view of a big array, for example."""
        if len(self.steps) > 1:
            self._keep(self.steps[:-1])


def _changes(steps: Callable[[Any], Any], data: dict[Any, Any]) -> Changes:
    result = steps(dict(data))
    is_new = [key not in data or data[key] is not value for key, value in result.items()]
    return [*result], {key: result[key] for key, new in zip(result, is_new, strict=True) if new}


def for_changes(steps: Callable[[Any], Any]) -> Callable[[Any], Changes]:
    """Wrap a function of a dict, so that the values which it passes on are not stored."""
    return functools.partial(_changes, steps)


def with_changes(data: dict[Any, Any], changes: Changes) -> dict[Any, Any]:
    """Return the result of the steps, in which the values that they pass on are the caller's."""
    keys, values = changes
    return {key: values[key] if key in values else materialise(data[key]) for key in keys}
