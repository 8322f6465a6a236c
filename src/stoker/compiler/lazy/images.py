"""Stand-ins for Pillow's images. Any process."""

from typing import Any

from PIL import Image

from stoker.compiler.graph import checks
from stoker.compiler.graph.nodes import MODES, Node, Stored, applied, is_size, to_pillow
from stoker.compiler.lazy.opened import Opened
from stoker.compiler.lazy.run import LazyRun
from stoker.compiler.lazy.values import Prepared, Proxy, given, is_pending, materialise
from stoker.introspect.libraries import package_of

_MOST_STEPS = 64  # rendering recurses


class LazyImage(Proxy):
    fields = Opened.fields
    kind, format = Image.Image, None

    def __init__(self, run: LazyRun, node: Node, info: dict[Any, Any]) -> None:
        self.node, self.info, self.mode, self.size = node, info, node.mode, node.size
        self.run, (self.width, self.height) = run, node.size

    def compute(self) -> Image.Image:
        self.run.note_place()
        image = image_of(self.run, self.node)
        image.info = self.info
        return image

    def example(self) -> Image.Image:
        return checks.noise()

    def counts_as_loaded(self) -> bool:
        return True


def image_of(run: LazyRun, node: Node) -> Image.Image:
    if node.is_cheap_in_pillow and node.is_used_once and not (node.file and node.file.keeper):
        return node.by_pillow()
    return to_pillow(applied(*run.checks.rendered(node)), node.mode)


def defer(run: LazyRun, node: Node, info: dict[Any, Any]) -> Prepared:
    run.deferred_steps += 1
    return given(LazyImage(run, node, dict(info)))


def is_image(value: Any) -> bool:
    """Whether it is a stand-in for one, and not made yet."""
    return (type(value) is LazyImage or type(value) is Opened) and value.value is None


def _has_plain_info(image: Any) -> bool:
    """Transparency changes some steps, and versions differ in whether they copy a list."""
    info = image.info
    return (
        type(info) is dict and "transparency" not in info and list not in map(type, info.values())
    )


def node_of(run: LazyRun, image: Any) -> Node | None:
    if not is_image(image) or not _has_plain_info(image) or run.checks.fault is not None:
        return None
    node: Node | None = image.node if type(image) is LazyImage else image.load()
    return node if node is not None and node.depth < _MOST_STEPS else None


def node_or_copy_of(run: LazyRun, image: Any) -> tuple[Node, dict[Any, Any]] | None:
    """With its `info`. It is for a step that would load the image, and that repays a copy."""
    if (node := node_of(run, image)) is not None:
        return node, image.info
    if is_pending(image) and not is_image(image):
        return None
    image = materialise(image)
    if not issubclass(type(image), Image.Image) or package_of(type(image)) != "PIL":
        return None
    if image.mode not in MODES or any(callable(x) for x in vars(image).values()):
        return None
    image.load()
    is_usual = image.mode in MODES and is_size(*image.size) and _has_plain_info(image)
    return (Stored(image), image.info) if is_usual and run.checks.fault is None else None
