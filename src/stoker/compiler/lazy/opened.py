"""Stand-ins for image files that have been opened. Any process."""

import ast
import contextlib
import functools
import io
import operator
import os
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

from PIL import Image, JpegImagePlugin, PngImagePlugin, _imaging

from stoker.compiler.analysis.paths import is_path
from stoker.compiler.graph import checks, slots
from stoker.compiler.graph.codecs import codec_of
from stoker.compiler.graph.nodes import MODES, Decoded, File, Jpeg, Node, Size, is_size
from stoker.compiler.graph.sources import Source
from stoker.compiler.lazy.run import LazyRun
from stoker.compiler.lazy.values import Proxy
from stoker.kernels import jpeg

_Jpeg, _Png = JpegImagePlugin.JpegImageFile, PngImagePlugin.PngImageFile
_SIGNATURES = b"\xff\xd8\xff", b"\x89PNG"
_FILES = io.BufferedReader, io.BytesIO
_QUIET_INFO = {"jfif", "jfif_version", "jfif_unit", "jfif_density", "dpi", "comment"}
_QUIET_INFO |= {"adobe", "adobe_transform"}
"""Reading a header that has only these gives no warning."""
_SOUND, _DECODES = b"S", b"D"
_READER = f"Pillow {slots.VERSIONS} False"
"""All that a note depends on besides the file. "False" means that no cut file was accepted."""
_open_image = Image.open
_RESOLVES_NAMES = "realpath" in getattr(getattr(_open_image, "__code__", None), "co_names", ())


@functools.cache
def decoder() -> jpeg.Decoder | None:
    """Pillow's own libjpeg-turbo. Before version 2.1, it had faults in skipping rows."""
    core: Any = _imaging
    turbo = getattr(core, "libjpeg_turbo_version", None) or "0.0"
    if tuple(map(int, turbo.split(".")[:2])) < (2, 1):
        return None
    try:
        return jpeg.Decoder(core.__file__, int(core.jpeglib_version.replace(".", "")))
    except LookupError:
        return None


def _trials(found: jpeg.Decoder, _noise: Node) -> Iterator[Node]:
    for subsampling in 0, 2:
        checks.noise().save(file := io.BytesIO(), "JPEG", subsampling=subsampling)
        yield Jpeg(Source(file.getvalue()), checks.noise().size, "RGB", found)


def _checked_decoder(run: LazyRun) -> jpeg.Decoder | None:
    found = decoder()
    return found if found and run.checks.passes("decoding", lambda x: _trials(found, x)) else None


def check_internals() -> None:
    """Raise `AttributeError` if Pillow has renamed a private attribute that `Opened` sets."""
    for kind, names in (_Jpeg, "_exclusive_fp"), (_Png, "_exclusive_fp _fp png.fp"):
        Image.new("L", (1, 1)).save(file := io.BytesIO(), kind.format)
        file.seek(0)
        operator.attrgetter("fp", "tile", *names.split())(kind(file))


class Header(NamedTuple):
    size: Size
    mode: str
    info: dict[Any, Any]
    end: int = 0
    """Where Pillow leaves a JPEG file that it has opened."""


@functools.lru_cache(1024)
def _header_in(note: bytes) -> Header | None:
    return Header(*ast.literal_eval(note[1:].decode())) if note[1:] else None


def _note_for(header: Header) -> bytes:
    """Python's own notation, where it is short and gives just the same back."""
    text = ascii(tuple(header))
    with contextlib.suppress(ValueError, SyntaxError):
        if header.info.keys() <= _QUIET_INFO and len(text) < 400:
            return _SOUND + text.encode() * (
                repr(_header_in(_SOUND + text.encode())) == repr(header)
            )
    return _SOUND


class Opened(Proxy):
    """Where Pillow would decode it, its bytes are read, or found to be known."""

    fields = frozenset({"size", "width", "height", "mode", "info", "format"})

    def __init__(self, kind: Any, header: Header, file: Any, run: LazyRun) -> None:
        self.kind, self.format, self.file, self.run = kind, kind.format, file, run
        self.size, self.mode, self.info, _ = header
        self.width, self.height = self.size
        self.parsed: Any = None
        """Pillow's object, unless the header came from the cache."""
        self.owns_file, self.filename = False, ""
        self.source: Source | None = None
        self.header = header._replace(info=dict(self.info))
        self._node: File | None = None

    def __enter__(self) -> "Opened":
        return self

    def __exit__(self, *_error: Any) -> None:
        if self.owns_file and self.file is not None:
            self.file.close()
        self.file = None

    def load(self) -> Node | None:
        """None, with nothing changed, unless Pillow would be sure to succeed."""
        if self._node is None and type(self.file) in _FILES and "jpeg" not in Image.DECODERS:
            with contextlib.suppress(OSError, ValueError):
                self._node = self._loaded()
            if self._node is not None:
                self._node.keeper = self.run.files.keeper
                if not self.owns_file:
                    self.file.seek(0, os.SEEK_END)
                self.__exit__()
        return self._node

    def _loaded(self) -> File | None:
        files, source = self.run.files, self.source
        if source is None or not source.is_current(self.file):
            is_trusted = files.keeper is not None and files.keeper.trusts_links
            recalled = files.recall(self.file, _READER) if is_trusted else None
            source = recalled or files.read(self.file, _READER)
        if not source.hold_open(self.file):
            source = files.read(self.file, _READER)
        found = _checked_decoder(self.run) if self.kind is _Jpeg else None
        if found and not source.note and found.is_sound(source.contents(), self.size):
            source.note = _SOUND if source.cache is None else _note_for(self.header)
        if found and source.note.startswith(_SOUND):
            return Jpeg(source, self.size, self.mode, found)
        return None if source.cache is None else self._decoded(source)

    def _decoded(self, source: Source) -> File | None:
        """Of any other file, only an earlier decoding of the same bytes proves that it can be."""
        assert source.cache is not None
        if self.parsed is None or (codec := codec_of(self.parsed, self.header.info)) is None:
            return None
        node, proof = Decoded(source, self.size, self.mode, codec), source.key(_READER)
        if source.note == _DECODES:
            return node
        try:
            codec.stream_in(source.contents())
            is_proved = source.cache.get(proof) is not None
            if not is_proved and source.wants(self.width * self.height):
                node.image, is_proved = node.by_pillow(), True
                source.keep(proof, [_DECODES])
        except Exception:  # Pillow then meets the same trouble, at the dataset's line
            is_proved = False
        if not is_proved:
            source.count(is_hit=False)
            return None
        source.note = _DECODES
        return node

    def unloaded(self) -> Any:
        """Pillow's object, as it is after `open`, but for its file."""
        if self.parsed is None:
            assert self.source is not None
            self.parsed = self.kind(io.BytesIO(self.source.contents()), self.filename)
            self.parsed.info, self.parsed._exclusive_fp = self.info, self.owns_file
        self.parsed.fp = self.file
        return self.parsed

    def compute(self) -> Image.Image:
        self.run.note_place()
        image = self.unloaded()
        if self._node is not None:
            image.fp = io.BytesIO(self._node.contents.contents())
            if self.kind is _Png:
                image.png.fp = image._fp = image.fp
            image.load()  # the file is whole and ends with its pixels, so no setting has a say
        return image  # type: ignore[no-any-return]

    def example(self) -> Image.Image:
        return object.__new__(self.kind)

    def counts_as_loaded(self) -> bool:
        return self.load() is not None


def _standing_for(image: Any, run: LazyRun) -> Any:
    kind, files = type(image), run.files
    has_rule = kind is _Jpeg and decoder() is not None
    has_rule |= files.cache is not None and (
        kind is _Jpeg or (kind is _Png and not image.is_animated)
    )
    if not has_rule or image.mode not in MODES or not is_size(*image.size):
        return image
    end = image.fp.tell() if files.cache is not None and type(image.fp) in _FILES else 0
    opened = Opened(kind, Header(image.size, image.mode, image.info, end), image.fp, run)
    opened.parsed, opened.owns_file = image, image._exclusive_fp
    return opened


def _recalled(file: IO[bytes], run: LazyRun) -> Opened | None:
    """Without Pillow, for a file whose header it has read before."""
    files = run.files
    if files.keeper is None or not files.keeper.trusts_links or file.closed:
        return None
    source = files.recall(file, _READER)
    if source is None or (header := _header_in(source.note)) is None:
        return None
    if not source.hold_open(file):
        return None
    limit, factory = Image.MAX_IMAGE_PIXELS, Image.OPEN.get("JPEG", [None])[0]
    if limit is not None and header.size[0] * header.size[1] > limit:
        return None
    if factory is not JpegImagePlugin.jpeg_factory or "JPEG" not in Image.ID or not decoder():
        return None
    opened = Opened(_Jpeg, header._replace(info=dict(header.info)), file, run)
    opened.source = source
    return opened


def _from_path(path: Any, run: LazyRun) -> Any:
    """None where Pillow is to open it, as for its own error."""
    try:
        file = run.files.open(path, "rb")
    except (OSError, ValueError):
        return None
    name = os.path.realpath(path) if _RESOLVES_NAMES else os.fspath(path)
    if (opened := _recalled(file, run)) is not None:
        opened.owns_file, opened.filename = True, name
        return opened
    with contextlib.ExitStack() as stack, contextlib.suppress(Exception):
        stack.callback(file.close)
        if file.peek(4).startswith(_SIGNATURES):
            image: Any = _open_image(file)
            image.filename, image._exclusive_fp = name, True
            stack.pop_all()
            return _standing_for(image, run)
    return None


def open_image(run: LazyRun, /, *arguments: Any, **keywords: Any) -> Any:
    """In place of `Image.open`."""
    files = run.files
    run.files_opened += 1
    if len(arguments) == 1 and not keywords:
        if type(given := arguments[0]) is io.BufferedReader:
            if (found := _recalled(given, run)) is not None:
                given.seek(found.header.end)
        else:
            is_ours = is_path(given) and (
                files.has_fetched(given) or (files.cache and os.path.isfile(given))
            )
            found = _from_path(given, run) if is_ours else None
        if found is not None:
            return found
    return _standing_for(files.timed(lambda: _open_image(*arguments, **keywords)), run)
