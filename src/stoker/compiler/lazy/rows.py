"""Rendering a sample's tensors straight into their rows of the batch. Any process."""

import collections
import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

import torch

from stoker import torch_internals
from stoker.compiler.batch.program import has_unpatched_collate
from stoker.compiler.lazy.values import LazyContainer, is_pending, keys_of, materialise
from stoker.compiler.memo.tracked import Tracked
from stoker.fetch.stacking import Allocator, Stacker
from stoker.metrics import clock
from stoker.system import host
from stoker.threads import ThreadPool

_NESTED = object()
THREADED_ITEMS = 3 * 128 * 128
_MAX_HELD = 4 << 20
Writer = Callable[[], None]


def _write_all(writers: Sequence[Writer]) -> None:
    for write in writers:
        write()


def empty_batch(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """Allocate a batch. A fault for every small page would cost more than filling it does."""
    batch = torch.empty(shape, dtype=dtype, device="cpu")
    host.prefer_huge_pages(batch.data_ptr(), batch.nbytes)
    return batch


def zeroed_batch(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """Allocate a big batch of zeros. The system's new pages need no second pass."""
    batch = empty_batch(shape, dtype)
    return batch if host.zero_if_untouched(batch.data_ptr(), batch.nbytes) else batch.zero_()


class LocalAllocator(Allocator):
    """Allocates a batch that stays in this process, and renders on as many threads as torch may.

    Rendering runs none of the user's code, and releases the GIL.
    """

    def __init__(self) -> None:
        super().__init__(Stacker(empty_batch, promotes=True))
        self.threads = torch.get_num_threads()
        self._pool: ThreadPool | None = None
        self._renders: list[Future[None]] = []

    def __enter__(self) -> "LocalAllocator":
        return self

    def __exit__(self, *_error: object) -> None:
        if self._pool is not None:
            self._pool.shutdown(cancel_futures=True)

    def submit(self, writers: Sequence[Writer]) -> None:
        self._pool = self._pool or ThreadPool(self.threads, "stoker-render")
        try:
            self._renders.append(self._pool.submit(_write_all, writers))
        except RuntimeError:  # no thread can be started
            _write_all(writers)
        if len(self._renders) > 4 * self.threads:  # each holds a file, or a whole image
            self._renders.pop(0).result()

    def place(self, samples: list[Any], position: int, size: int) -> bool:
        return False  # outside a worker, the samples' strides may decide those of the batch

    def wait(self) -> None:
        for render in self._renders:
            render.result()

    def collate(self, collate_fn: Callable[[Any], Any], samples: list[Any]) -> Any:
        self.wait()
        if not self._columns:
            return collate_fn(samples)
        registry = torch_internals.collate_registry

        def stack(batch: Any, *, collate_fn_map: Any) -> Any:
            done = (x.stacked for x in self._columns.values() if x.complete(batch))
            stacked = next(done, None)
            return (
                registry[torch.Tensor](batch, collate_fn_map=registry)
                if stacked is None
                else stacked
            )

        return torch_internals.collate_by(samples, collate_fn_map=registry | {torch.Tensor: stack})


class Rows:
    """The rows of one batch that are still to be rendered."""

    def __init__(self, allocator: Allocator, size: int) -> None:
        self._allocator, self._size = allocator, size
        self._is_plain = functools.cache(self._stacks_plainly)
        self._waiting: collections.deque[tuple[int, list[Writer]]] = collections.deque()
        self._held = 0
        self._shifts: dict[int, float] = collections.defaultdict(float)

    @classmethod
    def of(cls, allocator: Allocator, size: int) -> "Rows | None":
        return cls(allocator, size) if has_unpatched_collate() else None

    @staticmethod
    def _stacks_plainly(probe: Any) -> bool:
        """Return whether a tensor's class and layout leave no trace on the batch."""
        if probe.kind is not torch.Tensor and probe.kind in torch_internals.collate_registry:
            return False
        batch = torch.stack([probe.tensor, probe.tensor])
        return type(batch) is torch.Tensor and batch.is_contiguous()

    def add(self, sample: Any, position: int, *, at_once: bool, is_final: bool = False) -> Any:
        """Return the sample for the default collate, which is the only code that will see it.

        Its rows are filled later, with those of other samples. Python runs much quicker while no
        pixels push it out of the processor's caches. A sample that `is_final` will not change, so
        its tensors may be read from the cache straight into their rows.
        """
        materialise_the_rest(sample, 0, spares_records=is_final)
        tensors: list[tuple[Any, torch.Tensor]] = []
        sample = self._placed(sample, (), position, tensors)
        writers = [tensor.writer(row) for tensor, row in tensors]
        is_big = any(row.numel() >= THREADED_ITEMS for _, row in tensors)
        if at_once:
            _write_all(writers)
        elif is_big and isinstance(self._allocator, LocalAllocator) and self._allocator.threads > 1:
            self._allocator.submit(writers)
        else:
            self._waiting.append((position, writers))
            self._held += sum(tensor.held_bytes for tensor, _ in tensors)
            if self._held > _MAX_HELD:
                self._shifts[position] -= self._render()
        return sample

    def _render(self) -> float:
        began = started = clock()
        while self._waiting:
            position, writers = self._waiting.popleft()
            _write_all(writers)
            self._shifts[position] += (ended := clock()) - started
            started = ended
        self._held = 0
        return started - began

    def render_all(self, stamps: list[float], start: int) -> list[float]:
        """Render what is waiting, and return the samples' time stamps with that time added."""
        self._render()
        shifts = itertools.accumulate(self._shifts[start + at] for at in range(len(stamps) - 1))
        return [stamps[0], *map(operator.add, stamps[1:], shifts)]

    def _placed(self, value: Any, path: tuple[Any, ...], position: int, tensors: list[Any]) -> Any:
        if is_pending(value, LazyContainer):
            items = value.items
            parts = [self._placed(items[x], (*path, x), position, tensors) for x in keys_of(items)]
            return dict(zip(items, parts, strict=True)) if value.kind is dict else value.kind(parts)
        key = (_NESTED, *path) if len(path) > 1 else path[0] if path else None
        if _is_in_record(value):
            like = torch.empty(0, dtype=value.dtype, device="cpu")
            row = self._allocator.row(key, like, value.shape, position, self._size)
            if row is not None and value.read_into(row):
                return row
        elif _is_tensor(value) and self._is_plain(value.probe):
            row = self._allocator.row(key, value.example(), value.shape, position, self._size)
            if row is not None:
                tensors.append((value, row))
                return row
        return materialise(value)


def _is_tensor(value: Any) -> bool:
    return is_pending(value) and hasattr(value, "probe")


def _is_in_record(value: Any) -> bool:
    return type(value) is Tracked and value.value is None and value.is_in_record


def materialise_the_rest(value: Any, depth: int, *, spares_records: bool = False) -> None:
    """Materialise all but the tensors, with containers so deep that they may hold themselves."""
    if is_pending(value, LazyContainer) and depth < 8:
        for key in keys_of(value.items):
            materialise_the_rest(value.items[key], depth + 1, spares_records=spares_records)
    elif not (_is_tensor(value) or (spares_records and _is_in_record(value))):
        materialise(value)
