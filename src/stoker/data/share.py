"""`share`: a list packed into one block. Built in the trainer, read in any process.

Reading a Python object writes to its reference count, so a forked worker slowly copies every page
of a list that it reads. Bytes in a block have no reference counts.
"""

import array
import io
import operator
import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from typing import Any, NoReturn, Protocol, SupportsIndex, TypeVar, overload

from stoker.introspect.columns import is_pandas
from stoker.storage.encoding import Packer
from stoker.system.block import Block, Ticket, starting_a_process
from stoker.system.errors import explained
from stoker.transport.tensors import lease

T_co = TypeVar("T_co", covariant=True)

_SPILL_BYTES = 1 << 20
"""A list smaller than this stays in ordinary bytes, so small datasets use no descriptors."""

_WORD = 8
_SHOWN = 3


class _DataFrame(Protocol):
    @property
    def iloc(self) -> Any: ...


Frame = TypeVar("Frame", bound=_DataFrame)


@overload
def share(sequence: Frame) -> Frame: ...


@overload
def share(sequence: Iterable[T_co]) -> "Shared[T_co]": ...


def share(sequence: Any) -> Any:
    """Pack the items into one read-only sequence that workers read without copying it.

    Each read returns a fresh copy of the item. Keep no other reference to the original list, or its
    memory stays in use. A generator works too, and then the list never has to exist. An object that
    many items refer to is stored with each of them.

    A slice, `+` and `copy()` give ordinary lists, and `nbytes` is the size of the block. A new
    worker receives the block itself, and any other pickle holds a copy of the items.

    A pandas frame or series gives a new one, whose columns of objects are packed and read-only,
    with the dtype `shared`. The index is not packed. Selecting rows or columns keeps them packed,
    and other methods, such as `groupby`, run on an unpacked copy. A column's `values` unpacks it
    once in each process, so index the column itself in `__getitem__`.
    """
    if is_pandas(type(sequence)) and hasattr(sequence, "iloc"):
        from stoker.data.frames import share_frame

        return share_frame(sequence)
    if isinstance(sequence, Shared):
        return sequence
    if isinstance(sequence, (str, bytes, Set)) or hasattr(sequence, "keys"):
        raise TypeError(
            f"share() takes a list of items, not a {type(sequence).__name__}. Pass the items in "
            "the order in which you will index them, such as sorted(names) or list(table.items())."
        )
    try:
        items = iter(sequence)
    except TypeError:
        raise TypeError(
            f"share() takes a list or another iterable, not {type(sequence).__name__}."
        ) from None
    return _pack(items)


def _pack(items: Iterator[T_co]) -> "Shared[T_co]":
    """Pack the items as their pickles, followed by each one's offset and the end of the last."""
    pending, bounds = io.BytesIO(), array.array("q", [0])
    packer, block, spilled = Packer(pending), None, 0
    for item in items:
        try:
            packer.dump(item)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise TypeError(
                f"share() cannot pack item {len(bounds) - 1}: {error}. Items must be picklable; "
                "share a path or a key, and open the object itself with stoker.per_worker()."
            ) from error
        packer.memo = {}
        bounds.append(spilled + pending.tell())
        if pending.tell() >= _SPILL_BYTES:
            block = _spill(block, pending.getvalue(), spilled)
            spilled = bounds[-1]
            pending.seek(0)
            pending.truncate()
    pending.write(bytes(-bounds[-1] % _WORD))
    pending.write(bounds)
    if block:
        _spill(block, pending.getvalue(), spilled)
    return Shared(block or pending.getvalue(), len(bounds) - 1, tuple(packer.script_classes))


def _spill(block: Block | None, data: bytes, offset: int) -> Block:
    with explained("store the items of share()", "Or share fewer items in one list."):
        block = block or Block.unnamed(0)
        block.write(data, offset)
    return block


class Shared(Sequence[T_co]):
    """The result of `share`: a read-only sequence that behaves like the original list."""

    def __init__(
        self, memory: Block | bytes | memoryview, size: int, classes: tuple[type, ...]
    ) -> None:
        self._memory, self._size = memory, size
        self._classes = classes  # held so that a pickler which sends classes by value finds them
        self._bytes = (
            lease(memory.map(touch=True)).data.toreadonly()
            if isinstance(memory, Block)
            else memoryview(memory)
        )
        bounds = self._bytes[-(size + 1) * _WORD :].cast("q")
        self._starts, self._ends = bounds[:-1], bounds[1:]

    def __len__(self) -> int:
        return self._size

    @overload
    def __getitem__(self, index: SupportsIndex) -> T_co: ...

    @overload
    def __getitem__(self, index: slice) -> list[T_co]: ...

    def __getitem__(self, index: Any) -> Any:
        if type(index) is slice:
            return [self[position] for position in range(self._size)[index]]
        try:
            position = operator.index(index)
            record = self._bytes[self._starts[position] : self._ends[position]]
        except IndexError:
            raise IndexError(f"Index {index} is out of range for {self._size} items.") from None
        except TypeError:
            raise TypeError(
                f"Indices must be integers or slices, not {type(index).__name__}."
            ) from None
        return pickle.loads(record)

    def __iter__(self) -> Iterator[T_co]:
        for start, end in zip(self._starts, self._ends, strict=True):
            yield pickle.loads(self._bytes[start:end])

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, (Shared, list, tuple)):
            return NotImplemented
        return self is other or (len(self) == len(other) and all(map(operator.eq, self, other)))

    def __add__(self, other: Iterable[Any]) -> list[Any]:
        return [*self, *other]

    def __radd__(self, other: Iterable[Any]) -> list[Any]:
        return [*other, *self]

    def copy(self) -> list[T_co]:
        """Return the items as an ordinary list."""
        return list(self)

    def _refuse(self, *_arguments: object, **_options: object) -> NoReturn:
        raise TypeError(
            "A shared sequence is read-only. Change list(shared), and pass that to stoker.share()."
        )

    __setitem__ = __delitem__ = _refuse
    append = extend = insert = pop = remove = clear = sort = reverse = _refuse

    @property
    def nbytes(self) -> int:
        """The memory that all processes together use for the items."""
        return len(self._bytes)

    def __repr__(self) -> str:
        rest = [f"... {self._size - _SHOWN:,} more"] if self._size > _SHOWN else []
        return f"share([{', '.join([*map(repr, self[:_SHOWN]), *rest])}])"

    def __reduce__(self) -> tuple[Any, ...]:
        if isinstance(self._memory, Block) and starting_a_process():
            return _attach, (self._memory.ticket(), self._size, self._classes)
        return _rebuild, (bytes(self._bytes), self._size, self._classes)

    def __copy__(self) -> "Shared[T_co]":
        return self

    def __deepcopy__(self, _memo: object) -> "Shared[T_co]":
        return self

    def _stoker_ship(self, in_place: Callable[[memoryview], object]) -> tuple[Any, ...]:
        """Reduce for a cluster, where each node holds one copy that its workers read in place."""
        return Shared, (in_place(self._bytes), self._size, self._classes)

    def _stoker_parts(self) -> tuple[str, ...]:
        return ()


def _attach(ticket: Ticket, size: int, classes: tuple[type, ...]) -> Shared[Any]:
    return Shared(Block(ticket.detach()), size, classes)


def _rebuild(data: bytes, size: int, classes: tuple[type, ...]) -> Shared[Any]:
    if len(data) < _SPILL_BYTES:
        return Shared(data, size, classes)
    return Shared(_spill(None, data, 0), size, classes)
