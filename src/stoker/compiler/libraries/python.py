"""The entries for Python's built-ins and standard library. Any process."""

import bisect
import builtins
import collections
import copy
import io
import math
import operator
import os.path
import random

from stoker.compiler.batch import containers, draws, kernels, objects
from stoker.compiler.lazy import builtin_calls, readers
from stoker.compiler.registry import DRAWS, define, reads_file, writes_to

define(builtins, "len", batched=objects.length, lower=builtin_calls.len_)
define(builtins, "isinstance", batched=containers.isinstance_, lower=builtin_calls.isinstance_)
define(builtins, "type", batched=containers.type_, lower=builtin_calls.type_)
define(builtins, "getattr", batched=containers.getattr_)
define(builtins, "hasattr", batched=containers.hasattr_, lower=builtin_calls.hasattr_)
define(builtins, "super", batched=containers.super_)
define(builtins, "list tuple", batched=containers.collect)
define(builtins, "dict", batched=containers.dict_)
define(builtins, "zip", batched=containers.zip_)
define(builtins, "enumerate", batched=containers.enumerate_)
define(builtins, "map", batched=containers.map_)
define(builtins, "iter", batched=containers.iter_)
define(builtins, "reversed", batched=containers.reversed_)
define(builtins, "slice", batched=containers.slice_)
define(builtins, "any all", batched=containers.any_or_all)
define(builtins, "min max sum sorted", batched=containers.reduce, examples="[3, 1, i]")
define(builtins, "int float bool", kernel=kernels.cast, examples="i")
define(builtins, "abs", kernel=kernels.absolute, is_fresh=True, examples="x")
define(builtins, "range round divmod str repr ascii format ord chr pow", examples="i; i, 3; 'a'")
define(operator, "index", kernel=kernels.cast, examples="i")

define(dict, "items keys values copy", batched=containers.of_dict)
define(collections.OrderedDict, "items keys values", batched=containers.of_dict)
define(dict, "get", batched=containers.get)
define(dict, "update pop setdefault", writes_to(0), batched=containers.change)
define(list, "extend insert pop", writes_to(0), batched=containers.change)
define(list, "append", writes_to(0), batched=containers.change, lower=builtin_calls.append)
define(list, "copy", batched=containers.copy_)
define(copy, "copy deepcopy", batched=containers.copy_)
define(list, "index count", examples="[1, i], i")
define(tuple, "index count", examples="(1, i), i")
define(dict, "__getitem__", batched=containers.call_through)
define(list, "__getitem__", batched=containers.call_through)
define(bisect, "bisect_left", kernel=kernels.search("left"), examples="[1, 5, 9], i")
define(bisect, "bisect_right", kernel=kernels.search("right"), examples="[1, 5, 9], i")

_TEXT = "name; name, 'b'; name, 'a', 'b'; name, 9"
define(str, "join", batched=containers.reduce, examples="name, [name, 'c']")
define(str, "lower upper strip lstrip rstrip replace startswith endswith", examples=_TEXT)
define(str, "format zfill", examples=_TEXT)
define(str, "split rsplit partition rpartition find encode isdigit", is_fresh=True, examples=_TEXT)
define(os.path, "join basename dirname splitext", examples="name")
define(math, "floor ceil sqrt exp log log2 log10 log1p sin cos isnan radians", examples="i")
define(math, "pow", examples="i, 3")

define(builtins, "open", reads_file(0), lower=readers.open_)
define(io.BufferedReader, "read", reads_file(0), lower=readers.read)

_DISTRIBUTIONS = "random uniform randint randrange gauss normalvariate"
define(random.Random, _DISTRIBUTIONS, DRAWS, batched=draws.method)
define(random.Random, "choice", DRAWS, batched=draws.choice)
