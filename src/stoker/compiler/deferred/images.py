"""Stand-ins for Pillow's images. Any process."""

import functools
import io
from collections.abc import Iterator
from typing import Any

from PIL import Image, JpegImagePlugin, _imaging

from stoker.compiler.deferred import checks
from stoker.compiler.deferred.log import LOG
from stoker.compiler.deferred.nodes import Jpeg, Node, Stored, applied, to_pillow
from stoker.compiler.deferred.table import Prepared, given
from stoker.compiler.deferred.values import Lazy, is_pending, real
from stoker.compiler.table import package_of
from stoker.kernels import jpeg, pixels

MODES = "L", "RGB"
_MOST_PIXELS = 1 << 27  # beyond that, memory may well run out, which is a way to fail
_MOST_STEPS = 64  # rendering recurses
_FILES = io.BufferedReader, io.BytesIO


def is_size(width: int, height: int) -> bool:
    return (
        0 < width <= pixels.LONGEST_SIDE
        and 0 < height <= pixels.LONGEST_SIDE
        and width * height <= _MOST_PIXELS
    )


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
        yield Jpeg(found, file.getvalue(), checks.noise().size, "RGB")


class LazyImage(Lazy):
    fields = frozenset({"size", "width", "height", "mode", "info", "format"})
    kind, format = Image.Image, None

    def __init__(self, node: Node, info: dict[Any, Any]) -> None:
        self.node, self.info, self.mode, self.size = node, info, node.mode, node.size
        self.width, self.height = node.size

    def make(self) -> Image.Image:
        LOG.note_place()
        image = image_of(self.node)
        image.info = self.info
        return image

    def example(self) -> Image.Image:
        return checks.noise()

    def counts_as_loaded(self) -> bool:
        return True


def image_of(node: Node) -> Image.Image:
    if node.is_cheap_in_pillow and node.is_used_once:
        return node.by_pillow()
    return to_pillow(applied(*checks.rendered(node)), node.mode)


def put_off(node: Node, info: dict[Any, Any]) -> Prepared:
    LOG.steps += 1
    return given(LazyImage(node, dict(info)))


class Opened(Lazy):
    """A JPEG file that Pillow has opened. Where Pillow would decode it, its bytes are read."""

    fields = LazyImage.fields
    kind = JpegImagePlugin.JpegImageFile

    def __init__(self, image: JpegImagePlugin.JpegImageFile) -> None:
        self.image, self.info, self.mode, self.format = image, image.info, image.mode, image.format
        self.size = self.width, self.height = image.size
        self._node: Jpeg | None = None

    def __enter__(self) -> "Opened":
        return self

    def __exit__(self, *error: Any) -> None:
        self.image.__exit__(*error)

    def load(self) -> Node | None:
        """None, with nothing changed, unless Pillow would be sure to succeed."""
        image, found = self.image, decoder()
        if self._node is not None or found is None or type(file := image.fp) not in _FILES:
            return self._node
        if "jpeg" in Image.DECODERS or not checks.passes("decoding", lambda x: _trials(found, x)):
            return None
        try:
            file.seek(0)  # type: ignore[union-attr]
            data = file.read()  # type: ignore[union-attr]
        except (OSError, ValueError):
            return None
        if found.is_sound(data, self.size):
            if image._exclusive_fp:
                file.close()  # type: ignore[union-attr]
            image.fp, self._node = None, Jpeg(found, data, self.size, self.mode)
        return self._node

    def make(self) -> Image.Image:
        LOG.note_place()
        if self._node is not None:
            self.image.fp = io.BytesIO(self._node.file)
            self.image.load()
        return self.image

    def example(self) -> Image.Image:
        return self.image

    def counts_as_loaded(self) -> bool:
        return self.load() is not None


def opened(image: Any) -> Any:
    LOG.files += 1
    is_usual = type(image) is Opened.kind and image.mode in MODES and is_size(*image.size)
    return Opened(image) if is_usual and decoder() is not None else image


def is_image(value: Any) -> bool:
    """Whether it is a stand-in for one, and not made yet."""
    return (type(value) is LazyImage or type(value) is Opened) and value.value is None


def _has_plain_info(image: Any) -> bool:
    """Transparency changes some steps, and versions differ in whether they copy a list."""
    info = image.info
    return (
        type(info) is dict and "transparency" not in info and list not in map(type, info.values())
    )


def node_of(image: Any) -> Node | None:
    if not is_image(image) or not _has_plain_info(image) or LOG.fault is not None:
        return None
    node: Node | None = image.node if type(image) is LazyImage else image.load()
    return node if getattr(node, "depth", 0) < _MOST_STEPS else None


def node_or_copy_of(image: Any) -> tuple[Node, dict[Any, Any]] | None:
    """With its `info`. It is for a step that would load the image, and that repays a copy."""
    if (node := node_of(image)) is not None:
        return node, image.info
    if is_pending(image) and not is_image(image):
        return None
    image = real(image)
    if not issubclass(type(image), Image.Image) or package_of(type(image)) != "PIL":
        return None
    if image.mode not in MODES or any(callable(x) for x in vars(image).values()):
        return None
    image.load()
    is_usual = image.mode in MODES and is_size(*image.size) and _has_plain_info(image)
    return (Stored(image), image.info) if is_usual and LOG.fault is None else None
