"""Lowerings that let Python's containers and iterators carry proxies. Any process."""

import builtins
import itertools
import random

from stoker.compiler.lazy import containers, iteration
from stoker.compiler.registry import add_lowering, define

add_lowering(builtins, "iter", iteration.iter_)
add_lowering(builtins, "next", iteration.next_)
add_lowering(builtins, "zip", iteration.zip_)
add_lowering(builtins, "enumerate", iteration.enumerate_)
add_lowering(builtins, "map", iteration.map_)
add_lowering(builtins, "list tuple", iteration.collect)
add_lowering(builtins, "dict", iteration.dict_)
add_lowering(itertools, "islice", iteration.islice)
add_lowering(itertools, "chain", iteration.chain)
add_lowering(random.Random, "shuffle", containers.shuffle)

add_lowering(list, "append insert", containers.add)
add_lowering(list, "pop", containers.take)
add_lowering(list, "copy", containers.copy)
add_lowering(list, "extend", iteration.extend)
define(list, "clear", None, lower=containers.take)
add_lowering(dict, "setdefault", containers.add)
add_lowering(dict, "get pop", containers.take)
add_lowering(dict, "copy", containers.copy)
add_lowering(dict, "update", containers.update)
add_lowering(dict, "keys items values", containers.view)
