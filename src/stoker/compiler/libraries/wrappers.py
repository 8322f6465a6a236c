"""The entries for what stoker's own `share` and `cache` return. Any process."""

import sys

from stoker.compiler.registry import UNLOOPED, Effect, Returns, define_methods

# Those modules lie above the compiler, and are loaded by now.
_share, _cache = sys.modules["stoker.data.share"], sys.modules["stoker.data.cache"]
_THROUGH_THE_CACHE = Effect(is_external=True, calls_members=True)
define_methods([_share.Shared], "__getitem__", UNLOOPED, returns=Returns.STATE)
define_methods([_cache.CachedFunction], "__call__", _THROUGH_THE_CACHE)
define_methods([_cache.CachedDataset], "__getitem__", _THROUGH_THE_CACHE)
