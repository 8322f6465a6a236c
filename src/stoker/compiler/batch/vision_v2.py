"""The second version of torchvision's transforms, on one image a sample. Any process.

Each transform's own `make_params` and `transform` are followed. The functions here replace the code
around those, which looks for images in a sample of any structure.
"""

import operator
from typing import Any

import numpy as np
import torch
from PIL import Image
from torchvision import tv_tensors
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional

from stoker.compiler.batch import kernels, vision
from stoker.compiler.batch.columns import (
    ARRAY_TYPES,
    ArraySpec,
    ArrayType,
    Column,
    make_spec,
    tensor_spec,
    view_of,
)
from stoker.compiler.batch.run import Run
from stoker.compiler.errors import Unsupported
from stoker.compiler.frontend.torchvision_internals import Callees, v2_methods
from stoker.compiler.registry import OPS, Op
from stoker.introspect.libraries import is_unpatched

_IMAGES = {Image.Image, tv_tensors.Image, torch.Tensor, np.ndarray}
_CHECK, _PARAMS, _APPLY = v2_methods(v2.Transform)
# If a private name has gone, the import fails here, before any entry is defined.
_get_kernel = functional._utils._get_kernel
for _name in _CHECK, _PARAMS, _APPLY, "_needs_transform_list", "_transformed_types", "_call_kernel":
    getattr(v2.Transform, _name)
_ERASING = [getattr(v2.RandomErasing, name) for name in (_PARAMS, _APPLY, "_call_kernel")]
_ERASE = Op(
    "v2.RandomErasing",
    None,
    guard=Callees(*_ERASING, v2.RandomErasing.forward, _get_kernel(functional.erase, torch.Tensor)),
)


def _plain(image: Any) -> torch.Tensor:
    return image.as_subclass(torch.Tensor)  # type: ignore[no-any-return]


def _spec_of(image: Any) -> ArraySpec | None:
    spec = tensor_spec(_plain(image)) if not image.__dict__ else None
    return spec and make_spec(tv_tensors.Image, spec.dtype, spec.shape, spec.strides)


ARRAY_TYPES[tv_tensors.Image] = ArrayType(
    _spec_of,
    lambda image: view_of(_plain(image)),
    lambda data: torch.from_numpy(data).as_subclass(tv_tensors.Image),
)


def _kind_of(run: Run, image: Any) -> type:
    kind: type = run.call(type, image)
    if kind not in _IMAGES:
        raise Unsupported("a transform is given more than one image", "transform the image alone")
    return kind


def _is(run: Run, image: Any, kinds: Any) -> bool:
    """Return what torchvision's `check_type` would."""
    checks = (
        run.call(isinstance, image, x) if isinstance(x, type) else run.call(x, image) for x in kinds
    )
    return any(map(run.truth, checks))


def forward(run: Run, op: Op, transform: Any, *inputs: Any) -> Any:
    image = inputs[0] if len(inputs) == 1 else inputs
    _kind_of(run, image)
    if not is_unpatched(run.attribute(transform, "_needs_transform_list")):
        raise Unsupported("a transform decides for itself what it applies to")
    run.call(run.attribute(transform, _CHECK), run.new([image]))
    if type(transform) is v2.RandomErasing:
        return _erase(run, transform, image)
    if op.function is not v2.Transform.forward:
        drawn = run.call(torch.rand, 1)
        if run.truth(run.operate("ge", drawn, run.attribute(transform, "p"))):
            return image
    applies = _is(run, image, run.attribute(transform, "_transformed_types"))
    params = run.call(run.attribute(transform, _PARAMS), run.new([image] * applies))
    return run.call(run.attribute(transform, _APPLY), image, params) if applies else image


def _erase(run: Run, transform: Any, image: Any) -> Column:
    methods = [run.attribute(transform, name) for name in (_PARAMS, _APPLY, "_call_kernel")]
    applies = _is(run, image, run.attribute(transform, "_transformed_types"))
    if (
        not applies
        or not all(map(is_unpatched, methods))
        or [getattr(x, "__func__", None) for x in methods] != _ERASING
    ):
        raise Unsupported("the compiler does not support this kind of RandomErasing")
    settings = vision.settings_of(run, transform, "p", "scale", "_log_ratio", "value")

    def draw_box(blank: torch.Tensor) -> Any:
        return operator.itemgetter(*"ijhwv")(_ERASING[0](settings, [blank]))

    return vision.erased(run, _ERASE, transform, image, settings, draw_box)


def call_kernel(
    run: Run, _op: Op, _transform: Any, function: Any, image: Any, *given: Any, **named: Any
) -> Any:
    """Call a functional, or pass through a kind of input that it has no kernel for."""
    if (op := OPS.get(id(function))) is None or op.effect is None:
        return run.refuse(f"the compiler does not support {function.__name__}")
    try:
        _get_kernel(function, _kind_of(run, image))
    except TypeError:
        return image
    return run.call(function, image, *given, **named)


def get_fill(run: Run, _op: Op, fills: Any, kind: type) -> Any:
    return fills[kind] if kind in fills else fills["others"]


def to_dtype(
    run: Run, spec: ArraySpec, image: Any, dtype: Any = None, scale: Any = False
) -> kernels.Values:
    if type(image) is not Column or image.spec is None or type(scale) is not bool:
        return None
    source = image.spec.dtype
    if not scale or source.kind == spec.dtype.kind == "f":
        return kernels.cast(run, spec, image)
    if source != np.uint8 or spec.dtype.kind != "f" or spec.dtype.itemsize < 4:
        return None
    pixels = kernels.CastWriter(image.array(), spec.dtype)
    return kernels.then(pixels, np.multiply, np.array([1 / 255], spec.dtype))


def size(run: Run, _op: Op, images: Any) -> Any:
    if len(images) != 1:
        raise Unsupported("a transform is given no image")
    return tuple(run.call(functional.get_size, images[0]))


def has_any(run: Run, _op: Op, images: Any, *kinds: Any) -> bool:
    return any(_is(run, image, kinds) for image in images)


def is_pure_tensor(run: Run, _op: Op, image: Any) -> bool:
    return _kind_of(run, image) is torch.Tensor
