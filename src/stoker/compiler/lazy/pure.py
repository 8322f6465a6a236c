"""Deferring a pure function that has no lowering, as a `Call` node. Any process.

A call that has succeeded before cannot fail. So the first call with each key runs eagerly, and the
cache records the spec of its result. A later call with that key returns a proxy.
"""

import copy
import dataclasses
import functools
import json
from typing import Any

import numpy as np
from PIL import Image

from stoker.compiler.graph import calls, image_cache
from stoker.compiler.graph.images import MODES, image_spec, is_size
from stoker.compiler.graph.nodes import ValueSpec
from stoker.compiler.lazy.arrays import LazyArray
from stoker.compiler.lazy.images import MAX_DEPTH, LazyImage, defer
from stoker.compiler.lazy.run import LazyRun
from stoker.compiler.lazy.values import Prepared, given, materialise
from stoker.compiler.registry import Op

_RECORD = "spec 1"
"""The kind and the version of the records, which is part of their keys."""


def _described(result: Any, info: Any) -> list[Any] | None:
    """Return the spec of a result that a proxy can stand for, as JSON values."""
    if type(result) is np.ndarray and result.dtype.kind in "biufc":
        is_exact = np.dtype(result.dtype.str).type is result.dtype.type  # unlike `longlong`
        return ["array", result.dtype.str, result.shape] if is_exact else None
    is_image = type(result) is Image.Image and result.mode in MODES and is_size(*result.size)
    return ["image", result.mode, result.size] if is_image and result.info == info else None


def _run_deferred(op: Op, info: Any, arguments: Any, keywords: Any, value: Any) -> Any:
    if info is not None:
        value.info = dict(info)
    with np.errstate(all="ignore"):  # the call was quiet under the settings at the dataset's line
        return op.function(value, *arguments, **keywords)


def defer_call(run: LazyRun, op: Op, proxy: Any, arguments: Any, keywords: Any) -> Prepared | None:
    """Prepare a call on the proxy of an image or an array, if that comes from a file."""
    if type(proxy) not in (LazyImage, LazyArray) or (keeper := run.keeper) is None:
        return None
    source, steps = proxy.node.source, (*image_cache.steps_of(proxy.node), "Call")
    if keeper.is_watching:
        keeper.observe(steps)
    if source is None or not keeper.is_fixed(steps) or proxy.node.depth >= MAX_DEPTH:
        return None
    info = copy.copy(getattr(proxy, "info", None))
    call = calls.call_of(op, (info, *arguments), keywords, calls.common_settings(), op.function)
    if call is None or (op.guard is not None and not op.guard.holds()):
        return None
    recipe = f"{proxy.node.then(call, ValueSpec(object)).recipe()} {_RECORD}"
    if (record := keeper.cache.get(source.key(recipe))) is None:
        return functools.partial(_run_eagerly, run, op, proxy, arguments, keywords, recipe)
    kind, dtype, shape = json.loads(bytes(record))
    function = functools.partial(_run_deferred, op, info, *copy.deepcopy((arguments, keywords)))
    call = dataclasses.replace(call, function=function)
    proxy.node.memo.users += 1
    if kind == "image":
        return defer(run, proxy.node.then(call, image_spec(dtype, (*shape,))), proxy.info)
    run.deferred_steps += 1
    return given(
        LazyArray(run, proxy.node.then(call, ValueSpec(np.ndarray, np.dtype(dtype), (*shape,))))
    )


def _run_eagerly(
    run: LazyRun, op: Op, proxy: Any, arguments: Any, keywords: Any, recipe: str
) -> Any:
    """Make the call, and record its result's spec if it was quiet and left its input alone."""
    before = np.array(value := materialise(proxy))
    eager = run.from_site(functools.partial(op.function, value, *arguments, **keywords))
    result, is_quiet = run.warnings.call(op, eager)
    is_view = type(result) is type(value) is np.ndarray and np.may_share_memory(result, value)
    is_pure = is_quiet and not is_view and result is not value and np.array_equal(before, value)
    if is_pure and (spec := _described(result, getattr(proxy, "info", None))) is not None:
        site = f"{op.name} at {run.site[1]}"
        proxy.node.source.keep_unless_varying(site, recipe, [json.dumps(spec).encode()])
    return result
