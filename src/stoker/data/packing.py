"""The names that older pickles of `share()` hold."""

from stoker.storage.encoding import script_class, tensor_over

__all__ = ["script_class", "tensor_over"]
