"""The names in older pickles of a cache."""

from stoker.storage.home import Request, find_home

__all__ = ["Request", "find_home"]
