"""`cache`: reads each sample from storage only once.

Created in the trainer, used in any process.
"""

import contextlib
import functools
import inspect
import pickle
import uuid
import warnings
from collections.abc import Callable, Iterable, Sized
from typing import Any, Literal, NamedTuple, NoReturn, TypeVar, overload

from torch.utils.data import Dataset, IterableDataset

from stoker.data.decorated import rename_if_replaced
from stoker.data.keys import key_of, key_of_call
from stoker.data.preload import preload
from stoker.data.randomness import Watch
from stoker.data.source_digest import Opaque, digest_of
from stoker.fetch.spec import has_getitems, look_through
from stoker.sizes import format_size, parse_size
from stoker.storage import compression
from stoker.storage.encoding import pack, unpack
from stoker.storage.home import Request, find_home, relieve_memory
from stoker.storage.store import SMALLEST
from stoker.system.block import starting_a_process

C = TypeVar("C", bound="Cache")
Compression = Literal["lz4", "zstd"] | None
Transform = Callable[[Any], Any] | None

_ABSENT: Any = object()
_MAX_BYTES = 1 << 45
"""The largest `max_bytes`. The whole cache is mapped, so it must fit in the address space."""


class CacheInfo(NamedTuple):
    """Totals over every process that uses the cache. `preload` counts as neither hit nor miss."""

    hits: int
    misses: int
    samples: int
    used_bytes: int
    max_bytes: int

    def __str__(self) -> str:
        return (
            f"{self.samples:,} samples in {format_size(self.used_bytes)} of "
            f"{format_size(self.max_bytes)}; {self.hits:,} hits, {self.misses:,} misses"
        )


class Cache:
    """The base class of a cached dataset and a cached function."""

    _salt: tuple[int, int] | None = None
    """The source's digest, which separates its keys in a named cache, and the clear count then."""
    _private_salt = 0
    """A random salt, used instead of the digest if the source cannot be compared with others."""

    def __init__(
        self, source: Any, request: Request, compress: Compression, transform: Transform
    ) -> None:
        self.source, self.transform = source, transform
        self._private_salt = uuid.uuid4().int
        self._compress, self._home, self._watch = compress, find_home(request), Watch()

    def _salted(self, key: int) -> int:
        """Return the store's key. The source is digested at first use, when it is fully set up."""
        if (name := self._home.request.name) is None:
            return key
        clears = self._home.store.clears
        if (salt := self._salt) is None or salt[1] != clears:
            try:
                salt = digest_of(self.source), clears
            except Opaque as error:
                salt = self._private_salt, clears
                if self._home.store.first_to_warn():
                    warnings.warn(
                        f"The cache named {name!r} shares no samples with other ranks or jobs, "
                        f"because its source holds {error}, which cannot be compared. Open files "
                        "and connections through stoker.per_worker.",
                        stacklevel=4,
                    )
            vars(self)["_salt"] = salt
        return key ^ salt[0]

    def _key(self, index: Any) -> int:
        return self._salted(key_of(index))

    def info(self) -> CacheInfo:
        store = self._home.store
        return CacheInfo(*store.counts(), len(store), store.used, store.size)

    def clear(self) -> None:
        """Empty the cache, for every process that uses it, and give its memory back."""
        self._home.store.clear()

    def preload(
        self: C, keys: Iterable[Any] | None = None, *, progress: bool = True, **options: Any
    ) -> C:
        """Read `keys` in parallel, by default the whole dataset, until the cache is full.

        `options` go to the `DataLoader` that does the reading, such as `num_workers=32`.
        """
        if keys is None and isinstance(self, CachedDataset) and isinstance(self.source, Sized):
            keys = range(len(self.source))
        if keys is None or isinstance(keys, (str, bytes)) or not isinstance(keys, Iterable):
            raise TypeError(
                "preload() needs a list of what to read, such as cached.preload(paths). Only a "
                "dataset with a length can do without one."
            )
        store = self._home.store
        missing = [] if store.full else [key for key in keys if self._key(key) not in store]
        preload(self._fill, missing, batched=self._batched(), progress=progress, options=options)
        return self

    def _batched(self) -> bool:
        return False

    def _read(self, indices: list[Any]) -> list[Any]:
        return [self.source(index) for index in indices]

    def _fill(self, indices: list[Any]) -> bool:
        store = self._home.store
        missing = [index for index in indices if self._key(index) not in store]
        if missing and not store.full:
            return self._load(list(map(self._key, missing)), lambda: self._read(missing))[1]
        return not store.full

    def _look_up(self, key: int) -> Any:
        relieve_memory()
        record = self._home.store.get(key)
        return _ABSENT if record is None else unpack(compression.inflate(record))

    def _get(self, key: int, read: Callable[[], Any]) -> Any:
        if (sample := self._look_up(key)) is _ABSENT:
            (sample,), _ = self._load([key], lambda: [read()])
            self._home.store.count(hits=0, misses=1)
        else:
            self._home.store.count(hits=1, misses=0)
        return sample if self.transform is None else self.transform(sample)

    def _load(self, keys: list[int], read: Callable[[], list[Any]]) -> tuple[list[Any], bool]:
        """Read and store samples. Return them, and whether there was room for any of them."""
        store = self._home.store
        clears = store.clears
        samples = self._watched(read) if self._watch.is_due() else read()
        kept = [
            not store.full and store.put(key, self._record(sample), clears)
            for key, sample in zip(keys, samples, strict=True)
        ]
        return samples, any(kept)

    def _record(self, sample: object) -> list[Any]:
        try:
            parts = pack(sample)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise TypeError(
                f"The cache cannot store this {type(sample).__name__}: {error}. Have the source "
                "return data that can be pickled, and build anything else in transform=."
            ) from error
        return compression.deflate(parts, self._compress)

    def _watched(self, read: Callable[[], list[Any]]) -> list[Any]:
        with self._watch.draws(look_through(self.source)[0]) as drawn:
            samples = read()
        if drawn and self._home.store.first_to_warn():
            name = getattr(self.source, "__qualname__", type(self.source).__name__)
            warnings.warn(
                f"{name} drew random numbers (from {', '.join(sorted(drawn))}) while it was being "
                "cached, so every epoch will repeat the same draws. Move the augmentation out of "
                "the source and into stoker.cache(..., transform=...).",
                stacklevel=5,
            )
        return samples

    def __getstate__(self) -> dict[str, Any]:
        rename_if_replaced(self.source, self, "source")
        if starting_a_process():
            return vars(self)
        return {x: y for x, y in vars(self).items() if x not in ("_salt", "_private_salt")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"_private_salt": uuid.uuid4().int} | state)

    def __copy__(self: C) -> C:
        duplicate = object.__new__(type(self))
        vars(duplicate).update(vars(self))
        return duplicate

    def __repr__(self) -> str:
        return f"<cache of {self.source!r}: {self.info()}>"

    def _stoker_parts(self) -> tuple[str, ...]:
        return "transform", "source"

    def _stoker_ship(self, _in_place: object) -> NoReturn:
        raise TypeError(
            "a stoker.cache() lives in this machine's memory (its .source is what it caches)"
        )

    def _stoker_counts(self) -> tuple[int, int]:
        return self._home.store.counts()


class CachedFunction(Cache):
    """A function whose results are cached by its arguments."""

    _method: str | None = None
    """The method's name, if this object was used to decorate a method."""

    def __set_name__(self, owner: type, name: str) -> None:
        function = inspect.unwrap(self.source)
        if inspect.isfunction(function) and function.__qualname__.startswith(
            f"{owner.__qualname__}."
        ):
            first = next(iter(inspect.signature(function).parameters), None)
            self._method = name if first in ("self", "cls", "this") else None

    def __call__(self, /, *arguments: Any, **options: Any) -> Any:
        if name := self._method:
            raise TypeError(
                f"@stoker.cache cannot decorate the method {name}: all instances would have one "
                "cache, which cannot tell them apart across processes. Remove the decorator, and "
                f"write self.{name} = stoker.cache(self.{name}) in __init__."
            )
        read = functools.partial(self.source, *arguments, **options)
        return self._get(self._salted(key_of_call(arguments, options)), read)


class CachedDataset(Cache, Dataset[Any]):
    """A dataset whose samples are cached by index. Other attributes come from the source."""

    def __len__(self) -> int:
        return len(self.source)

    def __getitem__(self, index: Any) -> Any:
        return self._get(self._key(index), lambda: self.source[index])

    def _batched(self) -> bool:
        return has_getitems(self.source)

    def _read(self, indices: list[Any]) -> list[Any]:
        if not self._batched():
            return [self.source[index] for index in indices]
        samples = self.source.__getitems__(indices)
        if not isinstance(samples, list) or len(samples) != len(indices):
            raise TypeError(
                f"{type(self.source).__name__}.__getitems__ must return a list with one sample for "
                "each index to be cached. Stack the samples in collate_fn instead."
            )
        return samples

    def _get_many(self, indices: Iterable[Any]) -> list[Any]:
        indices = list(indices)
        keys = list(map(self._key, indices))
        samples = list(map(self._look_up, keys))
        missing = [at for at, sample in enumerate(samples) if sample is _ABSENT]
        if missing:
            read = functools.partial(self._read, [indices[at] for at in missing])
            loaded, _ = self._load([keys[at] for at in missing], read)
            for at, sample in zip(missing, loaded, strict=True):
                samples[at] = sample
        self._home.store.count(hits=len(keys) - len(missing), misses=len(missing))
        return samples if self.transform is None else list(map(self.transform, samples))

    def __getattr__(self, name: str) -> Any:
        if "source" in vars(self):  # absent during unpickling
            if name == "__getitems__" and self._batched():
                return self._get_many
            if not name.startswith(("__", "_stoker")):
                return getattr(self.source, name)
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        own = name in vars(self) or "_watch" not in vars(self) or name.startswith("__")
        if own or not hasattr(self.source, name):
            super().__setattr__(name, value)
        else:
            setattr(self.source, name, value)
            vars(self).pop("_salt", None)

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *(x for x in dir(self.source) if x[:1] != "_")})


@overload
def cache(
    source: Dataset[Any] | Sized,
    max_bytes: float | str | None = None,
    compress: Compression = None,
    transform: Transform = None,
    name: str | None = None,
) -> CachedDataset: ...


@overload
def cache(
    source: Callable[..., Any],
    max_bytes: float | str | None = None,
    compress: Compression = None,
    transform: Transform = None,
    name: str | None = None,
) -> CachedFunction: ...


def cache(
    source: Any,
    max_bytes: float | str | None = None,
    compress: Compression = None,
    transform: Transform = None,
    name: str | None = None,
) -> CachedDataset | CachedFunction:
    """Keep a dataset's samples, or a function's results, in memory that all workers share.

    A hit is a private copy. Two workers that miss one key at the same moment both read it. A cached
    dataset passes other attributes to its source, and a batch's misses to its `__getitems__`.
    Pickling or deep-copying the cache leaves the samples out. Under spawn, a cache that is only a
    global variable is made anew in each worker, unless it has a name.

    Args:
        source: A dataset with `__getitem__`, or a function such as path to bytes. The cache does
            not notice changes to it: call `clear()`.
        max_bytes: A number or a size such as "8GB". A full cache keeps what it has. By default, it
            shares half of the free memory with the other caches of this process and of all ranks.
        compress: "lz4" or "zstd" holds the samples compressed.
        transform: Applied to each sample after the cache, so augmentations stay fresh.
        name: Your processes on this machine share samples if they give the same name, and
            sources with the same code and parameters, which are compared at the first read and
            after `clear()`. They need one `TMPDIR` and one container. The first sets the size.
    """
    is_dataset = hasattr(type(source), "__getitem__")
    if isinstance(source, IterableDataset):
        raise TypeError(
            "An IterableDataset has no indices to cache its samples by. "
            "Cache the function that it reads with, such as path to bytes."
        )
    if isinstance(source, (str, bytes, type)) or not (is_dataset or callable(source)):
        raise TypeError(f"cache() takes a dataset or a function, not {source!r}.")
    if transform is not None and not callable(transform):
        raise TypeError(f"transform must be a function of one sample, not {transform!r}.")
    if name is not None and (not isinstance(name, str) or not name):
        raise ValueError(f"name must be a non-empty string or None, not {name!r}.")
    if compress is not None:
        compression.codec(compress)
    size = None if max_bytes is None else parse_size(max_bytes, "max_bytes")
    if size is not None and not SMALLEST <= size <= _MAX_BYTES:
        raise ValueError(
            f"max_bytes must be between {format_size(SMALLEST)} and {format_size(_MAX_BYTES)}, not "
            f'{max_bytes!r}. A plain number counts bytes; write a size such as "8GB".'
        )
    length = None
    with contextlib.suppress(TypeError, NotImplementedError):
        length = len(source) if is_dataset and name is not None else None
    kind = CachedDataset if is_dataset else CachedFunction
    return kind(source, Request(name, size, length), compress, transform)
