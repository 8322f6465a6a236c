"""Decoding a region of a JPEG file, with a libjpeg-turbo that is already loaded. Any process."""

import ctypes
import struct

from stoker.kernels import pixels
from stoker.kernels.pixels import Array, native

_FUNCTIONS = (
    "std_error CreateDecompress mem_src read_header start_decompress crop_scanline skip_scanlines "
    "read_scanlines destroy_decompress"
)
_DECODER_BYTES = {62: 632, 80: 656}
"""The decoder's size in each 64-bit version of the interface. The library refuses a wrong one."""


class Decoder:
    """Decodes with the library that `module` is linked to, or else raises `LookupError`."""

    def __init__(self, module: str, interface: int) -> None:
        try:
            library = ctypes.CDLL(module)
            functions = [library[f"jpeg_{name}"] for name in _FUNCTIONS.split()]
        except (OSError, AttributeError) as error:
            raise LookupError(str(error)) from None
        addresses = [ctypes.cast(function, ctypes.c_void_p).value for function in functions]
        table = struct.pack(f"{len(addresses)}P", *addresses)
        self._library = native.jpeg_library(table, interface, _DECODER_BYTES[interface])

    def is_sound(self, file: bytes, size: tuple[int, int]) -> bool:
        """Return whether it is a usual file of that size, whose decoding cannot fail."""
        return native.jpeg_is_sound(self._library, file, *size)  # type: ignore[no-any-return]

    def decode(self, file: bytes, left: int, top: int, width: int, height: int) -> Array | None:
        """Return a region, or None if the library complains about any row up to its last."""
        target = pixels.empty(width + native.SPARE_COLUMNS, height)
        column = native.jpeg_decode(self._library, file, left, top, width, target)
        return None if column < 0 else target[:, column : column + width]
