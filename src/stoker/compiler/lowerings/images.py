"""Proxies for Pillow's images. Any process."""

from collections.abc import Callable
from typing import Any

from PIL import Image

from stoker.compiler.graph import image_cache, rendering
from stoker.compiler.graph.images import MODES, ImagePrimitive, is_size, step, stored
from stoker.compiler.graph.nodes import Node
from stoker.compiler.lazy.run import LazyRun
from stoker.compiler.lazy.values import Prepared, Proxy, given, is_pending, materialise
from stoker.compiler.lowerings.opened import Opened
from stoker.introspect.libraries import package_of

MAX_DEPTH = 64  # rendering recurses


class LazyImage(Proxy):
    fields = Opened.fields
    kind, format = Image.Image, None

    def __init__(self, run: LazyRun, node: Node, info: dict[Any, Any]) -> None:
        self.run, self.node, self.info = run, node, info
        self.mode, self.size = node.spec.dtype, node.spec.shape
        self.width, self.height = self.size

    @property
    def held_bytes(self) -> int:
        return rendering.held_bytes(self.node)

    def compute(self) -> Any:
        self.run.note_place()
        image = rendering.value_of(self.node, self.run)
        image.info = self.info
        return image

    def example(self) -> Image.Image:
        return rendering.noise()

    def counts_as_loaded(self) -> bool:
        return True


def proxy_for(run: LazyRun, node: Node, info: dict[Any, Any]) -> Prepared:
    """Prepare a call that returns a new proxy for the node."""
    run.deferred_steps += 1
    return given(LazyImage(run, node, dict(info)))


def defer(run: LazyRun, node: Node, info: dict[Any, Any]) -> Prepared:
    """Prepare a call that returns a proxy for a new step."""
    width, height = (node.inputs or (node,))[0].spec.shape
    run.deferred_values += width * height
    if run.keeper is not None and run.keeper.is_watching and node.source is not None:
        run.keeper.observe(image_cache.steps_of(node))
    return proxy_for(run, node, info)


def is_checked(run: LazyRun, name: str, trials: Callable[[Node], list[Node]]) -> bool:
    """Return whether a kernel may be used. At its first use, `trials` applies it to noise."""
    return run.checks.passes(name, rendering.is_right_on_noise, trials)


def defer_step(
    image: Any, primitive: ImagePrimitive, size: Any = None, mode: Any = None, info: Any = None
) -> Prepared | None:
    """Defer a step on an image's proxy. The result has the image's `info` unless one is given."""
    if (node := node_of(image)) is None:
        return None
    return defer(image.run, step(node, primitive, size, mode), image.info if info is None else info)


def is_image(value: Any) -> bool:
    """Return whether the value is a proxy for an image that has not been materialised."""
    return (type(value) is LazyImage or type(value) is Opened) and value.value is None


def _has_plain_info(image: Any) -> bool:
    # Transparency changes some steps, and versions of Pillow differ in whether they copy a list.
    is_plain = type(info := image.info) is dict and "transparency" not in info
    return is_plain and list not in map(type, info.values())


def node_of(image: Any) -> Node | None:
    """Return the node of an image's proxy, if a further step on it may be deferred."""
    if not is_image(image) or not _has_plain_info(image) or image.run.checks.fault is not None:
        return None
    node: Node | None = image.node if type(image) is LazyImage else image.load()
    return node if node is not None and node.depth < MAX_DEPTH else None


def node_or_copy_of(run: LazyRun, image: Any) -> tuple[Node, dict[Any, Any]] | None:
    """Return an image's node and `info`, copying a real image, for a step that repays the copy."""
    if (node := node_of(image)) is not None:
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
    return (stored(image), image.info) if is_usual and run.checks.fault is None else None


def mode_of(image: Any) -> str | None:
    """Return the mode of a grey or RGB image, real or not, and None for anything else."""
    if not is_image(image) and not issubclass(type(image := materialise(image)), Image.Image):
        return None
    return image.mode if image.mode in MODES else None


def defer_on_copy(
    run: LazyRun, image: Any, primitive: ImagePrimitive, size: Any = None
) -> Prepared | None:
    """Defer a step that repays the copy of a real image. The result has the image's `info`."""
    found = node_or_copy_of(run, image)
    return None if found is None else defer(run, step(found[0], primitive, size), found[1])
