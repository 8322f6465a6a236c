"""Which store a cache uses: how big it is, and how other processes reach it. Any process.

A store stops growing when free memory falls to its *floor*, and below half of that it drops its
newest records. The floor of a store that draws on the common budget is at least half of the budget.
A full store evicts nothing: a shuffled epoch needs every sample once, so that could only lose hits.
"""

import functools
import uuid
import warnings
import weakref
from time import monotonic
from typing import Any, NamedTuple

from stoker.sizes import format_size
from stoker.storage.budget import Budget, find_budget
from stoker.storage.store import SMALLEST, Store, prepare
from stoker.system import limits, names
from stoker.system.block import Block, Ticket, starting_a_process
from stoker.system.errors import explained

_stores: "weakref.WeakValueDictionary[str, Store]" = weakref.WeakValueDictionary()
"""The process's one store for each block, by its name or by a token that stands for it."""
_MEASURE_SECONDS = 0.1
_measured_at = 0.0


class Request(NamedTuple):
    name: str | None
    max_bytes: int | None
    length: int | None
    """The source's length, if the store has a name. Other lengths get other stores."""
    first_size: tuple[int | None, int] | None = None
    """The size of a new cache of files, or None, and the memory that it leaves free."""

    @property
    def option(self) -> str:
        return "max_bytes" if self.first_size is None else "cache_bytes"

    @property
    def size(self) -> int | None:
        """The store's size, or None if it draws on the common budget."""
        return self.max_bytes if self.first_size is None else self.first_size[0]


class Home:
    """A store that pickles as itself for a new process, and otherwise as the request for one."""

    def __init__(self, request: Request, token: str, store: Store) -> None:
        self.request, self._token, self.store = request, token, store

    def __reduce__(self) -> tuple[Any, ...]:
        if starting_a_process():
            ticket = self.store.block.ticket()
            return _inherit, (self.request, self._token, ticket, self.store.budget)
        return find_home, (self.request,)


def find_home(request: Request) -> Home:
    name = f"{request.name} {request.length}"
    token = uuid.uuid4().hex if request.name is None else f"named {name}"
    if (store := _stores.get(token)) is None:
        with explained("make the cache", f"If it is too big, pass a smaller {request.option}."):
            budget = find_budget() if request.size is None else None
            if request.name is None:
                _prepare(request, budget, block := Block.unnamed(0))
            else:
                block = names.attach(name, functools.partial(_prepare, request, budget))
            store = _stores.setdefault(token, Store(block))
            if budget is not None:
                store.join(budget)
    if request.max_bytes not in (None, store.size):
        warnings.warn(
            f"The cache named {request.name!r} exists already, and keeps its size of "
            f"{format_size(store.size)}. Give every user of a name the same max_bytes.",
            stacklevel=4,
        )
    return Home(request, token, store)


def _prepare(request: Request, budget: Budget | None, block: Block) -> None:
    size, keep_free = request.size or 0, request.first_size[1] if request.first_size else 0
    if budget is not None:
        size = max(min(budget.limit, limits.max_mapped()), SMALLEST)
        keep_free = max(keep_free, budget.limit // 2)
    prepare(block, size, keep_free=keep_free)


def relieve_memory(*, now: bool = False) -> None:
    """Have this process's stores give memory back if the machine is short of it."""
    global _measured_at
    if not _stores or not (now or monotonic() - _measured_at > _MEASURE_SECONDS):
        return
    _measured_at, free = monotonic(), limits.free_memory()
    for reference in _stores.valuerefs():  # a copy, since another thread may add a store
        if (store := reference()) is None:
            continue
        if store.is_above(free):
            store.give_back()
        if store.budget is not None:
            store.budget.forget_dead()


def _inherit(request: Request, token: str, ticket: Ticket, budget: Budget | None) -> Home:
    if (store := _stores.get(token)) is None:
        with explained("open the cache in this process", f"Or pass a smaller {request.option}."):
            store = _stores[token] = Store(Block(ticket.detach()))
            store.budget = budget
    else:
        store.close_duplicate(ticket.detach())
    return Home(request, token, store)
