"""A substitute for the `pad` method of Transformers' tokenizers. Any process."""

import sys
from typing import Any

import numpy as np

from stoker.compiler.collate.cells import Cells, Table, tensor_of
from stoker.compiler.collate.originals import Originals, inherits
from stoker.fetch.runner import Declined
from stoker.introspect.libraries import package_of

TOKENIZERS = "transformers.tokenization_utils_base"

_METHODS = "pad", "_pad", "_get_padding_truncation_strategies"
_MAX_WIDTH = 1 << 24  # a tokenizer with no limit has a far greater `model_max_length`
_ORIGINALS = Originals(
    {
        TOKENIZERS: """
            PreTrainedTokenizerBase.pad PreTrainedTokenizerBase._pad
            PreTrainedTokenizerBase._get_padding_truncation_strategies
            PreTrainedTokenizerBase.get_special_tokens_mask
            BatchEncoding.__init__ BatchEncoding.convert_to_tensors to_py_obj
        """,
        "torch": "tensor",
    }
)


def _inherits(tokenizer: Any, name: str) -> bool:
    return inherits(tokenizer, sys.modules[TOKENIZERS].PreTrainedTokenizerBase, name)


def special_tokens(tokenizer: Any) -> list[int] | None:
    """Return the ids that `get_special_tokens_mask` marks, or None if it has rules of its own."""
    if not _inherits(tokenizer, "get_special_tokens_mask"):
        return None
    tokens: list[int] = tokenizer.all_special_ids
    return tokens if set(map(type, tokens)) == {int} else None


class Padding:
    """A tokenizer's way to pad, given the arguments of `pad`. Unusual ones are declined."""

    def __init__(self, tokenizer: Any, padding: Any, max_length: Any, multiple: Any) -> None:
        if not _ORIGINALS.hold() or package_of(tokenizer) != "transformers":
            raise Declined
        if not all(_inherits(tokenizer, name) for name in _METHODS):
            raise Declined
        if padding is not True and not (
            isinstance(padding, str) and padding in ("longest", "max_length")
        ):
            raise Declined
        if not all(x is None or (type(x) is int and x > 0) for x in (max_length, multiple)):
            raise Declined
        if vars(tokenizer).get("_special_tokens_map", {}).get("pad_token") is None:
            raise Declined  # and asking for it would log an error
        self._tokenizer, self._max_length, self._multiple = tokenizer, max_length, multiple or 1
        self.token, self.side = tokenizer.pad_token_id, tokenizer.padding_side
        self.is_fixed = padding == "max_length"
        self.warns = padding is True and max_length is not None
        if type(self.token) is not int or self.token < 0 or self.side not in ("left", "right"):
            raise Declined

    def rounded(self, width: int) -> int:
        return int(width + -width % self._multiple)

    def _width(self, ids: Cells) -> int:
        if not self.is_fixed:
            return self.rounded(ids.longest())
        width = self._max_length or self._tokenizer.model_max_length
        if type(width) is not int or width > _MAX_WIDTH:
            raise Declined
        return self.rounded(width)

    def apply(self, table: Table) -> Any:
        """Return the padded batch of tensors, as a `BatchEncoding`."""
        inputs = self._tokenizer.model_input_names
        if inputs[0] != "input_ids" or "input_ids" not in table.names:
            raise Declined
        columns = {name: table.read(name) for name in table.names}
        ids = columns["input_ids"]
        if not ids.are_tensors and any(cells.are_tensors for cells in columns.values()):
            raise Declined  # those would keep their dtypes
        places, batch = ids.places(self._width(ids), self.side), {}
        fillers = {
            "input_ids": self.token,
            "token_type_ids": self._tokenizer.pad_token_type_id,
            "special_tokens_mask": 1,
        }
        if "attention_mask" in inputs:
            fillers["attention_mask"] = 0
            if "attention_mask" not in columns:
                columns["attention_mask"] = ids._replace(values=np.ones_like(ids.values))
        for name, cells in columns.items():
            if name not in fillers:
                batch[name] = tensor_of(cells.stacked())
            elif cells.lengths == ids.lengths:
                batch[name] = cells.spread(places, fillers[name])
            else:
                raise Declined
        return sys.modules[TOKENIZERS].BatchEncoding(batch)

    def finish(self, batch: Any) -> Any:
        """Return the batch, after the library's warning about a length that it ignores."""
        if self.warns:
            self._tokenizer._get_padding_truncation_strategies(True, max_length=self._max_length)
        return batch
