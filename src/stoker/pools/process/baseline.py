"""A kept interpreter as its imports left it, and the way back to that after each worker.

Runs in the interpreter. Where something cannot be undone, the interpreter is not used again.
"""

import argparse
import collections
import contextlib
import functools
import gc
import itertools
import multiprocessing
import operator
import os
import secrets
import sys
import threading
import time
import types
from collections.abc import Callable, Collection, Iterable
from typing import Any

import numpy as np
import torch

from stoker import torch_internals
from stoker.introspect import generators, walk
from stoker.pools.process import imported
from stoker.system import forks, host, offsets, processes
from stoker.system.memory import SharedMemory
from stoker.transport import packing, tokens

Undo = Callable[[], object]

_MOST_OBJECTS = 100_000
_JOIN_SECONDS = 0.3
_CACHED_FUNCTION = type(functools.cache(int))
_MAPPINGS = (dict, collections.defaultdict, collections.OrderedDict, collections.Counter)
_COLLECTIONS = (list, set, collections.deque, bytearray)
_TRANSPARENT = {*_MAPPINGS, *_COLLECTIONS, tuple, types.SimpleNamespace, argparse.Namespace}
_TRANSPARENT |= {types.CellType, _CACHED_FUNCTION, staticmethod, classmethod}


class Baseline:
    def __init__(self, modules: Iterable[str]) -> None:
        gc.unfreeze()
        self._threads, self._has_served = set(threading.enumerate()), False
        self._generators = [
            (found, generator, _state_of(generator))
            for found, generator in imported.find_generators(modules).items()
        ]
        self._undo = processes.present_settings() + _contents(torch_internals.collate_registry)
        self._undo.append(functools.partial(torch.set_grad_enabled, torch.is_grad_enabled()))
        # A thread of the user's goes on writing to its module, and that must not be undone.
        if not _user_code_is_running():
            reached = imported.reach(imported.user_modules(), _is_users)
            for _, value in itertools.islice(reached, _MOST_OBJECTS):
                self._undo += _contents(value)
            self._undo += offsets.present_positions()
        self._lasting = _lasting_state()
        gc.collect()
        gc.freeze()

    def generators(self) -> list[imported.GeneratorState]:
        return [found for found, _, _ in self._generators]

    def reset_generators(self, seeded: Collection[str]) -> None:
        """`seeded` has the digests that another import gave its generators."""
        keys = collections.defaultdict[str, int](lambda: secrets.randbits(64))
        for (_, digest), generator, state in self._generators * self._has_served:
            _reset(generator, state, None if digest in seeded else keys[digest])
        self._has_served = False

    def restore(self) -> bool:
        """All but the generators. The result tells whether it worked."""
        self._has_served = True
        forks.flush_output()
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        for undo in self._undo:
            undo()
        torch_internals.clear_worker_info()
        tokens.adopted.clear()
        released = packing.release()
        gc.collect()
        if self._join_new_threads():
            gc.collect()
        if torch.cuda.is_initialized():
            torch.cuda.empty_cache()
        host.trim_heap()
        return (
            released
            and self._threads.issuperset(_python_threads())
            and visible == os.environ.get("CUDA_VISIBLE_DEVICES")  # a driver reads it once
            and self._lasting == _lasting_state()
        )

    def _join_new_threads(self) -> bool:
        """Those of a pool or a queue end soon after it is dropped."""
        deadline, new = time.monotonic() + _JOIN_SECONDS, _python_threads() - self._threads
        for thread in new:
            thread.join(max(0, deadline - time.monotonic()))
        return bool(new)


def _python_threads() -> set[threading.Thread]:
    """Without the idle event loop, and the stand-ins for native threads that called into Python."""
    return {
        one
        for one in threading.enumerate()
        if one.name != "stoker-async" and type(one).__name__ != "_DummyThread"
    }


def _lasting_state() -> tuple[object, ...]:
    return (
        imported.user_modules(),
        {child.pid for child in multiprocessing.active_children()},
        set(SharedMemory.addresses),
        torch.get_num_interop_threads(),
        torch.distributed.is_available() and torch.distributed.is_initialized(),
    )


def _state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.SeedSequence):
        return generator.state
    return generators.state_of(generator)


def _reset(generator: Any, state: Any, key: int | None) -> None:
    """To its state after the import, or with a key to a new seed, as another import would."""
    if isinstance(generator, np.random.SeedSequence):
        generator.__init__(**state | ({} if key is None else {"entropy": key}))  # type: ignore[misc]
    elif key is None:
        generators.restore(generator, state)
    else:
        generators.reseed(generator, key)


def _user_code_is_running() -> bool:
    for thread, top in sys._current_frames().items():
        frame = None if thread == threading.get_ident() else top
        while frame is not None:
            if imported.is_users(frame.f_globals.get("__name__")):
                return True
            frame = frame.f_back
    return False


def _is_users(value: Any) -> bool:
    """A library's object may stand for something outside Python, so it is left as it is."""
    kind = type(value)
    module = (value if issubclass(kind, (type, types.FunctionType)) else kind).__module__
    is_known = kind in _TRANSPARENT or _is_iterator(kind)
    return is_known or imported.is_users(module) or module == "stoker.data.per_worker"


def _is_iterator(kind: type) -> bool:
    return kind.__module__ in ("builtins", "itertools") and hasattr(kind, "__next__")


def _place_of(iterator: Any) -> object:
    """Of one that cannot show its place, this equals no other."""
    if type(iterator) is itertools.count:
        return repr(iterator)
    return iterator.__length_hint__() if hasattr(iterator, "__length_hint__") else object()


def _require_place(iterator: Any, place: object) -> None:
    if _place_of(iterator) != place:
        raise RuntimeError("An iterator cannot be rewound.")


def _contents(value: Any) -> list[Undo]:
    """How to give it back the items or attributes that it has now."""
    kind, call = type(value), functools.partial
    if kind in _MAPPINGS or kind in _COLLECTIONS:
        return [call(_refill, value, _items_of(value, kind))]
    if _is_iterator(kind):
        return [call(_require_place, value, _place_of(value))]
    if issubclass(kind, type):
        return [call(_reset_class, value, dict(vars(value)))]
    if kind is _CACHED_FUNCTION:
        return [] if value.cache_info().currsize else [value.cache_clear]
    if kind is types.CellType:
        with contextlib.suppress(ValueError):  # not assigned yet
            return [call(setattr, value, "cell_contents", value.cell_contents)]
    attributes = walk.instance_dict(value)
    slots = [
        item for item in walk.own_attributes(value).items() if item[0] not in (attributes or ())
    ]
    undo: list[Undo] = [call(walk.rebind, value, name, part) for name, part in slots]
    if base := next((x for x in kind.__mro__ if x in _MAPPINGS + _COLLECTIONS), None):
        undo.append(call(_refill, value, _items_of(value, base)))
    return undo if attributes is None else undo + _contents(attributes)


def _items_of(container: Any, base: Any) -> Any:
    """Without calling a subclass's own methods."""
    if issubclass(base, dict):
        is_ordered = base is collections.OrderedDict
        return (base if is_ordered else dict)(base.items(container))
    return base(base.__iter__(container))


def _refill(container: Any, saved: Any) -> None:
    now = _items_of(container, base := type(saved))  # which also keeps what a finalizer may need
    same = len(now) == len(saved) and all(map(operator.is_, now, saved))
    if isinstance(saved, dict):
        if not (same and all(map(operator.is_, now.values(), saved.values()))):
            base.clear(container)
            for key, part in saved.items():
                base.__setitem__(container, key, part)
    elif not same:
        base.clear(container)
        (base.update if base is set else base.extend)(container, saved)


def _reset_class(kind: type, saved: dict[str, Any]) -> None:
    for name in vars(kind).keys() - saved.keys():
        type.__delattr__(kind, name)
    for name, part in saved.items():
        if name not in vars(kind) or vars(kind)[name] is not part:
            type.__setattr__(kind, name, part)
