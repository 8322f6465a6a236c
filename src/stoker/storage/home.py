"""Which store a cache uses: how big it is, and how other processes reach it. Any process."""

import functools
import uuid
import warnings
import weakref
from typing import Any, NamedTuple

from stoker import ranks
from stoker.sizes import format_size
from stoker.storage.store import SMALLEST, Store, prepare
from stoker.system import limits, names
from stoker.system.block import Block, Ticket, starting_a_process
from stoker.system.errors import explained

_stores: "weakref.WeakValueDictionary[str, Store]" = weakref.WeakValueDictionary()
"""This process's one store for each block, by its name or by a token that stands for it."""


class Request(NamedTuple):
    name: str | None
    max_bytes: int | None
    length: int | None
    """Of the source. It is all that can be checked of two sources that share a name."""
    first_size: tuple[int, int] | None = None
    """In place of `max_bytes`: the size, and the memory to leave free, if the store is new."""

    @property
    def option(self) -> str:
        return "max_bytes" if self.first_size is None else "cache_bytes"

    @property
    def label(self) -> int:
        return 0 if self.length is None else self.length + 1


class Home:
    """A store that pickles as itself for a new process, and otherwise as the request for one."""

    def __init__(self, request: Request, token: str, store: Store) -> None:
        self.request, self._token, self.store = request, token, store

    def __reduce__(self) -> tuple[Any, ...]:
        if starting_a_process():
            return _inherit, (self.request, self._token, self.store.block.ticket())
        return find_home, (self.request,)


def find_home(request: Request) -> Home:
    token = uuid.uuid4().hex if request.name is None else f"named {request.name}"
    if (store := _stores.get(token)) is None:
        with explained("make the cache", f"If it is too big, pass a smaller {request.option}."):
            if request.name is None:
                block = Block.unnamed(0)
                _prepare(request, block)
            else:
                block = names.attach(request.name, functools.partial(_prepare, request))
            store = _stores.setdefault(token, Store(block))
    if store.label != request.label:
        raise ValueError(
            f"The cache named {request.name!r} is in use for {_describe(store.label)}, but this is "
            f"{_describe(request.label)}. Give each source a name of its own."
        )
    if request.max_bytes not in (None, store.size):
        warnings.warn(
            f"The cache named {request.name!r} exists already, and keeps its size of "
            f"{format_size(store.size)}. Give every user of a name the same max_bytes.",
            stacklevel=4,
        )
    return Home(request, token, store)


def _describe(label: int) -> str:
    return f"a dataset of {label - 1:,} samples" if label else "a source without a length"


def _prepare(request: Request, block: Block) -> None:
    size, keep_free = request.max_bytes, 0
    if request.first_size is not None:
        size, keep_free = request.first_size
    elif size is None:
        # Several caches may each be promised half, so all stop when a quarter is left.
        free = limits.free_memory()
        copies = ranks.local_ranks() if request.name is None else 1
        size = max(min(free // 2 // copies, limits.most_mapped()), SMALLEST)
        keep_free = free // 4
    prepare(block, size, keep_free=keep_free, label=request.label)


def _inherit(request: Request, token: str, ticket: Ticket) -> Home:
    if (store := _stores.get(token)) is None:
        with explained("open the cache in this process", f"Or pass a smaller {request.option}."):
            store = _stores[token] = Store(Block(ticket.detach()))
    else:
        store.close_duplicate(ticket.detach())
    return Home(request, token, store)
