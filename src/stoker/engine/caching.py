"""Opening a loader's file cache, and deciding when it fills. Runs in the trainer."""

import itertools
import logging
import os
from pathlib import Path, PurePath
from typing import Any

from stoker import ranks
from stoker.fetch.spec import FetchSpec
from stoker.introspect import walk
from stoker.metrics import CacheUse
from stoker.options import Options
from stoker.pipeline import may_cache
from stoker.sizes import format_size, parse_size
from stoker.storage.file_cache import FileCache
from stoker.storage.folder import Folder
from stoker.storage.home import Request, find_home, relieve_memory
from stoker.storage.store import Store
from stoker.system import limits

_COUNTS_ONLY = 1 << 16
_LEDGER_BYTES = 1 << 30
"""The ledger takes memory only as it fills, at up to 250 bytes for each file."""
_WINDOW = 8
"""The number of batches over which the loop's waiting is judged."""
_NO_WAIT = 0.02
_MAX_OBJECTS = 64
_TABLES = "ndarray", "DataFrame", "Series", "Shared"

logger = logging.getLogger("stoker")


def _outline(dataset: Any) -> tuple[str, int]:
    """Return a description that ranks reading the same files share, and the number of files.

    A wrong guess at either costs only hits, since records are found by the files' contents.
    """
    words, lengths = [], [0]
    for _, value in itertools.islice(walk.walk({"dataset": dataset}), _MAX_OBJECTS):
        kind = type(value)
        words.append(str(value) if issubclass(kind, PurePath) else kind.__qualname__)
        if base := walk.container_type(value):
            lengths.append(base.__len__(value))
        elif kind.__qualname__ in _TABLES and getattr(value, "ndim", True):
            lengths.append(len(value))
        else:
            words += [x for _, x in walk.parts(value) if type(x) is str and len(x) < 1000]
    return " ".join([*words, str(lengths)]), max(lengths)


class Caching:
    """Keeps a loader's file cache from one iterator to the next."""

    def __init__(self) -> None:
        self._cache: FileCache | None = None
        self._has_logged = self._is_asked = False
        self._waited = self._stepped = 0.0
        self._batches = 0

    def cache_for(self, spec: FetchSpec, options: Options, count: int) -> FileCache | None:
        relieve_memory(now=True)
        if self._cache is None and options.has_cache(count) and may_cache(spec):
            self._cache = self._open(spec, options, options.caches_in_memory(count))
        return self._cache

    def _open(self, spec: FetchSpec, options: Options, in_memory: bool) -> FileCache | None:
        folder, (limit, free) = None, limits.memory()
        if options.cache_dir is not None:
            limit_bytes = options.cache_dir_bytes and parse_size(
                options.cache_dir_bytes, "cache_dir_bytes"
            )
            try:
                folder = Folder(
                    Path(options.cache_dir).expanduser().absolute(), limit_bytes or None
                )
            except OSError as error:
                raise type(error)(
                    f"cache_dir={os.fspath(options.cache_dir)!r} cannot be used: {error}. Give a "
                    "local folder that you can write to."
                ) from None
        size: tuple[int | None, int] = _COUNTS_ONLY, 0
        is_default = options.cache_bytes in (None, "auto")
        if in_memory and is_default:
            size = None, limit // 8
        elif in_memory:
            asked = parse_size(options.cache_bytes, "cache_bytes")
            size = max(asked, _COUNTS_ONLY), min(free // 4, limit // 8)
        ledger_size = max(min(_LEDGER_BYTES, limits.max_mapped() // 8), _COUNTS_ONLY) & -8
        outline, files = _outline(spec.dataset)
        is_shared = ranks.local_ranks() > 1 or options.cluster
        name = f"files {options.cache_bytes} {outline}" if is_shared else None
        try:
            home = find_home(Request(name if in_memory else None, None, None, size))
            ledger = find_home(Request(name and f"ledger of {name}", None, None, (ledger_size, 0)))
        except OSError:
            if options.cache_bytes is None and folder is None:
                return None  # nobody asked for it
            raise
        self._is_asked = options.cache_bytes is not None
        return FileCache(home, ledger, in_memory, folder, files)

    def _log_limits(self, cache: FileCache, store: Store) -> None:
        """Say how much the cache may take, once it has had a use."""
        self._has_logged = True
        if not store.first_to_warn():
            return
        places = [f"up to {format_size(store.size)} of memory"] * cache.in_memory
        if cache.folder is not None:
            places.append(f"up to {format_size(cache.folder.size)} in {cache.folder.path}")
        is_news = cache.in_memory and not self._is_asked
        text = f"stoker keeps the results of fixed steps in {', and '.join(places)}."
        logger.log(
            logging.WARNING if is_news else logging.INFO,
            text + " cache_bytes= sets that, and 0 turns it off." * is_news,
        )

    def record_batch(self, waited: float, stepped: float) -> None:
        """Record a batch's times, and pause the filling of memory while the loop does not wait."""
        relieve_memory()
        if self._cache is None or self._cache.home is None:
            return
        if not self._has_logged and (self._cache.folder or len(self._cache.home.store)):
            self._log_limits(self._cache, self._cache.home.store)
        if not stepped:
            return
        self._waited, self._stepped = self._waited + waited, self._stepped + stepped
        self._batches += 1
        if self._batches >= _WINDOW or waited > _WINDOW * _NO_WAIT * stepped:
            self._cache.home.store.paused = self._waited < _NO_WAIT * self._stepped
            self._waited = self._stepped = self._batches = 0

    def use(self) -> CacheUse | None:
        if (cache := self._cache) is None or cache.home is None:
            return None
        store, folder = cache.home.store, cache.folder
        return CacheUse(
            *store.counts(),
            memory=store.used if cache.in_memory and len(store) else 0,
            max_memory=(store.used + max(store.room, 0)) * cache.in_memory,
            folder=folder.used if folder else 0,
            max_folder=folder.size if folder else 0,
            is_paused=store.paused,
        )

    def close(self) -> None:
        if self._cache is not None:
            self._cache.close()
        self._cache = None
