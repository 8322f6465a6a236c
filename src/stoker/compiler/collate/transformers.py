"""Substitutes for Transformers' collators, which fill each tensor in one step. Any process.

`prepare` has no side effect, and declines whatever is unusual. The steps that draw, warn or call
the model are left to the function that it returns, and are the library's own.
"""

import copy
import functools
import os
import sys
from collections.abc import Callable
from typing import Any

import torch

from stoker.compiler.batch.columns import same
from stoker.compiler.collate.cells import Cells, Table, table_of, tensor_of
from stoker.compiler.collate.originals import Originals, has_own_methods, is_release
from stoker.compiler.collate.padding import TOKENIZERS, Padding, special_tokens
from stoker.fetch.map_style import Finish
from stoker.fetch.runner import Declined, Differs
from stoker.torch_internals import has_modes

_COLLATORS, TRAINER = "transformers.data.data_collator", "transformers.trainer_utils"
_IGNORED_LABEL = -100
_ORIGINALS = Originals(
    {
        _COLLATORS: """
            default_data_collator torch_default_data_collator pad_without_fast_tokenizer_warning
            DefaultDataCollator.__call__ DataCollatorWithPadding.__call__
            DataCollatorForSeq2Seq.__call__
            DataCollatorForTokenClassification.__call__
            DataCollatorForTokenClassification.torch_call
            DataCollatorForLanguageModeling.__call__ DataCollatorForLanguageModeling.torch_call
            DataCollatorForLanguageModeling.torch_mask_tokens
        """,
        "torch": "tensor stack",
    }
)
_REMOVER = Originals(
    {TRAINER: "RemoveColumnsCollator.__call__ RemoveColumnsCollator._remove_columns"}
)


def _default(_collator: Any, table: Table) -> Finish:
    batch = {}
    if label := next((name for name in ("label", "label_ids") if name in table.names), None):
        cells = table.read(label)
        is_list = cells.lengths is not None
        if cells.are_tensors or cells.values.dtype.kind == "b" or is_list != (label != "label"):
            raise Declined
        batch["labels"] = tensor_of(cells.stacked())
    for name in table.names:
        if name not in ("label", "label_ids") and not table.is_text(name):
            if (cells := table.read(name)).are_tensors:
                raise Declined  # the library stacks those, which is as quick
            batch[name] = tensor_of(cells.stacked())
    return lambda: batch


def _padding_of(collator: Any) -> Padding:
    settings = collator.padding, collator.max_length, collator.pad_to_multiple_of
    return Padding(collator.tokenizer, *settings)


def _with_padding(collator: Any, table: Table) -> Finish:
    padding = _padding_of(collator)
    batch = padding.apply(table)
    for name in "label", "label_ids":
        if name in batch:
            batch["labels"] = batch.pop(name)
    return functools.partial(padding.finish, batch)


def _without_labels(table: Table) -> tuple[Table, str, Cells | None]:
    """Return the table without its labels, and the labels' name and cells."""
    label = "label" if "label" in table.names else "labels"
    rest = table._replace(names=[name for name in table.names if name != label])
    return rest, label, table.read(label) if label in table.names else None


def _for_tokens(collator: Any, table: Table) -> Finish:
    padding, (rest, name, labels) = _padding_of(collator), _without_labels(table)
    batch = padding.apply(rest)
    if labels is not None:
        width = batch["input_ids"].shape[1]
        batch[name] = labels.padded(width, collator.label_pad_token_id, padding.side)
    return functools.partial(padding.finish, batch)


def _for_sequences(collator: Any, table: Table) -> Finish:
    padding, (rest, _, labels) = _padding_of(collator), _without_labels(table)
    batch = padding.apply(rest)
    if labels is None:
        batch["labels"] = None
        return functools.partial(padding.finish, batch)
    is_fixed = padding.is_fixed and collator.max_length is not None
    width = padding.rounded(collator.max_length if is_fixed else labels.longest())
    batch["labels"] = labels.padded(width, collator.label_pad_token_id, padding.side)

    def finish() -> Any:
        padding.finish(batch)
        if hasattr(model := collator.model, "prepare_decoder_input_ids_from_labels"):
            shifted = model.prepare_decoder_input_ids_from_labels(labels=batch["labels"])
            batch["decoder_input_ids"] = shifted
        return batch

    return finish


def _for_language(collator: Any, table: Table) -> Finish:
    settings = vars(collator)
    if "generator" not in settings or settings.get("whole_word_mask"):
        raise Declined
    if collator.seed is not None and not _has_seeded(collator):
        raise Declined  # the library's first call in a process makes its generator
    padding = Padding(collator.tokenizer, True, None, collator.pad_to_multiple_of)
    batch = padding.apply(table)
    ids, special = batch["input_ids"], batch.pop("special_tokens_mask", None)
    if "offset_mapping" in batch:
        raise Declined
    if not collator.mlm:
        batch["labels"] = ids.masked_fill(ids == padding.token, _IGNORED_LABEL)
        return lambda: batch
    if special is None and (tokens := special_tokens(collator.tokenizer)) is not None:
        special = torch.isin(ids, torch.tensor(tokens))

    def finish() -> Any:
        masked = collator.torch_mask_tokens(ids, special_tokens_mask=special)
        batch["input_ids"], batch["labels"] = masked
        return batch

    return finish


def _has_seeded(collator: Any) -> bool:
    is_here = vars(collator).get("_generator_pid", os.getpid()) == os.getpid()
    return is_here and type(collator.generator) is torch.Generator


_SUBSTITUTES = {
    "default_data_collator": _default,
    "torch_default_data_collator": _default,
    "DefaultDataCollator": _default,
    "DataCollatorWithPadding": _with_padding,
    "DataCollatorForTokenClassification": _for_tokens,
    "DataCollatorForSeq2Seq": _for_sequences,
    "DataCollatorForLanguageModeling": _for_language,
}


def unwrapped(collator: Any) -> Any:
    """Return the collator inside the wrapper with which `Trainer` removes columns."""
    remover = getattr(sys.modules.get(TRAINER), "RemoveColumnsCollator", None)
    return collator.data_collator if type(collator) is remover else collator


def _substitute_for(collator: Any) -> Callable[[Any, Table], Finish] | None:
    space = getattr(sys.modules.get(_COLLATORS), "__dict__", {})
    for name, substitute in _SUBSTITUTES.items():
        if name in space and (space[name] is collator or space[name] is type(collator)):
            return substitute
    return None


def knows(collator: Any) -> bool:
    """Return whether there is a substitute for exactly that collator's class."""
    if _COLLATORS not in sys.modules or not is_release("transformers", "4", "5"):
        return False
    return _substitute_for(unwrapped(collator)) is not None and _ORIGINALS.hold()


def view_of(samples: Any) -> Table:
    return table_of(samples, (dict, sys.modules[TOKENIZERS].BatchEncoding))


def _without_unused(remover: Any, table: Table) -> Table:
    if not _REMOVER.hold() or has_own_methods(remover):
        raise Declined
    if not table.are_dicts:
        return table
    kept = [name for name in table.names if name in remover.signature_columns]
    may_log = not remover.message_logged and remover.logger and remover.model_name
    if may_log and kept != table.names:
        raise Declined
    return table._replace(names=kept)


def prepare(collator: Any, table: Table) -> Finish:
    """Fill a batch's tensors, and return the function that completes the batch."""
    if (inner := unwrapped(collator)) is not collator:
        collator, table = inner, _without_unused(collator, table)
    substitute = _substitute_for(collator)
    if substitute is None or not _ORIGINALS.hold() or has_own_methods(collator):
        raise Declined
    if has_modes() or torch.get_default_dtype() is not torch.float32:
        raise Declined
    if getattr(collator, "return_tensors", "pt") != "pt":
        raise Declined
    return substitute(collator, table)


def variant(collator: Any, table: Table) -> Any:
    """Return the settings and names on which a substitute's steps depend."""
    inner = unwrapped(collator)
    settings = [getattr(inner, name, None) for name in ("padding", "pad_to_multiple_of", "mlm")]
    side = getattr(getattr(inner, "tokenizer", None), "padding_side", None)
    return type(inner), settings, side, table.names


def _rehearsal(collator: Any) -> Any:
    """Return a copy of the collator that has no side effect. All copies make the same draws."""
    twin = copy.copy(collator)
    if (inner := unwrapped(collator)) is not collator:
        twin.data_collator = _rehearsal(inner)
    elif twin is not collator:  # a function is its own copy
        quiet = {"model": None, "seed": None, "generator": torch.Generator()}
        if getattr(twin, "padding", None) is True:
            quiet["max_length"] = None  # which the library ignores with a warning
        vars(twin).update({name: x for name, x in quiet.items() if name in vars(twin)})
    return twin


def compare(collator: Any, table: Table, samples: Any) -> None:
    """Raise `Differs` unless the substitute makes of the table what the library does of samples."""
    got = prepare(_rehearsal(collator), table)()
    expected = _rehearsal(collator)(samples)
    if type(got) is not type(expected) or not same(dict(got), dict(expected)):
        raise Differs("its first batch differs from the library's")
