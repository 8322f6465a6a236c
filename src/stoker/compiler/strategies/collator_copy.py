"""Loaders with Transformers' collators that need no workers. Runs in the trainer.

The dataset is a Hugging Face table or a `Subset` of one, and the collator neither draws nor calls a
model. Workers would have both as they were at `iter()`, so the trainer reads copies.
"""

import copy
import dataclasses
import functools
import sys
import types
from typing import Any

from torch.utils.data import Subset

from stoker.compiler.collate import transformers
from stoker.compiler.collate.originals import Originals, has_own_methods
from stoker.compiler.collate.padding import Padding
from stoker.compiler.strategies import arrow
from stoker.fetch.runner import Declined
from stoker.fetch.spec import FetchSpec, look_through
from stoker.torch_internals import is_unpatched

_SEEDING = Originals({transformers.TRAINER: "seed_worker set_seed"})


def only_seeds(worker_init_fn: Any) -> bool:
    """Return whether that is `Trainer`'s function. The dynamic schedule overrides its seeds."""
    function = worker_init_fn.func if type(worker_init_fn) is functools.partial else worker_init_fn
    return _SEEDING.hold() and function is sys.modules[transformers.TRAINER].seed_worker


def _is_pure(collator: Any) -> bool:
    """Return whether only the library's code runs in a call, and draws nothing."""
    if not transformers.knows(collator) or has_own_methods(collator):
        return False
    inner = transformers.unwrapped(collator)
    settings = vars(inner)
    if has_own_methods(inner) or settings.get("mlm") or settings.get("model") is not None:
        return False
    if settings.get("return_tensors", "pt") != "pt":
        return False  # a batch might share lists with the dataset
    try:
        return "tokenizer" not in settings or bool(Padding(inner.tokenizer, True, None, None))
    except Declined:
        return False


def _with_own_settings(value: Any) -> Any:
    """Copy a collator or a tokenizer, and its lists and dicts."""
    if type(value) is types.FunctionType:
        return value
    twin = object.__new__(type(value))
    for name, part in vars(value).items():
        if name in ("data_collator", "tokenizer") and callable(part):
            vars(twin)[name] = _with_own_settings(part)
        else:
            vars(twin)[name] = part.copy() if type(part) in (list, dict, set) else part
    return twin


def applies(spec: FetchSpec) -> bool:
    subsets = look_through(spec.dataset)[1]
    if subsets and not (is_unpatched(Subset) and all(map(_has_plain_indices, subsets))):
        return False
    return _is_pure(spec.collate_fn) and arrow.applies(spec)


def _has_plain_indices(subset: Any) -> bool:
    indices = subset.indices
    is_listed = type(indices) in (list, tuple) and set(map(type, indices)) <= {int}
    return (is_listed or type(indices) is range) and "__getitems__" not in vars(subset)


def private_copy(spec: FetchSpec) -> FetchSpec:
    """Return the spec with copies of its dataset and collator. They share the immutable table."""
    table, subsets = look_through(spec.dataset)
    dataset, collator = copy.deepcopy(table), _with_own_settings(spec.collate_fn)
    for subset in reversed(subsets):
        dataset = Subset(dataset, subset.indices[:])
    return dataclasses.replace(spec, dataset=dataset, collate_fn=collator)
