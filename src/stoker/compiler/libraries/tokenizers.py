"""The state of the `tokenizers` library's tokenizers, and the entries for encoding. Any process."""

import inspect
import operator
from typing import Any

import tokenizers
import xxhash
from tokenizers import Encoding, Tokenizer, models
from tokenizers.implementations import BaseTokenizer

from stoker.compiler.frontend.calls import NATIVE_CLASSES
from stoker.compiler.lazy.run import LazyRun
from stoker.compiler.lazy.values import Prepared, given, materialise
from stoker.compiler.libraries.tokenizers_layout import quick_stamp
from stoker.compiler.memo import configured, records
from stoker.compiler.memo.arguments import Unkeyable
from stoker.compiler.memo.records import MISSING

_MODELS = models.BPE, models.WordPiece, models.WordLevel, models.Unigram
_SAMPLING = "dropout", "alpha"
_steps_of = operator.attrgetter("normalizer", "pre_tokenizer", "post_processor")


def _finds_added_tokens(tokenizer: Any) -> bool:
    """Return whether each added token is looked for in the form that the normalizer now gives it.

    A normalizer that is edited in place leaves the old forms, which later change without a sign.
    """
    return all(
        number in tokenizer.encode(token.content, add_special_tokens=False).ids
        for number, token in tokenizer.get_added_tokens_decoder().items()
        if token.normalized and not (token.special and tokenizer.encode_special_tokens)
    )


class Backend:
    """All of a `Tokenizer`'s state but for what a call of Transformers sets. Raises `Unkeyable`.

    The library shows a new vocabulary only in the model's whole state, which takes milliseconds to
    get. That is compared at each look, unless the release has a `quick_stamp`.
    """

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        if type(tokenizer) is not Tokenizer or type(model := tokenizer.model) not in _MODELS:
            raise Unkeyable
        size = tokenizer.get_vocab_size(False)
        has_gaps = model.id_to_token(size - 1) is None or model.id_to_token(size)
        if has_gaps or any(getattr(model, name, None) for name in _SAMPLING):
            raise Unkeyable
        members = vars(type(model))  # whose order varies by run
        self._options = sorted(x for x in members if inspect.isgetsetdescriptor(members[x]))
        self._stamp = quick_stamp(model, size) or operator.methodcaller("__getstate__")
        self._seen = self._look()
        if not _finds_added_tokens(tokenizer):
            raise Unkeyable
        state = model.__getstate__() + repr(self._seen[1:]).encode()
        self.text = f"{tokenizers.__version__} {xxhash.xxh3_128_hexdigest(state)}"

    def _look(self) -> list[Any]:
        tokenizer, model = self._tokenizer, self._tokenizer.model
        return [
            self._stamp(model),
            [getattr(model, name) for name in self._options],
            # A step that is written in Python has no state to give, and raises an exception.
            [x if x is None else x.__getstate__() for x in _steps_of(tokenizer)],
            tokenizer.get_added_tokens_decoder(),
            len(vars(tokenizer)),
        ]

    def is_current(self) -> bool:
        try:
            return self._look() == self._seen and not self._seen[-1]
        except Exception:
            return False


call_settings = operator.attrgetter("truncation", "padding", "encode_special_tokens")


def set_call_settings(tokenizer: Any, settings: tuple[Any, ...]) -> None:
    if settings == call_settings(tokenizer):
        return
    truncation, padding, tokenizer.encode_special_tokens = settings
    tokenizer.no_truncation()
    tokenizer.no_padding()
    if truncation is not None:
        tokenizer.enable_truncation(**truncation)
    if padding is not None:
        tokenizer.enable_padding(**padding)


def encoding_from(state: bytes) -> Any:
    """Return the `Encoding` whose `__getstate__` gave that JSON."""
    encoding = Encoding()
    encoding.__setstate__(state)
    return encoding


def are_texts(values: Any) -> bool:
    """Return whether each value is text, None, or a list or tuple of such values."""
    return all(
        isinstance(x, str) or x is None or (type(x) in (list, tuple) and are_texts(x))
        for x in values
    )


class _Encoder(configured.Subject):
    is_known_pure = True
    load = staticmethod(records.load_small)

    def __init__(self, tokenizer: Any) -> None:
        self._backend = Backend(tokenizer)
        self.text = self._backend.text

    def is_current(self) -> bool:
        return self._backend.is_current()

    def to_plain(self, result: Any) -> Any:
        return result.__getstate__()

    def from_plain(self, plain: Any) -> Any:
        return encoding_from(plain)


def _encode(
    run: LazyRun, function: Any, owner: Any, /, *arguments: Any, **keywords: Any
) -> Prepared | None:
    tokenizer = owner if type(owner) is Tokenizer else getattr(owner, "_tokenizer", None)
    if (found := configured.subject_for(run, function, tokenizer, _Encoder)) is None:
        return None

    def encode(positional: Any, named: Any) -> Any:
        return function(owner, *positional, **named)

    data = [*map(materialise, arguments)], {x: materialise(y) for x, y in keywords.items()}
    options = repr(call_settings(tokenizer))
    result = configured.result_of(run, found[0], function, found[1], options, encode, *data)
    return None if result is MISSING else given(result)


NATIVE_CLASSES.add(Tokenizer)
configured.define_method(Tokenizer, "encode", _encode)
configured.define_method(BaseTokenizer, "encode", _encode)
