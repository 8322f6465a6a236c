"""The entries for pandas' readers, and for the usual steps from a table to an array. Any process.

A table that has been read is a handle, so only the arrays that come from it are stored.
"""

import copy
from typing import Any

import pandas as pd

from stoker.compiler.libraries.common import installed
from stoker.compiler.memo.results import HELD
from stoker.compiler.memo.settings import add_versions
from stoker.compiler.registry import UNLOOPED, Guard, Only, define, reads_file

_options = pd._config.config._global_config


def _settings() -> list[Any]:
    return [_options.get(group) for group in ("future", "mode", "io", "compute")]


class _SameOptions(Guard):
    """Fails while pandas' options differ from those that are in the keys."""

    def holds(self) -> bool:
        return _settings() == _FIRST


_FIRST = copy.deepcopy(_settings())
_COMPANIONS = "pyarrow fastparquet numexpr bottleneck"
add_versions("pandas", lambda: f"{_FIRST} {installed(_COMPANIONS)}")

_WHOLE = tuple(Only(name, None) for name in ("chunksize", "iterator", "parse_dates", "filesystem"))
_READER: dict[str, Any] = {"guard": _SameOptions([]), "max_arguments": 1, "requires": _WHOLE}
define(pd, "read_csv read_table", reads_file(0), **_READER, examples="text_file")
for _format in "parquet", "feather":
    define(pd, f"read_{_format}", reads_file(0), **_READER, examples=f"{_format}_file")

_STEP: dict[str, Any] = {"guard": _SameOptions([]), "requires": (Only("inplace", None),)}
_STEPS = "values to_numpy shape iloc loc astype copy drop dropna fillna ffill head tail mean std"
for _kind in pd.DataFrame, pd.Series:
    define(_kind, f"{_STEPS} min max sum diff clip reset_index", UNLOOPED, max_arguments=3, **_STEP)
    if hasattr(_kind(dtype=int)._mgr, "blocks"):
        HELD[_kind] = lambda table: [block.values for block in table._mgr.blocks]
