"""Caching the calls of Transformers' tokenizers in a lazy run. Any process."""

import ctypes
import functools
import json
import logging
from typing import Any

import torch
import transformers
from transformers.tokenization_utils_base import AddedToken, BatchEncoding

from stoker.compiler.lazy.run import LazyRun
from stoker.compiler.lazy.values import FIELDS, Prepared, Proxy, given, materialise
from stoker.compiler.libraries.tokenizers import (
    Backend,
    are_texts,
    call_settings,
    encoding_from,
    set_call_settings,
)
from stoker.compiler.memo import configured, records
from stoker.compiler.memo.arguments import Unkeyable, constant_text
from stoker.compiler.memo.object_state import ObjectState, Rules
from stoker.compiler.memo.records import MISSING
from stoker.introspect.libraries import package_of

_TEXTS = "text", "text_pair", "text_target", "text_pair_target"
_SIMPLE = {bool, int, str, type(None)}
_OUTPUTS = frozenset({"input_ids", "attention_mask", "token_type_ids"})
_ATTRIBUTES = {"data", "_encodings", "_n_sequences"}
_TOO_LONG = "sequence-length-is-longer-than-the-specified-maximum"
_MAX_KINDS_OF_CALL = 64

_UNREAD = {"deprecation_warnings", "cache", "_tokenizer"}
_SLOW = Rules(
    lambda x: isinstance(x, type) and package_of(x) == "transformers",
    _UNREAD,
    {AddedToken: repr},
)
_FAST = _SLOW._replace(unread={*_UNREAD, "init_kwargs", "_vocab", "_merges", "_vocab_scores"})
"""A fast tokenizer has given its vocabulary to its backend."""


class _LazyEncoding(Proxy):
    """A `BatchEncoding` from a record. Most datasets never need its `Encoding` objects."""

    kind = BatchEncoding

    def __init__(self, data: dict[str, Any], count: int | None, states: bytes) -> None:
        self.data, self._count, self._states = data, count, states

    @property
    def fields(self) -> frozenset[str]:  # type: ignore[override]
        return _OUTPUTS.intersection(self.data)

    def __getattr__(self, name: str) -> Any:
        if name not in _OUTPUTS:
            raise AttributeError(name)
        return self.data[name]

    def readable_items(self, key: Any) -> Any:
        return self.data if self.value is None and key in self.data else None

    def compute(self) -> Any:
        encodings = [*map(encoding_from, self._states.split(b"\n"))] if self._states else None
        value = object.__new__(BatchEncoding)
        vars(value).update(data=self.data, _encodings=encodings, _n_sequences=self._count)
        return value


def _is_table_of_ids(value: Any) -> bool:
    is_ids = type(value) is torch.Tensor and value.dtype is torch.int64 and value.is_cpu
    return is_ids and value.ndim == 2 and value.stride() == (value.shape[1], 1) and value.nbytes > 0


def _packed(data: dict[str, Any], count: int | None, states: bytes) -> bytes:
    """Return the plain form of the usual result, which loads in a third of the time."""
    layout = _layout_text(count, *[(name, *x.shape) for name, x in data.items()])
    tables = [ctypes.string_at(x.data_ptr(), x.nbytes) for x in data.values()]
    return b"".join([layout, *tables, states])


@functools.lru_cache(1024)
def _layout_text(*layout: Any) -> bytes:
    return json.dumps(layout).encode() + b"\n"


_layout_in = functools.lru_cache(1024)(json.loads)


def _unpacked(plain: bytes) -> _LazyEncoding:
    start = plain.index(b"\n") + 1
    count, *tables = _layout_in(plain[:start])
    data = {}
    for name, rows, columns in tables:
        table = data[name] = torch.empty(rows, columns, dtype=torch.int64)
        part = plain[start : start + table.nbytes]
        ctypes.memmove(table.data_ptr(), part, len(part))
        start += len(part)
    return _LazyEncoding(data, count, plain[start:])


class TokenizerSubject(configured.Subject):
    load = staticmethod(records.load_small)

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, self.native = tokenizer, vars(tokenizer).get("_tokenizer")
        self._backend = None if self.native is None else Backend(self.native)
        self._state = ObjectState(_FAST if self._backend else _SLOW, tokenizer, BatchEncoding)
        self.text = f"{self._state.text} {self._backend and self._backend.text}"
        self.is_known_pure = self._backend is not None
        # What a fast one logs depends on only the options, or else on the length.
        self.logger = None if self._backend else logging.getLogger(transformers.__name__)
        self.settings: dict[str, Any] = {}
        """The settings that each kind of call has left in the backend."""

    def is_current(self) -> bool:
        if vars(self._tokenizer).get("_tokenizer") is not self.native:
            return False
        return self._state.is_current() and (self._backend is None or self._backend.is_current())

    def note_settings(self, options: str) -> None:
        if len(self.settings) < _MAX_KINDS_OF_CALL:
            self.settings[options] = self._backend and call_settings(self.native)

    def apply_settings(self, options: str) -> None:
        """Leave the backend as a real call with those options has left it."""
        if (settings := self.settings[options]) is not None:
            set_call_settings(self.native, settings)

    def to_plain(self, result: Any) -> Any:
        if type(result) is not BatchEncoding:
            return [result]
        if vars(result).keys() != _ATTRIBUTES or result.encodings == []:
            raise ValueError("it has other attributes")
        states = b"\n".join([x.__getstate__() for x in result.encodings or ()])
        parts: list[Any] = [result.data, result.n_sequences, states]
        return _packed(*parts) if all(map(_is_table_of_ids, result.data.values())) else parts

    def from_plain(self, plain: Any) -> Any:
        if type(plain) is bytes:
            return _unpacked(plain)
        return plain[0] if len(plain) == 1 else _LazyEncoding(*plain)

    def may_log_length(self, keywords: dict[str, Any]) -> bool:
        """Return whether a call would log that its result is too long, which happens once."""
        is_limited = keywords.get("max_length") is not None or keywords.get("truncation") is True
        return not (is_limited or self._tokenizer.deprecation_warnings.get(_TOO_LONG))


def _longest(result: Any) -> int:
    """Return the length of the longest sequence in what a tokenizer has given."""
    if type(result) is _LazyEncoding:
        return max(map(_longest, result.data.values()))
    if type(result) is list:
        return max(map(len, result)) if result and type(result[0]) is list else len(result)
    shape: Any = getattr(result, "shape", ())
    return max(shape, default=0)


def _options_text(keywords: dict[str, Any]) -> str:
    if _SIMPLE.issuperset(map(type, keywords.values())):
        return repr(keywords)
    return repr({name: constant_text(value) for name, value in keywords.items()})


def tokenize(
    run: LazyRun, function: Any, tokenizer: Any, /, *arguments: Any, **keywords: Any
) -> Prepared | None:
    if (found := configured.subject_for(run, function, tokenizer, TokenizerSubject)) is None:
        return None
    site, subject = found
    names = [x for x in _TEXTS if x in keywords]
    texts = [*map(materialise, (*arguments, *map(keywords.pop, names)))]
    try:
        absent = [x is None for x in texts]
        options = f"{function.__name__} {names} {absent} {_options_text(keywords)}"
    except Unkeyable:
        return None
    if not are_texts(texts):
        return None

    def call(*values: Any) -> Any:
        named = dict(zip(names, values[len(arguments) :], strict=True))
        result = function(tokenizer, *values[: len(arguments)], **named, **keywords)
        subject.note_settings(options)
        return result

    if options not in subject.settings:
        return run.from_site(lambda: call(*texts))
    runs = site.runs
    result = configured.result_of(run, site, function, subject, options, call, *texts)
    if result is MISSING:
        return None
    if site.runs == runs:  # a hit
        if subject.may_log_length(keywords) and _longest(result) > tokenizer.model_max_length:
            return None
        subject.apply_settings(options)
    return given(result)


FIELDS.update(_OUTPUTS)
