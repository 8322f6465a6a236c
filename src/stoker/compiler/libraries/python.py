"""The entries for Python's built-ins and standard library. Any process."""

import base64
import bisect
import builtins
import collections
import copy
import functools
import gzip
import http.client
import io
import itertools
import json
import math
import operator
import os
import pathlib
import random
import struct
import time
import urllib.parse
import urllib.request
import zipfile
import zlib
from typing import Any

from stoker.compiler.batch import containers, draws, kernels, objects
from stoker.compiler.lazy import builtin_calls, readers
from stoker.compiler.lowerings import documents
from stoker.compiler.registry import (
    CHANGES_ITS_OBJECT,
    DRAWS,
    EXTERNAL,
    UNLOOPED,
    WAITS,
    Effect,
    Guard,
    Only,
    Returns,
    define,
    define_methods,
    reads_file,
    writes_to,
)
from stoker.introspect.libraries import package_of

_NEW: dict[str, Any] = {"returns": Returns.NEW}
_ITEMS: dict[str, Any] = {"returns": Returns.ITEMS}
_READING = "r", "rb", "rt"

define(builtins, "len", batched=objects.length, lower=builtin_calls.len_, inspects="__len__")
define(
    builtins,
    "isinstance",
    batched=containers.isinstance_,
    lower=builtin_calls.isinstance_,
    inspects="",
)
define(builtins, "type", batched=containers.type_, lower=builtin_calls.type_)
define(builtins, "getattr", batched=containers.getattr_)
define(builtins, "hasattr", batched=containers.hasattr_, lower=builtin_calls.hasattr_)
define(builtins, "super", batched=containers.super_)
define(builtins, "list tuple", **_ITEMS, batched=containers.collect)
define(builtins, "dict", **_ITEMS, batched=containers.dict_)
define(builtins, "zip", **_ITEMS, batched=containers.zip_)
define(builtins, "enumerate", **_ITEMS, batched=containers.enumerate_)
define(builtins, "map", **_ITEMS, batched=containers.map_)
define(builtins, "iter", **_ITEMS, batched=containers.iter_)
define(builtins, "reversed", **_ITEMS, batched=containers.reversed_)
define(builtins, "slice", **_NEW, batched=containers.slice_)
define(builtins, "any all", **_NEW, batched=containers.any_or_all)
define(builtins, "sorted", **_ITEMS, batched=containers.reduce, examples="[3, 1, i]")
define(builtins, "min max sum", batched=containers.reduce, examples="[3, 1, i]")
define(builtins, "int float bool", **_NEW, kernel=kernels.cast, examples="i")
define(builtins, "abs", kernel=kernels.pointwise, is_fresh=True, examples="x")
_CONVERSIONS = "range round divmod str repr ascii format ord chr pow"
define(builtins, _CONVERSIONS, **_NEW, examples="i; i, 3; 'a'")
define(builtins, "bytes bytearray", UNLOOPED, **_NEW, examples="i")
define(builtins, "set frozenset filter", UNLOOPED, **_ITEMS)
define(builtins, "callable", UNLOOPED, inspects="")
define(builtins, "next", CHANGES_ITS_OBJECT)
define(builtins, "print", EXTERNAL, requires=(Only("file", None),))
define(itertools, "chain islice product repeat", UNLOOPED, **_ITEMS)
define(functools, "partial", UNLOOPED)
define_methods([object], "__init__", UNLOOPED)
define(operator, "index", kernel=kernels.cast, examples="i")

define(dict, "items keys values copy", **_ITEMS, batched=containers.of_dict)
define(collections.OrderedDict, "items keys values", **_ITEMS, batched=containers.of_dict)
define(dict, "get", batched=containers.get)
define(dict, "update pop setdefault", writes_to(0), **_ITEMS, batched=containers.change)
define(list, "append extend insert pop", writes_to(0), **_ITEMS, batched=containers.change)
define(list, "copy", **_ITEMS, batched=containers.copy_)
define(copy, "copy", batched=containers.copy_)
define(copy, "deepcopy", **_NEW, batched=containers.copy_)
_CHANGES = "add appendleft clear discard popleft remove reverse sort"
define_methods([list, set, collections.deque], _CHANGES, CHANGES_ITS_OBJECT, **_ITEMS)
define(list, "index count", **_NEW, examples="[1, i], i")
define(tuple, "index count", **_NEW, examples="(1, i), i")
define(dict, "__getitem__", batched=containers.call_through)
define(list, "__getitem__", batched=containers.call_through)
define(bisect, "bisect_left bisect_right", **_NEW, examples="[1, 5, 9], i")

_TEXT = "name; name, 'b'; name, 'a', 'b'; name, 9"
define(str, "join", batched=containers.reduce, examples="name, [name, 'c']")
define(str, "lower upper strip lstrip rstrip replace startswith endswith", examples=_TEXT)
define(str, "format zfill", examples=_TEXT)
define(str, "split rsplit partition rpartition find encode isdigit", is_fresh=True, examples=_TEXT)
for _kind in str, bytes:
    define_methods([_kind], " ".join(x for x in vars(_kind) if x[0] != "_"), UNLOOPED, **_NEW)
define(os.path, "join basename dirname splitext", **_NEW, examples="name")
define(os.path, "abspath", UNLOOPED, **_NEW, examples="name")
define(os, "fspath", UNLOOPED, **_NEW, examples="name")
_MATH = "floor ceil sqrt exp log log2 log10 log1p sin cos isnan radians"
define(math, _MATH, **_NEW, examples="i")
define(math, "pow", **_NEW, examples="i, 3")

_PARSING: dict[str, Any] = _NEW | {"lowers_real_values": True}
define(json, "loads", UNLOOPED, **_PARSING, lower=documents.loads, examples="'[1]'")
define(json, "load", CHANGES_ITS_OBJECT, **_PARSING, lower=documents.load)
define(struct, "unpack", UNLOOPED, **_NEW, examples="'b', b'a'")
define(base64, "b64decode", UNLOOPED, **_NEW, examples="'YQ=='")
for _module in gzip, zlib:
    define(_module, "decompress", UNLOOPED, **_NEW)
define(
    urllib.parse,
    "quote urlencode urljoin",
    UNLOOPED,
    **_NEW,
    examples="name; name, name; {name: i}",
)

_FOR_READING: dict[str, Any] = _NEW | {"requires": (Only("mode", 1, _READING),)}
define(builtins, "open", reads_file(0), **_FOR_READING, lower=readers.open_, examples="text_file")
define(io.BufferedReader, "read", Effect(reads_file=0, writes_to=0), **_NEW, lower=readers.read)
define(io, "BytesIO StringIO", UNLOOPED, **_NEW)
_STREAMS = io.BufferedReader, io.TextIOWrapper, io.BytesIO, http.client.HTTPResponse
define_methods(_STREAMS, "read readline readlines seek close", CHANGES_ITS_OBJECT, **_NEW)
define(zipfile, "ZipFile", EXTERNAL, **_FOR_READING)
define(os.path, "exists isfile", EXTERNAL, **_NEW)
define(os, "getpid", EXTERNAL, **_NEW)
define(time, "time monotonic perf_counter", EXTERNAL, **_NEW)

_PATH = [type(pathlib.Path())]
define(pathlib, "Path", UNLOOPED, **_NEW, examples="name")
define_methods(_PATH, "joinpath with_name with_suffix as_posix", UNLOOPED, **_NEW)
define_methods(_PATH, "exists is_file read_bytes read_text", EXTERNAL, **_NEW)
define_methods(_PATH, "open", EXTERNAL, **_FOR_READING)
define_methods(_PATH, "replace", None)  # or a path of unknown class would pass for a string


class _PlainOpener(Guard):
    """Fails after `install_opener` with cookies or a cache, which link one request to the next."""

    def holds(self) -> bool:
        request: Any = urllib.request
        linking = request.HTTPCookieProcessor, request.AbstractDigestAuthHandler
        linking += (request.CacheFTPHandler,)  # type: ignore[assignment]
        kinds = map(type, getattr(request._opener, "handlers", ()))
        return all(package_of(x) == "urllib" and not issubclass(x, linking) for x in kinds)


# A request with a body may not be repeated.
_GET: dict[str, Any] = _NEW | {"requires": (Only("data", 1), Only("method", 5, (None, "GET")))}
define(urllib.request, "urlopen", WAITS, **_GET, guard=_PlainOpener([]))
define(urllib.request, "Request", UNLOOPED, **_GET)
define(time, "sleep", WAITS, **_NEW)

_DISTRIBUTIONS = "random uniform randint randrange gauss normalvariate"
define(random.Random, _DISTRIBUTIONS, DRAWS, **_NEW, batched=draws.method)
define(random.Random, "choice", DRAWS, batched=draws.choice)
define(random.Random, "choices sample", DRAWS, **_ITEMS)
define(random.Random, "betavariate expovariate getrandbits", DRAWS, **_NEW)
define(random.Random, "shuffle", Effect(draws=True, writes_to=1))
define(random, "Random", EXTERNAL, **_NEW)
