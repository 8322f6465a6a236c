"""An exception on its way from a worker to the trainer."""

import contextlib
import pickle
import traceback
from typing import NamedTuple

from stoker import torch_internals
from stoker.transport.codec import serialize


def advice_for(error: BaseException) -> str:
    """Return the remedy for an error with a known cause, or else an empty string."""
    text = "".join(traceback.format_exception_only(error))
    if "CUDA in forked subprocess" in text or "CUDA error: initialization error" in text:
        return (
            "CUDA cannot be used in a worker forked from a process that has used it. Keep the "
            "dataset on the CPU and pass device=, or pass multiprocessing_context='spawn'."
        )
    return ""


class Failure(NamedTuple):
    """An exception's text and type. The exception may not pickle, and its traceback holds data."""

    pickled_type: bytes | None
    identity: int
    name: str
    text: str

    @classmethod
    def of(cls, error: BaseException, where: str, advice: str = "") -> "Failure":
        kind = type(error)
        try:
            pickled = serialize(kind).payload
        except Exception:
            pickled = None
        trace = "".join(traceback.format_exception(error))
        text = f"Caught {kind.__name__} {where}.\nOriginal {trace}{advice}"
        return cls(pickled, id(kind), kind.__qualname__, text)

    def exception(self) -> BaseException:
        kind = self._type()
        try:
            if kind is KeyError:
                return KeyError(torch_internals.unquoted_key(self.text))
            if getattr(kind, "message", None):
                return kind(message=self.text)  # type: ignore[call-arg]
            return kind(self.text)
        except Exception:
            return RuntimeError(self.text)

    def _type(self) -> type[BaseException]:
        if self.pickled_type is not None:
            with contextlib.suppress(Exception):
                return pickle.loads(self.pickled_type)  # type: ignore[no-any-return]
        # A class defined in a function has no importable name, but a fork keeps its address.
        kinds: list[type[BaseException]] = [BaseException]
        while kinds:
            kind = kinds.pop()
            if id(kind) == self.identity and kind.__qualname__ == self.name:
                return kind
            kinds += type.__subclasses__(kind)
        return RuntimeError
