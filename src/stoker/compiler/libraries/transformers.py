"""The entries for Transformers' tokenizers. Any process."""

from typing import Any

import torch
from transformers.tokenization_utils_base import PreTrainedTokenizerBase

from stoker.compiler.batch.columns import same
from stoker.compiler.collate.originals import is_release
from stoker.compiler.collate.padding import Padding
from stoker.compiler.collate.transformers import view_of
from stoker.compiler.lazy.run import LazyRun
from stoker.compiler.libraries.transformers_batch import tokenize_batch
from stoker.compiler.libraries.transformers_text import tokenize
from stoker.compiler.memo.configured import define_method
from stoker.compiler.registry import define
from stoker.fetch.runner import Declined
from stoker.torch_internals import has_modes


def _pad(
    run: LazyRun,
    function: Any,
    tokenizer: Any,
    samples: Any,
    /,
    padding: Any = True,
    max_length: Any = None,
    pad_to_multiple_of: Any = None,
    *,
    return_tensors: Any = None,
) -> Any:
    if type(samples) is not list or not samples or return_tensors != "pt":
        return None
    if has_modes() or torch.get_default_dtype() is not torch.float32:
        return None
    settings = padding, max_length, pad_to_multiple_of
    try:
        if (substitute := Padding(tokenizer, *settings)).warns:
            return None
        batch = substitute.apply(view_of(samples))
    except Declined:
        return None

    def agrees(_: Any) -> bool:
        return same(dict(batch), dict(function(tokenizer, samples, *settings, return_tensors="pt")))

    name = f"padding {' '.join(batch)} on the {substitute.side}"
    run.deferred_steps += 1
    return batch if run.checks.passes(name, agrees, None) else None


if is_release("transformers", "4", "5"):
    define(PreTrainedTokenizerBase, "pad", None, quick=_pad)
    for _name in "__call__", "encode", "encode_plus":
        define_method(PreTrainedTokenizerBase, _name, tokenize, batched=tokenize_batch)
