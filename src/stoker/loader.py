"""The class: its options and its lifetime. Runs in the trainer."""

import multiprocessing
import multiprocessing.context
import sys
import weakref
from typing import Any, TypeVar

import torch.utils.data

from stoker import torch_internals
from stoker.engine.iterator import LoaderIterator
from stoker.pools.session import finish_stopped

T_co = TypeVar("T_co", covariant=True)


class DataLoader(torch.utils.data.DataLoader[T_co]):
    """torch's `DataLoader`, with stoker's engine behind it."""

    def _get_iterator(self) -> Any:
        context = self.multiprocessing_context or multiprocessing.get_context()
        if (
            sys.platform == "win32"
            or torch_internals.is_datapipe(self.dataset)
            or (self.num_workers and type(context) is not multiprocessing.context.ForkContext)
        ):
            return super()._get_iterator()
        self.check_worker_number_rationality()
        iterators = vars(self).setdefault("_stoker", weakref.WeakSet())
        iterator = LoaderIterator(self, iterators)
        iterators.add(iterator)
        return iterator

    def close(self) -> None:
        """Give back every process and buffer now. The next `iter()` starts afresh."""
        iterators = vars(self).get("_stoker", ())
        for iterator in list(iterators):
            iterator.close()
        self._iterator = None
        finish_stopped(wait=lambda session: session.owner is iterators)

    def __enter__(self) -> "DataLoader[T_co]":
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_stoker"}
