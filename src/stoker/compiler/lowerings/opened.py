"""Proxies for image files that have been opened. Any process.

A whole baseline JPEG is decoded by region, or by Pillow if libjpeg-turbo has any complaint. A
kernel decodes masks. With the cache on, other whole JPEGs and PNGs go to Pillow's codec once.
Pillow itself decodes damaged files, CMYK JPEGs and the rest, at the line where it would have.
"""

import ast
import contextlib
import functools
import io
import math
import operator
import os
import tarfile
import types
from collections.abc import Iterator
from typing import IO, Any

from PIL import Image, ImageFile, JpegImagePlugin, PngImagePlugin, _imaging

from stoker.compiler.analysis.values import is_path
from stoker.compiler.graph import image_cache, rendering
from stoker.compiler.graph.codecs import Codec, codec_of
from stoker.compiler.graph.images import MODES, VERSIONS, Decoded, Jpeg, image_spec, is_size
from stoker.compiler.graph.nodes import Node, leaf
from stoker.compiler.graph.sources import Source, status_of
from stoker.compiler.lazy.run import LazyRun
from stoker.compiler.lazy.values import Proxy, materialise
from stoker.compiler.lowerings.jpeg_headers import QUIET_INFO, ImageHeader, head_of
from stoker.kernels import jpeg

_Jpeg, _Png = JpegImagePlugin.JpegImageFile, PngImagePlugin.PngImageFile
_SIGNATURES = b"\xff\xd8\xff", b"\x89PNG"
_FILES = io.BufferedReader, io.BytesIO
_COPYING = {"convert", "copy", "crop", "resize", "rotate", "transpose"}
"""Methods that load an image, leave it as it is, and return nothing that shares its memory."""
_UNREAD_BYTES = {"JPEG": 0, "PNG": 4}
"""How far from a file's end Pillow stops reading."""
_SOUND, _DECODES = b"S", b"D"
_READER = f"Pillow {VERSIONS} False"
"""All that a note depends on besides the file. "False" means that no cut file was accepted."""
_NOTE = f"note {_READER}"
"""The recipe of a note that is found by a buffer's contents, since that has no link."""
_open_image = Image.open
_RESOLVES_NAMES = "realpath" in getattr(getattr(_open_image, "__code__", None), "co_names", ())


@functools.cache
def decoder() -> jpeg.Decoder | None:
    """Return Pillow's own libjpeg-turbo, unless it predates 2.1 and so skips rows wrongly."""
    core: Any = _imaging
    turbo = getattr(core, "libjpeg_turbo_version", None) or "0.0"
    if tuple(map(int, turbo.split(".")[:2])) < (2, 1):
        return None
    try:
        return jpeg.Decoder(core.__file__, int(core.jpeglib_version.replace(".", "")))
    except LookupError:
        return None


def _trials(_noise: Node) -> Iterator[Node]:
    found: Any = decoder()
    for subsampling in 0, 2:
        rendering.noise().save(file := io.BytesIO(), "JPEG", subsampling=subsampling)
        spec = image_spec("RGB", rendering.noise().size)
        yield leaf(Jpeg(VERSIONS, "RGB", found), spec, Source(file.getvalue()))


def check_internals() -> None:
    """Raise `AttributeError` if Pillow has renamed a private attribute that `Opened` sets."""
    for kind, names in (_Jpeg, "_exclusive_fp"), (_Png, "_exclusive_fp _fp png.fp"):
        Image.new("L", (1, 1)).save(file := io.BytesIO(), kind.format)
        file.seek(0)
        operator.attrgetter("fp", "tile", *names.split())(kind(file))


@functools.lru_cache(1024)
def _header_in(note: bytes) -> ImageHeader | None:
    return ImageHeader(*ast.literal_eval(note[1:].decode())) if note[1:] else None


def _note_for(header: ImageHeader) -> bytes:
    """Return a sound JPEG's note, with its header if that is short and reads back exactly."""
    note = _SOUND + ascii(tuple(header)).encode()
    with contextlib.suppress(ValueError, SyntaxError):
        if header.info.keys() <= QUIET_INFO and len(note) <= 400:
            return note if repr(_header_in(note)) == repr(header) else _SOUND
    return _SOUND


def _can_be_reread(file: Any) -> bool:
    """Return whether the file is an ordinary one, a buffer, or a member of such a tar file."""
    is_member = type(file) is tarfile.ExFileObject and not file.closed
    return type(getattr(file.raw, "fileobj", None) if is_member else file) in _FILES


class Opened(Proxy):
    """An opened image file. Where Pillow would decode it, it is read or found by its link."""

    fields = frozenset({"size", "width", "height", "mode", "info", "format"})

    def __init__(self, kind: Any, header: ImageHeader, file: Any, run: LazyRun) -> None:
        self.kind, self.format, self.file, self.run = kind, kind.format, file, run
        self.size, self.mode, self.info, _ = header
        self.width, self.height = self.size
        self.parsed: Any = None
        """Pillow's object, unless the header was known."""
        self.head = b""
        """The bytes of a header that was recognised."""
        self.owns_file, self.filename = False, ""
        self.source: Source | None = None
        self.is_looked_up = False
        """Whether the cache has been asked for the file's link, which then gave `source`."""
        self.header = header._replace(info=dict(self.info))
        self._node: Node | None = None
        self._is_tried = False
        self._exif_holder: Any = None

    def __enter__(self) -> "Opened":
        return self

    def __exit__(self, *_error: Any) -> None:
        if self.owns_file and self.file is not None:
            self.file.close()
        self.file = None

    def load(self) -> Node | None:
        """Return the image's node if Pillow would surely load it, and else change nothing."""
        if not self._is_tried and _can_be_reread(self.file) and "jpeg" not in Image.DECODERS:
            self._is_tried = True
            with contextlib.suppress(OSError, ValueError, tarfile.TarError):
                self._node = self._loaded()
            if self._node is not None:
                self.source = self._node.source
                if not self.owns_file:
                    self.file.seek(-_UNREAD_BYTES[self.format], os.SEEK_END)
                self.__exit__()
        return self._node

    def _loaded(self) -> Node | None:
        files, source = self.run.files, self.source
        if source is None and not self.is_looked_up:
            source = _linked(self.file, self.run)
        if source is None or not source.is_current(self.file) or not source.hold_open(self.file):
            source = files.read(self.file, _READER)
        found = decoder() if self.kind is _Jpeg else None
        if found and not self.run.checks.passes("decoding", rendering.is_right_on_noise, _trials):
            found = None
        if found and not source.note and found.is_sound(source.contents(), self.size):
            source.note = _SOUND if source.cache is None else _note_for(self.header)
            if source is self.source and type(self.file) is io.BytesIO and source.wants(0):
                source.keep(source.key(_NOTE), [source.note])
        if found and source.note.startswith(_SOUND):
            return leaf(Jpeg(VERSIONS, self.mode, found), image_spec(self.mode, self.size), source)
        return self._mask(source) if source.cache is None else self._decoded(source)

    def _by_kernel(self, codec: Codec, source: Source) -> Image.Image | None:
        """Return a mask's pixels if the kernel takes it. A damaged file may raise `ValueError`."""
        arguments = source.contents(), self.mode, self.size
        if (image := codec.decode_mask(*arguments)) is None:
            return None

        def agrees(_: None) -> bool:
            return image.tobytes() == codec.decode(*arguments).tobytes()

        return image if self.run.checks.passes("decoding a mask", agrees, None) else None

    def _leaf(self, codec: Codec, image: Image.Image | None, source: Source) -> Node:
        loads_truncated = bool(ImageFile.LOAD_TRUNCATED_IMAGES)
        primitive = Decoded(VERSIONS, self.mode, loads_truncated, codec, image)
        return leaf(primitive, image_spec(self.mode, self.size), source)

    def _mask(self, source: Source) -> Node | None:
        codec = codec_of(self.parsed, self.header.info) if self.kind is _Png else None
        image = codec and self._by_kernel(codec, source)
        return self._leaf(codec, image, source) if codec and image else None

    def _decoded(self, source: Source) -> Node | None:
        """Return the node of a file whose bytes have been decoded before, or are decoded now."""
        assert source.cache is not None
        parsed = self.unloaded() if self.head else self.parsed
        if parsed is None or (codec := codec_of(parsed, self.header.info)) is None:
            return None
        image, proof = None, source.key(_READER)
        # After an error, Pillow meets the same trouble at the dataset's line.
        with contextlib.suppress(Exception):
            if source.note != _DECODES:
                codec.stream_in(source.contents())
                if source.cache.get(proof) is not None:
                    source.note = _DECODES
                elif source.wants(self.width * self.height):
                    image = self._by_kernel(codec, source)
                    image = image or codec.decode(source.contents(), self.mode, self.size)
                    source.note = _DECODES
                    source.keep(proof, [_DECODES])
        if source.note != _DECODES:
            source.count(is_hit=False)
            return None
        return self._leaf(codec, image, source)

    def unloaded(self) -> Any:
        """Return Pillow's object as it is after `open`, on the file as that is now."""
        if self.parsed is None:
            data = self.source.contents() if self.source and not self.head else self.head
            self.parsed = self.kind(io.BytesIO(data), self.filename)
            self.parsed.info, self.parsed._exclusive_fp = self.info, self.owns_file
            if self._exif_holder is not None:
                self.parsed._exif = self._exif_holder._exif
        self.parsed.fp = self.file
        return self.parsed

    def exif_holder(self) -> Any:
        """Return an image with this JPEG's `getexif`, which reads only `info`."""
        if self.parsed is not None or "exif" in self.header.info:
            return self.unloaded()
        self._exif_holder = self._exif_holder or Image.Image()
        self._exif_holder.info = self.info
        return self._exif_holder

    def compute(self) -> Image.Image:
        self.run.note_place()
        image = self.unloaded()
        if self._node is not None and self.source is not None:
            image.fp = io.BytesIO(self.source.contents())
            if self.kind is _Png:
                image.png.fp = image._fp = image.fp
            image.load()  # the file is whole and ends with its pixels, so no setting has a say
        return image  # type: ignore[no-any-return]

    def example(self) -> Image.Image:
        return object.__new__(self.kind)

    def counts_as_loaded(self) -> bool:
        return self.load() is not None


class OpenedPng(Opened):
    """A PNG that the kernels do not take, such as a palette mask. Only its decoding differs.

    Pillow's own methods run on a plain image with the file's pixels.
    """

    _image: Image.Image | None = None

    def image(self) -> Image.Image | None:
        """Return the plain image, which nothing may change, if Pillow would surely load it."""
        if "transparency" in self.info:  # `convert` writes that into the image's own palette
            return None
        if self._image is None and (node := self.load()):
            self._image = image_cache.decoded(node)
            self._image.palette = self.parsed.palette and self.parsed.palette.copy()
            self._image.info = self.info
            self.run.deferred_steps += 1
        return self._image

    def bound_method(self, name: str) -> Any:
        def call(*arguments: Any, **keywords: Any) -> Any:
            image = self.image() if self.value is None else None
            return getattr(image or materialise(self), name)(*arguments, **keywords)

        if name == "getbands":
            return lambda: self.parsed.getbands()
        return call if name in _COPYING else None


def _is_quicker_here(image: Any) -> bool:
    """Return whether a kernel may decode an opened JPEG or PNG."""
    if type(image) is _Jpeg:
        return decoder() is not None
    # In a file of the user's, Pillow stops reading before the end, and that could be seen.
    status = status_of(image.fp) if image._exclusive_fp else None
    codec = codec_of(image, image.info)
    return bool(status and codec and codec.is_for_mask(image.mode, image.size, status.st_size))


def _proxy_or_image(image: Any, run: LazyRun) -> Any:
    kind, files = type(image), run.files
    is_still = kind is _Jpeg or (kind is _Png and not image.is_animated)
    has_node = is_still and (files.cache is not None or _is_quicker_here(image))
    is_usual = image.mode in MODES or (kind is _Png and "transparency" not in image.info)
    if not (has_node and is_usual and is_size(*image.size)):
        return image
    end = image.fp.tell() if type(image.fp) in _FILES else 0
    header = ImageHeader(image.size, image.mode, image.info, end)
    opened = (Opened if image.mode in MODES else OpenedPng)(kind, header, image.fp, run)
    opened.parsed, opened.owns_file = image, image._exclusive_fp
    return opened


def _linked(file: IO[bytes], run: LazyRun) -> Source | None:
    is_trusted = run.keeper is not None and run.keeper.trusts_links and not file.closed
    return run.files.recall(file, _READER) if is_trusted else None


def _recalled(file: IO[bytes], source: Source | None, run: LazyRun) -> Opened | None:
    """Open a file without Pillow, if its link holds its header."""
    if source is None or (header := _header_in(source.note)) is None:
        return None
    if (opened := _unparsed(header, file, run) if source.hold_open(file) else None) is not None:
        opened.source = source
    return opened


def _unparsed(header: ImageHeader, file: IO[bytes], run: LazyRun) -> Opened | None:
    """Return the proxy for a JPEG with that header, if Pillow would now open it quietly."""
    limit, factory = Image.MAX_IMAGE_PIXELS, Image.OPEN.get("JPEG", [None])[0]
    if not is_size(*header.size) or (limit is not None and math.prod(header.size) > limit):
        return None
    if factory is not JpegImagePlugin.jpeg_factory or "JPEG" not in Image.ID or not decoder():
        return None
    return Opened(_Jpeg, header._replace(info=dict(header.info)), file, run)


def _from_file(file: Any, run: LazyRun) -> Any:
    """Open an image with Pillow, unless that has parsed such a header before."""
    head = run.files.timed(lambda: head_of(file))
    if head and (header := head.recognised()) and (opened := _unparsed(header, file, run)):
        opened.head = head.data
        file.seek(header.end)
        return opened
    found = _proxy_or_image(run.files.timed(lambda: _open_image(file)), run)
    if head and type(found) is Opened and found.kind is _Jpeg:
        head.learn(found.header)
    return found


def _from_path(path: Any, run: LazyRun) -> Any:
    """Open an image by its path, or return None to have Pillow do so, as for its own error."""
    try:
        file = run.files.open(path, "rb")
    except (OSError, ValueError):
        return None
    name = os.path.realpath(path) if _RESOLVES_NAMES else os.fspath(path)
    if (opened := _recalled(file, source := _linked(file, run), run)) is not None:
        opened.owns_file, opened.filename = True, name
        return opened
    with contextlib.ExitStack() as stack, contextlib.suppress(Exception):
        stack.callback(file.close)
        if run.files.timed(file.peek).startswith(_SIGNATURES):
            found = _from_file(file, run)
            stack.pop_all()
            if isinstance(found, Opened):
                found.source, found.is_looked_up = source, True
                found.owns_file, found.filename = True, name
            if (image := found.parsed if isinstance(found, Opened) else found) is not None:
                image.filename, image._exclusive_fp = name, True
            return found
    return None


def _from_buffer(buffer: io.BytesIO, run: LazyRun) -> Any:
    """Open a JPEG in memory, with what the cache has noted about its contents."""
    source = run.files.read(buffer, _READER)
    assert source.cache is not None
    source.note = bytes(source.cache.get(source.key(_NOTE)) or b"")
    if (opened := _recalled(buffer, source, run)) is not None:
        buffer.seek(opened.header.end)
        return opened
    if type(found := _from_file(buffer, run)) is Opened:
        found.source = source
    return found


def _is_worth_opening(path: Any, run: LazyRun) -> bool:
    """Return whether a path is that of a plain file which the cache or a known header may serve."""
    if type(open) is not types.BuiltinFunctionType:  # Pillow would call the replacement
        return False
    if (files := run.files).has_fetched(path):
        return True
    may_gain = files.cache is not None or os.fsdecode(path).lower().endswith((".jpg", ".jpeg"))
    return may_gain and bool(files.timed(lambda: os.path.isfile(path)))


def _is_reading(mode: Any) -> bool:
    return type(mode) is str and mode == "r"


def open_image(run: LazyRun, /, *arguments: Any, **keywords: Any) -> Any:
    """Do what `Image.open` does, and return a proxy where the file's kind allows one."""
    files, found = run.files, None
    modes = [*arguments[1:], *keywords.values()]
    is_plain = keywords.keys() <= {"mode"} and (not modes or [*map(_is_reading, modes)] == [True])
    given: Any = arguments[0] if arguments and is_plain else None
    if type(given) is io.BufferedReader:
        if (found := _recalled(given, _linked(given, run), run)) is not None:
            given.seek(found.header.end)
    elif type(given) is io.BytesIO and files.cache is not None and not given.closed:
        found = _from_buffer(given, run) if given.getvalue().startswith(_SIGNATURES[0]) else None
    elif is_path(given) and _is_worth_opening(given, run):
        found = _from_path(given, run)
    if found is not None:
        return found
    if type(given) in _FILES:
        return _from_file(given, run)
    return _proxy_or_image(files.timed(lambda: _open_image(*arguments, **keywords)), run)
