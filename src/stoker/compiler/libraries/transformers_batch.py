"""Calling a fast tokenizer of Transformers for a whole batch, with the cache. Any process.

None of the user's code runs between the samples, so one look at the tokenizer's state serves all.
A record holds only one sample's numbers, and any other use of the result is left to a lazy run.
"""

import array
import functools
import itertools
import warnings
from typing import Any

import numpy as np
import torch
import xxhash
from tokenizers import Tokenizer
from transformers.tokenization_utils_base import BatchEncoding

from stoker.compiler.batch import columns as col
from stoker.compiler.batch.columns import Column, unsupported
from stoker.compiler.batch.keeping import EpochCache
from stoker.compiler.batch.objects import TYPE_HANDLERS, MappingProxy, TypeHandlers
from stoker.compiler.batch.run import Run
from stoker.compiler.errors import Unsupported
from stoker.compiler.libraries.tokenizers import call_settings, set_call_settings
from stoker.compiler.libraries.transformers_text import TokenizerSubject
from stoker.compiler.memo.keeping import cpu_clock
from stoker.compiler.memo.settings import label_of
from stoker.compiler.registry import Op
from stoker.fetch.decision import KeptValue
from stoker.introspect.libraries import module_of

_FORMAT = "token ids 1"
_OPTIONS = {
    *("add_special_tokens", "padding", "truncation", "max_length", "pad_to_multiple_of"),
    *("return_attention_mask", "return_token_type_ids", "return_special_tokens_mask"),
    *("padding_side", "verbose"),
}
_SIMPLE = {bool, int, str, type(None)}
_HOOKS = "_encode_plus", "_batch_encode_plus", "_switch_to_input_mode"
"""The methods by which a model's own tokenizer changes itself, or does more than encode."""
_KINDS = {"pt": torch.Tensor, "np": np.ndarray, None: list}
_MAX_RECORD_BYTES = 1 << 30
_MAX_NOTES = 64


class _Encodings(MappingProxy):
    """The samples' `BatchEncoding`s."""


def _attribute(run: Run, owner: _Encodings, name: str) -> Any:
    if name in owner.data:
        return owner.data[name]
    if name in ("items", "keys", "pop"):  # `get` also takes the number of an `Encoding`
        return run.attribute(owner.data, name)
    if name == "__class__":
        return BatchEncoding
    raise unsupported(f"BatchEncoding.{name}")


def _item(run: Run, owner: _Encodings, key: Any) -> Any:
    if type(key) is not str:
        raise unsupported("the Encoding objects of a BatchEncoding")
    return owner.data[key]


TYPE_HANDLERS[_Encodings] = TypeHandlers(_attribute, _item)


class _CallKind:
    """A kind of call of one tokenizer. A first call shows its fields and its side effects."""

    def __init__(self, op: Op, tokenizer: Any, options: dict[str, Any], texts: Any) -> None:
        self._function, self._tokenizer, self._options = op.function, tokenizer, options
        self.subject = TokenizerSubject(tokenizer)
        hooks = filter(None, (getattr(type(tokenizer), name, None) for name in _HOOKS))
        if any(".models." in module_of(x) for x in hooks):
            raise unsupported(f"a {type(tokenizer).__name__}")
        if self.subject.may_log_length(options):
            raise unsupported("a tokenizer without truncation")
        self._prefix = f"{_FORMAT} {label_of(op)} {self.subject.text} {options} "
        with warnings.catch_warnings():
            warnings.simplefilter("error")  # a warning depends on only the options
            started, first = cpu_clock(), self._function(tokenizer, *texts, **options)
        self.seconds, self.settings = cpu_clock() - started, call_settings(self.subject.native)
        self.names = None if type(first) is list else [*first]

    def records(self, memory: EpochCache, samples: list[tuple[Any, ...]]) -> list[Any]:
        """Return each sample's fields, one after another, as 32-bit numbers."""
        cache = memory.records
        keys = [xxhash.xxh3_128_intdigest(f"{self._prefix}{x!r}".encode()) for x in samples]
        found: list[Any] = [cache.head(key, _MAX_RECORD_BYTES) for key in keys]
        missing = [at for at, record in enumerate(found) if record is None]
        for at in missing:
            result = self._function(self._tokenizer, *samples[at], **self._options)
            fields = [result] if self.names is None else map(result.__getitem__, self.names)
            found[at] = array.array("I", [*itertools.chain(*fields)]).tobytes()
        for at in missing:
            cache.put(keys[at], [found[at]])
        cache.count_many(len(found) - len(missing), len(missing))
        return found


def _encoder(memory: EpochCache, op: Op, tokenizer: Any, options: Any, texts: Any) -> _CallKind:
    key = op, id(tokenizer), repr(options)
    if (encoder := memory.notes.get(key)) is None or not encoder.subject.is_current():
        memory.notes[_CallKind] = count = memory.notes.get(_CallKind, 0) + 1
        if count > _MAX_NOTES:
            raise Unsupported("the tokenizer or its options keep changing")
        encoder = memory.notes[key] = _CallKind(op, tokenizer, options, texts)
    return encoder


def _columns(records: list[Any], count: int, kind: type) -> list[Column]:
    """Return the column of each field."""
    if kind is not list and len(set(map(len, records))) == 1:
        table = np.frombuffer(b"".join(records), np.uint32).reshape(len(records), count, 1, -1)
        fields = [table[:, at].astype(np.int64) for at in range(count)]
        spec = col.spec_of((torch.from_numpy if kind is torch.Tensor else np.array)(fields[0][0]))
        return [Column(len(records), spec, x, is_owned=True) for x in fields]
    rows = [np.frombuffer(x, np.uint32).reshape(count, -1).tolist() for x in records]
    if kind is not list:
        make: Any = torch.tensor if kind is torch.Tensor else np.array
        rows = [[make([field]) for field in row] for row in rows]
    return [Column.of([*field]) for field in zip(*rows, strict=True)]


def _samples(run: Run, text: Any, pair: Any) -> list[tuple[Any, ...]]:
    texts = [col.per_sample(x, run.size) for x in (text, pair)]
    if {*map(type, texts[0])} != {str} or not {*map(type, texts[1])} <= {str, type(None)}:
        raise unsupported("a tokenizer that is given anything but a text or two")
    return [*zip(*texts, strict=True)]


def tokenize_batch(
    run: Run,
    op: Op,
    tokenizer: Any,
    /,
    text: Any,
    text_pair: Any = None,
    *,
    return_tensors: Any = None,
    **options: Any,
) -> Any:
    if (memory := run.cache) is None:
        raise Unsupported("a tokenizer runs once a sample, until its result is cached")
    is_simple = _SIMPLE.issuperset(map(type, (return_tensors, *options.values())))
    if not (is_simple and options.keys() <= _OPTIONS and return_tensors in _KINDS):
        raise unsupported("those options of a tokenizer")
    if (
        run.draws.cursor
        or type(native := run.lookup.field(tokenizer, "_tokenizer")) is not Tokenizer
    ):
        raise unsupported("a tokenizer after a draw, or one that is written in Python")
    samples = _samples(run, text, text_pair)
    restore = functools.partial(set_call_settings, native, call_settings(native))
    try:
        encoder = _encoder(memory, op, tokenizer, options, samples[0])
        records = encoder.records(memory, samples)
    except Exception as error:  # which eager loading raises again, if it is the tokenizer's
        raise unsupported("this call of a tokenizer") from error
    finally:
        restore()
    # The backend must end as the batch's last sample leaves it, whichever branch that takes.
    last = run.size - 1 if run.positions is None else run.positions[-1]
    if memory.is_last_call(native, last, restore):
        set_call_settings(native, encoder.settings)
    if not all(map(len, records)):
        raise unsupported("a text without tokens")
    if (line := run.lines[-1]) not in memory.kept:
        size = sum(map(len, records)) // len(records)
        memory.kept[line] = KeptValue(line, ("", 0), "", size, encoder.seconds)
    columns = _columns(records, len(encoder.names or [0]), _KINDS[return_tensors])
    if encoder.names is None:
        return columns[0]
    return _Encodings(run.new(dict(zip(encoder.names, columns, strict=True))))
