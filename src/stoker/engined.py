"""The name of `BaseLoader` in older pickles."""

from stoker.base import BaseLoader

EnginedLoader = BaseLoader
