"""Proxies for the opened image files that have no node, such as palette masks. Any process.

Pillow really reads the header in every epoch. Decoding is a traced call, and the steps that follow
apply to a private copy of the pixels.
"""

import functools
import io
import weakref
from typing import IO, Any

from PIL import Image, ImageMode

from stoker.compiler.graph.images import VERSIONS
from stoker.compiler.graph.sources import Source, status_of
from stoker.compiler.lazy.run import LazyRun
from stoker.compiler.lazy.values import Proxy, is_pending, kind_of, materialise
from stoker.compiler.memo.arguments import FREEZERS, Inputs
from stoker.compiler.memo.calls import Frozen
from stoker.compiler.memo.sites import CallSite
from stoker.compiler.registry import UNLOOPED, Op
from stoker.introspect.libraries import package_of

_FORMATS = {"PNG", "JPEG", "MPO", "GIF", "BMP", "PPM", "TIFF", "WEBP", "TGA"}
_ORIENTATION, _XMP = 274, 700
_READER = "file"
_POSITION = f"position 1 {VERSIONS}"
_STEPS = {"convert", "copy", "crop", "filter", "getchannel", "point", "resize", "rotate", "split"}
_STEPS |= {"tobytes", "transform", "transpose"}
"""The methods that load an image, and that give the same for a copy of it."""
_DECODING = Op("PIL.decoding", Image.Image.copy, UNLOOPED, is_fresh=True)


def _source_of(run: LazyRun, file: IO[bytes]) -> Source:
    if (source := run.files.recall(file, _READER)) is None or not source.hold_open(file):
        position, source = file.tell(), run.files.read(file, _READER)
        file.seek(position)
    return source


def _still_holds(file: Any, source: Source) -> bool:
    if file is None or file.closed:
        return False
    if type(file) is io.BytesIO:
        return file.getvalue() == source.data
    return source.is_current(file) if source.link is not None else source.is_at(file.name)


def _reopened(kind: Any, source: Source) -> Any:
    return kind(io.BytesIO(source.contents()))


def may_change_palette(run: LazyRun, image: Any, mode: Any = None, *_: Any, **_named: Any) -> bool:
    """Return whether `convert` would write any transparency into the image's own palette."""
    has_alpha = type(mode) is str and mode in ("LA", "PA", "RGBA")
    is_image = has_alpha and issubclass(kind_of(image), Image.Image)
    return is_image and run.field(run.site, image, "mode") == "P"


class OtherImage(Proxy):
    """An opened image that only this proxy can reach."""

    fields = frozenset({"size", "width", "height", "mode", "format"})

    def __init__(self, run: LazyRun, image: Any, site: CallSite) -> None:
        self.run, self.kind, self.format = run, type(image), image.format
        self._image, self._site, self._source = image, site, _source_of(run, image.fp)
        self._pixels: Any = None
        self._is_skipped = False
        """Whether the image counts as loaded, though it has not been."""

    def __getattr__(self, name: str) -> Any:
        if name not in self.fields:
            raise AttributeError(name)
        if self._is_skipped:  # loading may turn an image
            return self.run.field(self.run.site, self._pixels, name)
        return getattr(self._image, name)

    def __enter__(self) -> "OtherImage":
        return self

    def __exit__(self, *error: Any) -> None:
        self._image.__exit__(*error)

    def _really(self) -> Any:
        self._is_skipped = False
        return self._image

    def _frozen(self) -> Frozen:
        image, source = self._image, self._source
        decoders = [tile[0] for tile in image.tile[:1]]
        text = f"opened({source.digest.hex()} {VERSIONS} {self.format} {image.mode} {decoders})"
        name = getattr(image.fp, "name", None)
        is_unchanged = None if name is None else functools.partial(source.is_at, name)
        # `_pixels` will hold these. A cycle would keep a GIF's file open until a collection.
        now = functools.partial(OtherImage._really, weakref.proxy(self))
        later = functools.partial(_reopened, self.kind, source)
        return Frozen(text, "", now, later, source, is_unchanged)

    def pixels(self) -> Any:
        """Load the image and return a copy of it, or return None, having done nothing."""
        tracer, file = self.run.tracer, self._image.fp
        if self._pixels is not None or tracer is None or not _still_holds(file, self._source):
            return self._pixels
        function = _DECODING.function
        if (
            prepared := tracer.prepare(self._site, _DECODING, function, [self._frozen()], {})
        ) is None:
            return None
        self._is_skipped = True
        self._pixels = prepared()
        if not self._image._exclusive_fp:
            self._position(file)
        if self._is_skipped:
            self.__exit__()
        return self._pixels

    def _position(self, file: IO[bytes]) -> None:
        """Leave a file of the user's at the place where Pillow stops reading it."""
        source, key = self._source, self._source.key(_POSITION)
        assert source.cache is not None
        if self._is_skipped and (record := source.cache.get(key)) is not None:
            file.seek(int(bytes(record)))
        else:
            self._really().load()
            source.keep(key, [b"%d" % file.tell()])

    def bound_method(self, name: str) -> Any:
        def apply(*arguments: Any, **keywords: Any) -> Any:
            run, site = self.run, self.run.site
            is_write = name == "convert" and may_change_palette(run, self, *arguments, **keywords)
            pixels = None if is_write or self.value is not None else self.pixels()
            method = run.method(site, materialise(self) if pixels is None else pixels, name)
            return run.call(site, method, *arguments, **keywords)()

        if name == "getbands":
            return lambda: ImageMode.getmode(self.mode).bands
        return apply if name in _STEPS else None

    def compute(self) -> Any:
        if self._is_skipped:
            filename, self._image = self._image.filename, _reopened(self.kind, self._source)
            self._image.load()
            self._image.filename = filename
        return self._image

    def example(self) -> Any:
        return object.__new__(self.kind)

    def counts_as_loaded(self) -> bool:
        return self.pixels() is not None


def _may_turn(image: Any) -> bool:
    """Return whether loading may turn the image. The outcome then depends on the kind of file."""
    tags = image.tag_v2 if image.format == "TIFF" else {}
    return tags.get(_ORIENTATION, 1) != 1 or _XMP in tags


def proxy_for(run: LazyRun, image: Any) -> Any:
    """Return a proxy for what `Image.open` has just returned, if it can have one, or else that."""
    if run.tracer is None or is_pending(image) or package_of(image) != "PIL":
        return image
    file = image.fp
    is_plain = type(file) is io.BytesIO or (type(file) is io.BufferedReader and status_of(file))
    if image.format not in _FORMATS or not is_plain or _may_turn(image):
        return image
    if (site := run.starting_site(_DECODING)) is None:
        return image
    site.count_try(is_refused=True)  # in case the dataset never wants the pixels
    return OtherImage(run, image, site)


def _freeze(image: OtherImage, inputs: Inputs) -> Any:
    return image.pixels() if inputs.takes_images else None


FREEZERS[OtherImage] = _freeze
