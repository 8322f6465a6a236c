"""Parsing JSON as a traced call. Any process.

A stored document would be slower to load than to parse. So it is held in a handle, and only the
arrays and the small values that come from it are stored.
"""

import io
import json
from typing import TYPE_CHECKING, Any, NamedTuple

from stoker.compiler.lazy.values import Prepared
from stoker.compiler.memo.calls import Frozen
from stoker.compiler.registry import UNLOOPED, Op

if TYPE_CHECKING:
    from stoker.compiler.lazy.run import LazyRun

_MIN_LENGTH = 8 << 10
"""A shorter text is parsed in about the time that a hit takes."""
_loads = json.loads


class Document(NamedTuple):
    value: Any


_PARSING = Op("json.loads", lambda text: Document(_loads(text)), UNLOOPED, is_fresh=True)


def loads(run: "LazyRun", _function: Any, text: Any, /) -> Prepared | None:
    if run.tracer is None or type(text) not in (str, bytes) or len(text) < _MIN_LENGTH:
        return None
    if (site := run.starting_site(_PARSING)) is None:
        return None
    data = text.encode(errors="surrogatepass") if type(text) is str else text
    source = run.files.read(io.BytesIO(data), "json")
    name = f"{type(text).__name__}({source.digest.hex()})"
    frozen = Frozen(name, "", lambda: text, lambda: text, source)
    parse, line = run.tracer.prepare(site, _PARSING, _PARSING.function, [frozen], {}), run.site
    return parse and (lambda: run.item(line, parse(), 0)())


def load(run: "LazyRun", _function: Any, file: Any, /) -> Prepared | None:
    is_plain = type(file) in (io.TextIOWrapper, io.BufferedReader) and json.loads is _loads
    if run.tracer is None or not is_plain:
        return None
    text = file.read()
    return loads(run, _loads, text) or (lambda: _loads(text))
