"""The memory that all caches of default size may take together. Any process.

One budget serves a process and its workers, or all the ranks of a machine. It is half of the
memory that was free when its first cache was made. The budget is a table in shared memory, with a
row for each store and each process that opened it. A row ends with that store or that process.
"""

import contextlib
import os
import uuid
import weakref
from typing import Any

from stoker import ranks
from stoker.system import limits, names, processes
from stoker.system.block import Block, Ticket
from stoker.system.locks import FileLock
from stoker.transport.tensors import lease

_WORD = 8
_LIMIT, _END, _FIRST_ROW = range(3)
_STORE, _PID, _USED, _ROW_WORDS = range(4)
_MAX_ROWS = 4096
_RANKS = "budget of the ranks"
_budgets: "weakref.WeakValueDictionary[str, Budget]" = weakref.WeakValueDictionary()


def _prepare(block: Block) -> None:
    block.resize(_WORD * (_FIRST_ROW + _MAX_ROWS * _ROW_WORDS))
    words = memoryview(bytearray(_WORD * _FIRST_ROW)).cast("Q")
    words[_LIMIT], words[_END] = limits.free_memory() // 2, _FIRST_ROW
    block.write(words, 0)


class Budget:
    """A process's view of the table. Stores are known by a number that is never 0."""

    def __init__(self, token: str, block: Block) -> None:
        self._token, self._block, self._lock = token, block, FileLock(block)
        self._words = lease(block.map()).data.cast("Q")
        self.limit: int = self._words[_LIMIT]

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the budget, which is done only for a new process."""
        return _inherit, (self._token, self._block.ticket())

    def _rows(self) -> range:
        return range(_FIRST_ROW, self._words[_END], _ROW_WORDS)

    def join(self, store: int, used: int, owner: object) -> None:
        """Count a store for as long as `owner` lives in this process."""
        words = self._words
        with self._lock.holding(0):
            self.forget_dead()
            row = next((x for x in self._rows() if not words[x + _STORE]), words[_END])
            if row >= len(words):
                raise OSError(f"there are {_MAX_ROWS} caches of default size already")
            words[row + _PID], words[row + _USED] = os.getpid(), used
            words[row + _STORE], words[_END] = store, max(words[_END], row + _ROW_WORDS)
        weakref.finalize(owner, self._leave, row, os.getpid())

    def _leave(self, row: int, pid: int) -> None:
        if pid == os.getpid():  # and not a forked worker
            self._words[row + _STORE] = self._words[row + _USED] = 0

    def forget_dead(self) -> None:
        """Free the rows of processes that were killed."""
        words = self._words
        for row in self._rows():
            store, pid = words[row : row + _USED]
            if store and not processes.exists(pid) and words[row + _PID] == pid:
                words[row + _STORE] = words[row + _USED] = 0

    def report(self, store: int, used: int) -> None:
        for row in self._rows():
            if self._words[row + _STORE] == store:
                self._words[row + _USED] = used

    @property
    def room(self) -> int:
        rows = self._words[_FIRST_ROW : self._words[_END]]
        used = dict(zip(rows[_STORE::_ROW_WORDS], rows[_USED::_ROW_WORDS], strict=True))
        used.pop(0, None)
        return self.limit - sum(used.values())

    def close_duplicate(self, descriptor: int) -> None:
        self._lock.close_duplicate(descriptor)


def find_budget() -> Budget:
    """Return the budget of this machine's ranks, or else that of this process."""
    if ranks.local_ranks() > 1 and _RANKS not in _budgets:
        with contextlib.suppress(OSError):  # without a temporary folder, the ranks cannot meet
            return _budgets.setdefault(_RANKS, Budget(_RANKS, names.attach(_RANKS, _prepare)))
    if (budget := _budgets.get(_RANKS) or next(_budgets.values(), None)) is None:
        _prepare(block := Block.unnamed(0))
        token = uuid.uuid4().hex
        budget = _budgets[token] = Budget(token, block)
    return budget


def _inherit(token: str, ticket: Ticket) -> Budget:
    if (budget := _budgets.get(token)) is None:
        budget = _budgets[token] = Budget(token, Block(ticket.detach()))
    else:
        budget.close_duplicate(ticket.detach())
    return budget
