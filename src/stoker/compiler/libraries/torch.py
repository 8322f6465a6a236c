"""The entries for torch. Any process.

Reductions and transcendental functions may round otherwise on a batch, so they have no kernel.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from stoker.compiler.batch import collating, draws, kernels, objects, steps
from stoker.compiler.batch.steps import describe
from stoker.compiler.lazy import builtin_calls, decoders
from stoker.compiler.lowerings import constructors
from stoker.compiler.registry import (
    CHANGES_ITS_OBJECT,
    DRAWS,
    EXTERNAL,
    OPS,
    UNLOOPED,
    Effect,
    Only,
    Returns,
    define,
    define_methods,
    reads_file,
    writes_to,
)

_NEW: dict[str, Any] = {"returns": Returns.NEW}
_CAST: dict[str, Any] = {"kernel": kernels.cast, "takes_lists": True}
_CONVERT: dict[str, Any] = _CAST | {"batched": objects.convert}
_LEGACY = "Tensor FloatTensor DoubleTensor LongTensor IntTensor ByteTensor BoolTensor"
define(torch, "tensor", quick=constructors.tensor, **_CONVERT, is_fresh=True, examples="[1, i]")
define(torch, "as_tensor", quick=constructors.tensor, **_CONVERT, examples="x")
define(torch, "clone", **_CONVERT, **_NEW, examples="x")
define(torch, "asarray from_numpy", **_CONVERT, examples="x.numpy()")
define(torch, _LEGACY, quick=constructors.legacy, batched=steps.legacy, **_CAST, examples="[1, i]")
define(Tensor, "float double half long int short char byte bool", kernel=kernels.cast, examples="x")
define(Tensor, "clone item", **_NEW, kernel=kernels.cast, examples="x[0, 0]")
define(Tensor, "contiguous detach cpu numpy", kernel=kernels.cast, examples="x[0, 0]")
define(Tensor, "to type", batched=steps.on_cpu, kernel=kernels.cast, examples="x, torch.int64")
define(Tensor, "type_as", kernel=kernels.cast, examples="x, y")
define(Tensor, "tolist", kernel=kernels.item, is_fresh=True, examples="x")
define(Tensor, "__getitem__", batched=objects.getitem_method)

define(Tensor, "size dim numel is_floating_point", **_NEW, batched=describe, examples="x")
define(Tensor, "T mT", UNLOOPED, examples="x")
define(Tensor, "ndimension nelement is_cuda", UNLOOPED, **_NEW, examples="x")
define(torch, "is_tensor", inspects="", batched=steps.is_tensor)
define(torch, "device Size get_default_dtype", examples="; 'cpu'; [1, i]")
define(torch.jit, "is_scripting", examples=";")
define(
    torch.nn.Module, "__call__", None, batched=objects.call_module, lower=builtin_calls.call_module
)

define(Tensor, "view unflatten", kernel=kernels.reshape, examples="x, -1; x, 1, (2, 2)")
define(Tensor, "expand expand_as", examples="x, (2, 3, 4); x, y")
define(Tensor, "repeat", is_fresh=True, examples="x, (1, i)")
define(
    torch,
    "cat concat concatenate",
    kernel=kernels.joining(np.concatenate),
    batched=collating.joining(collating.cat),
    is_fresh=True,
    examples="[x, y]",
)
define(
    torch,
    "stack",
    kernel=kernels.joining(np.stack),
    batched=collating.joining(collating.stack),
    is_fresh=True,
    examples="[x, y]",
)
define(
    torch.nn.utils.rnn,
    "pad_sequence",
    batched=collating.joining(collating.pad_sequence),
    is_fresh=True,
    examples="[x, y[:2]]",
)
define(torch, "hstack vstack", is_fresh=True, examples="[x, y]")
define(torch, "ones full", batched=steps.create, is_fresh=True, examples="3; (3,), i")
define(torch, "zeros", batched=steps.create, quick=constructors.zeros, is_fresh=True, examples="3")
define(
    torch,
    "zeros_like",
    batched=steps.create,
    kernel=kernels.zeros_like,
    is_fresh=True,
    examples="x",
)
define(
    torch, "ones_like", batched=steps.create, kernel=kernels.ones_like, is_fresh=True, examples="x"
)
define(torch, "arange eye linspace full_like", is_fresh=True, examples="3; 0, 1, 3; x, i")
define(torch.nn.functional, "pad one_hot", is_fresh=True, examples="x.long(); x, (1, 1)")

for _name, _operator in {"add": "add", "sub": "sub", "mul": "mul", "div": "truediv"}.items():
    define(
        Tensor, _name, kernel=kernels.OPERATOR_KERNELS[_operator], is_fresh=True, examples="x, y"
    )
    define(Tensor, f"{_name}_", writes_to(0), kernel=kernels.in_place(_operator), examples="x, y")
define(torch, "abs add sub mul div", is_fresh=True, examples="x; x, y")
define(Tensor, "abs", kernel=kernels.pointwise, is_fresh=True, examples="x")
_IN_PLACE = "clamp_ clip_ fill_ zero_ masked_fill_ neg_ abs_"
define(Tensor, _IN_PLACE, writes_to(0), examples="x; x, 1; x, y > 1, 5")

_MATH = "sqrt exp log log2 log10 log1p expm1 sin cos tanh floor ceil sign square isnan isfinite"
_MATH += " round sigmoid neg nan_to_num tril triu rot90 logical_not"
_REDUCTIONS = "sum mean std var min max prod argmax argmin any all cumsum softmax sort argsort"
_SHAPES = "reshape flatten ravel squeeze unsqueeze"
for _owner in Tensor, torch:
    define(_owner, _SHAPES, kernel=kernels.reshape, examples="x; x, 0; x, (-1,)")
    define(_owner, "permute t", kernel=kernels.strided, examples="x, (1, 0); x")
    define(_owner, "transpose swapaxes", kernel=kernels.strided, examples="x, 0, 1")
    define(_owner, "movedim moveaxis", kernel=kernels.strided, examples="x, 0, 1")
    define(_owner, "flip", kernel=kernels.strided, is_fresh=True, examples="x, (0,)")
    define(_owner, "clamp clip", kernel=kernels.pointwise, is_fresh=True, examples="x, 1, 3")
    define(_owner, "split chunk unbind narrow", examples="x, 1; x, 0, 1, 2")
    define(_owner, _MATH, is_fresh=True, examples="x")
    define(_owner, _REDUCTIONS, is_fresh=True, examples="x; x, 0")
    define(_owner, "eq ne lt le gt ge pow maximum minimum", is_fresh=True, examples="x, y")
    define(_owner, "logical_and logical_or", is_fresh=True, examples="x, y")
    define(_owner, "roll tile repeat_interleave", is_fresh=True, examples="x, i; x, (1, i)")
    define(_owner, "where masked_fill", is_fresh=True, examples="x, y > 1, 5; x > 1, x, y")
    define(_owner, "index_select", is_fresh=True, examples="x, 0, torch.tensor([1, 0])")
    define(_owner, "gather", is_fresh=True, examples="x, 0, (y > 1).long()")

define(torch, "load", reads_file(0), lower=decoders.load_tensors, examples="tensor_file")
define(torch, "rand randn randint randperm", DRAWS, **_NEW, batched=draws.from_torch)
define(torch, "rand_like randn_like", DRAWS, **_NEW, batched=draws.like)
define(torch, "bernoulli multinomial normal", DRAWS, **_NEW)
define_methods([Tensor], "bernoulli_ normal_ random_ uniform_", Effect(draws=True, writes_to=0))

define(torch, "frombuffer", UNLOOPED, examples="bytearray(4), dtype=torch.uint8")
define(torch, "empty empty_like", EXTERNAL, **_NEW)  # their contents are what the memory held
define(torch.nn.functional, "interpolate", UNLOOPED, **_NEW, examples="x[None], i")
define(torch.utils.data, "get_worker_info", EXTERNAL, returns=Returns.STATE)
define_methods([Tensor], "squeeze_ unsqueeze_", CHANGES_ITS_OBJECT)
define_methods([Tensor], "mode", UNLOOPED, **_NEW)  # which is also an attribute of an image
define_methods([torch.utils.data.Dataset], "", UNLOOPED)
_CONTAINERS = torch.nn.Module, torch.nn.Identity, torch.nn.Sequential
define_methods(_CONTAINERS, "__call__", Effect(calls_members=True))

# The vectoriser leaves these to the cache.
for _names, _examples in [
    ("atan tan erf rsqrt reciprocal exp2 trunc angle isinf nonzero count_nonzero", "x"),
    ("amax amin median nanmean unique unique_consecutive logsumexp log_softmax", "x; x, 0"),
    ("acos asin sinh cosh relu fliplr flipud argwhere nansum cumprod", "x / 9; x, 0"),
    ("divide true_divide multiply subtract logical_xor", "x, y"),
    ("bitwise_and bitwise_or bitwise_not", "grey, grey; grey"),
    ("lerp", "x, y, 0.5"),
    ("cross", "x, y, 0"),
    ("matmul mm", "x, y.T"),
    ("atan2 hypot remainder fmod floor_divide isclose equal allclose", "x, y"),
    ("clamp_min clamp_max quantile topk", "x, 1"),
    ("bmm", "x[None], y.T[None]"),
    ("dot outer bincount", "x[0], y[0]; grey[0]"),
    ("masked_select", "x, y > 1"),
    ("scatter scatter_add", "x, 0, (y > 1).long(), y"),
    ("inverse det svd", "torch.eye(3)"),
]:
    for _owner in Tensor, torch:
        define(_owner, _names, UNLOOPED, **_NEW, max_arguments=4, examples=_examples)
_F = torch.nn.functional
for _module, _names, _examples in [
    (torch, "stft", "wave, 64, window=torch.ones(64), return_complex=True"),
    (torch, "std_mean var_mean aminmax histc", "x"),
    (torch, "isin", "x, y"),
    (torch, "hann_window hamming_window blackman_window", "i"),
    (torch, "cdist bucketize searchsorted", "x, y; x, y[0].sort()[0]"),
    (torch, "column_stack dstack", "[x, y]"),
    (torch, "complex polar", "x, y"),
    (
        torch.fft,
        "fft ifft rfft irfft fft2 ifft2 rfft2 irfft2 fftn ifftn fftshift ifftshift",
        "x + 1j; x",
    ),
    (torch.linalg, "norm vector_norm inv pinv det svd eigh", "torch.eye(3)"),
    (torch.linalg, "cross", "x, y, dim=0"),
    (
        _F,
        "conv1d conv2d conv3d",
        "x[None], y[None]; x[None], y[None, None]; x[None, None], y[None, None, None]",
    ),
    (_F, "avg_pool1d avg_pool2d max_pool1d max_pool2d", "x[None], i"),
    (_F, "avg_pool3d max_pool3d adaptive_avg_pool3d", "pixels[None].float(), i"),
    (_F, "pixel_unshuffle", "grey[None], i"),
    (_F, "layer_norm", "x, (4,)"),
    (_F, "adaptive_avg_pool1d adaptive_avg_pool2d unfold", "x[None, None], i; x, i"),
    (_F, "grid_sample", "x[None, None], y.view(1, 2, 3, 2), align_corners=False"),
    (_F, "affine_grid", "x[None, :2, :3], (1, 1, i, i), False"),
    (_F, "softmax log_softmax", "x, 0"),
    (Tensor, "new_zeros new_ones new_full new_tensor", "x, [i]; x, [i], i"),
]:
    define(_module, _names, UNLOOPED, **_NEW, examples=_examples)
for _module, _names in (torch, "norm"), (Tensor, "norm"), (_F, "normalize"):
    define(_module, _names, UNLOOPED, **_NEW, max_arguments=4, examples="x")
define(torch, "tensordot", UNLOOPED, **_NEW, max_arguments=3, examples="x, y")
define(torch, "einsum", UNLOOPED, examples="'ij,kj', x, y")
define(torch, "meshgrid", UNLOOPED, examples="x[0], y[0], indexing='ij'")
define(torch, "view_as_real view_as_complex", UNLOOPED, examples="x.view(-1, 2); x + 1j")
define(torch, "diag diagonal atleast_1d atleast_2d", UNLOOPED, examples="x")
define(torch.autograd, "Variable", UNLOOPED, max_arguments=1, examples="x")
define(Tensor, "data real imag", UNLOOPED, examples="x + 1j")
define(Tensor, "unfold select view_as reshape_as", UNLOOPED, examples="x, y; x, 0, 1; x, 0, 1, 1")
_WRITING = "log_ log10_ log1p_ exp_ sqrt_ round_ floor_ pow_ clamp_min_ clamp_max_ copy_"
define(Tensor, _WRITING, CHANGES_ITS_OBJECT, examples="x; x, y")
define(Tensor, "scatter_ scatter_add_", CHANGES_ITS_OBJECT, examples="x, 0, (y > 1).long(), y")

# A result that needs gradients, or that is on a GPU, depends on its thread.
for _op in OPS.values():
    if _op.name.startswith("torch.") and _op.returns is not Returns.STATE:
        _op.requires += Only("requires_grad", None), Only("device", None, (None, "cpu"))
