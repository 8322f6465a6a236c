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

from stoker.compiler.batch import columns as col
from stoker.compiler.batch import kernels, vision
from stoker.compiler.batch.columns import Column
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
_CALLEES = Callees(*_ERASING, v2.RandomErasing.forward, _get_kernel(functional.erase, torch.Tensor))
_ERASE = Op("v2.RandomErasing", None, guard=_CALLEES)


def _spec_of(image: Any) -> col.ArraySpec | None:
    spec = None if vars(image) else col.tensor_spec(image.as_subclass(torch.Tensor))
    return spec and col.make_spec(tv_tensors.Image, spec.dtype, spec.shape, spec.strides)


col.ARRAY_TYPES[tv_tensors.Image] = col.ArrayType(
    _spec_of,
    lambda image: col.view_of(image.as_subclass(torch.Tensor)),
    lambda data: torch.from_numpy(data).as_subclass(tv_tensors.Image),
)


def _kind_of(run: Run, image: Any) -> type:
    kind: type = run.call(type, image)
    if kind not in _IMAGES:
        raise Unsupported("a transform is given more than one image", "transform the image alone")
    return kind


def _is(run: Run, image: Any, kinds: Any) -> bool:
    """Return what torchvision's `check_type` would."""
    checks = ((isinstance, image, x) if isinstance(x, type) else (x, image) for x in kinds)
    return any(run.truth(run.call(*check)) for check in checks)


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
    is_torchvisions = [getattr(x, "__func__", None) for x in methods] == _ERASING
    if not (applies and is_torchvisions and all(map(is_unpatched, methods))):
        raise col.unsupported("this kind of RandomErasing")
    settings = vision.settings_of(run, transform, "p", "scale", "_log_ratio", "value")

    def draw_box(blank: torch.Tensor) -> Any:
        return operator.itemgetter(*"ijhwv")(_ERASING[0](settings, [blank]))

    return vision.erased(run, _ERASE, transform, image, settings, draw_box)


def call_kernel(
    run: Run, _op: Op, _transform: Any, function: Any, image: Any, *given: Any, **named: Any
) -> Any:
    """Call a functional, or pass through a kind of input that it has no kernel for."""
    if (op := OPS.get(id(function))) is None or op.effect is None:
        raise col.unsupported(function.__name__)
    try:
        _get_kernel(function, _kind_of(run, image))
    except TypeError:
        return image
    return run.call(function, image, *given, **named)


def get_fill(run: Run, _op: Op, fills: Any, kind: type) -> Any:
    return fills[kind] if kind in fills else fills["others"]


def to_dtype(step: kernels.KernelCall, image: Any, dtype: Any = None, scale: Any = False) -> Any:
    if type(image) is not Column or image.spec is None or type(scale) is not bool:
        return None
    if not scale or image.spec.dtype.kind == step.spec.dtype.kind == "f":
        return kernels.cast(step, image)
    return vision.scaled(step, image.array(), np.multiply, 1 / 255)


def size(run: Run, _op: Op, images: Any) -> Any:
    if len(images) != 1:
        raise Unsupported("a transform is given no image")
    return tuple(run.call(functional.get_size, images[0]))


def has_any(run: Run, _op: Op, images: Any, *kinds: Any) -> bool:
    return any(_is(run, image, kinds) for image in images)


def is_pure_tensor(run: Run, _op: Op, image: Any) -> bool:
    return _kind_of(run, image) is torch.Tensor
