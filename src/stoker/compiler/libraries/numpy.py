"""The entries for NumPy. Any process.

Reductions and transcendental functions may round otherwise on a batch, so they have no kernel.
"""

from typing import Any

import numpy as np
from numpy import ndarray

from stoker.compiler.batch import draws, kernels, objects, steps
from stoker.compiler.batch.columns import NUMPY_SCALARS
from stoker.compiler.batch.steps import describe
from stoker.compiler.lazy import decoders, readers
from stoker.compiler.memo.results import HELD
from stoker.compiler.registry import (
    ADVANCES,
    CHANGES_ITS_OBJECT,
    DRAWS,
    EXTERNAL,
    OPS,
    UNLOOPED,
    Effect,
    Only,
    Returns,
    define,
    reads_file,
)

_owner: Any
_NEW: dict[str, Any] = {"returns": Returns.NEW}
_COPIES = (Only("", 5, (True,)),)  # `astype` may take `copy` by position
_CONVERT: dict[str, Any] = {"batched": objects.convert, "kernel": kernels.cast, "takes_lists": True}
define(np, "array copy", **_CONVERT, **_NEW, examples="x")
define(np, "asarray asanyarray ascontiguousarray", **_CONVERT, examples="x")
define(np, " ".join({kind.__name__ for kind in NUMPY_SCALARS}), **_CONVERT, examples="i")
for _owner in *NUMPY_SCALARS, np.generic, ndarray:
    _one = "x[:1, :1]" if _owner is ndarray else "x[0, 0]"
    if _owner in NUMPY_SCALARS:
        _one = f"np.{_owner.__name__}(i)"
    define(
        _owner,
        "astype copy",
        **_NEW,
        requires=_COPIES,
        kernel=kernels.cast,
        examples=f"{_one}; {_one}, 'f8'",
    )
    define(_owner, "item", **_NEW, kernel=kernels.item, examples=_one)
define(ndarray, "tolist", kernel=kernels.item, is_fresh=True, examples="x")
define(np.generic, "tolist", kernel=kernels.item, is_fresh=True, examples="x[0, 0]")
define(ndarray, "__getitem__", batched=objects.getitem_method)
define(np.memmap, "__getitem__", batched=objects.getitem_method)

define(np, "shape ndim", **_NEW, batched=describe, examples="x")
define(ndarray, "T size", UNLOOPED, examples="x")
define(np, "dtype", examples="'f4'")
for _owner in np, ndarray:
    define(_owner, "reshape flatten ravel squeeze", kernel=kernels.reshape, examples="x; x, -1")
    define(_owner, "transpose", kernel=kernels.strided, examples="x")
    define(_owner, "swapaxes", kernel=kernels.strided, examples="x, 0, 1")
define(np, "expand_dims", kernel=kernels.reshape, examples="x, 0")
define(np, "moveaxis", kernel=kernels.strided, examples="x, 0, 1")
define(np, "flip", kernel=kernels.strided, examples="x, 0")
define(np, "fliplr flipud rot90 split atleast_1d atleast_2d", examples="x; x, 3")
define(np, "broadcast_to", examples="x, (2, 3, 4)")

_FRESH: dict[str, Any] = {"is_fresh": True, "max_arguments": 2}
define(np, "concatenate", kernel=kernels.joining(np.concatenate), **_FRESH, examples="[x, y]")
define(np, "stack", kernel=kernels.joining(np.stack), **_FRESH, examples="[x, y]")
define(np, "hstack vstack dstack column_stack", is_fresh=True, examples="[x, y]")
define(np, "zeros ones full", batched=steps.create, is_fresh=True, examples="3; 3, i")
define(
    np, "zeros_like", batched=steps.create, kernel=kernels.zeros_like, is_fresh=True, examples="x"
)
define(np, "ones_like", batched=steps.create, kernel=kernels.ones_like, is_fresh=True, examples="x")
define(np, "arange eye linspace", is_fresh=True, examples="3; 0, 1")
define(np, "pad roll tile repeat append full_like delete", is_fresh=True, examples="x, i")

_MATH = "sqrt exp log log2 log10 log1p expm1 sin cos tanh floor ceil sign square isnan isfinite"
_REDUCTIONS = "sum mean std var min max prod argmax argmin any all cumsum round"
define(np, f"{_MATH} abs rint logical_not", is_fresh=True, examples="x")
define(np, "add subtract multiply divide maximum minimum power", is_fresh=True, examples="x, y")
define(np, "logical_and logical_or arctan2 hypot", is_fresh=True, examples="x, y")
define(np, f"{_REDUCTIONS} nanmean nanmax nanmin ptp", **_FRESH, examples="x; x, 0")
define(np, "median", **_FRESH, requires=(Only("overwrite_input", 3),), examples="x; x, 0")
define(ndarray, f"{_REDUCTIONS} repeat", **_FRESH, examples="x; x, i")
define(np, "sort argsort unique count_nonzero flatnonzero", is_fresh=True, examples="x")
define(ndarray, "argsort", is_fresh=True, examples="x")
define(np, "nonzero diff", examples="x")
define(np, "searchsorted isin digitize", is_fresh=True, examples="[1, 5], [2, 3]")
define(np, "bincount", is_fresh=True, examples="[1, i]")
define(np, "interp", is_fresh=True, examples="x, [0, 9], [0, 1]")
define(np.linalg, "norm", is_fresh=True, examples="x")
define(np, "clip where", is_fresh=True, max_arguments=3, examples="x, 1, 3")
define(ndarray, "clip", is_fresh=True, max_arguments=3, examples="x, 1, 3")

define(np, "frombuffer", UNLOOPED, examples="b'ab', 'u1'")
define(np, "empty empty_like", EXTERNAL, **_NEW)  # their contents are what the memory held
define(np, "dot", UNLOOPED, **_NEW, max_arguments=2, examples="x, y.T")
define(np, "take", UNLOOPED, **_NEW, max_arguments=3, examples="x, [i]")
define(np, "copyto", CHANGES_ITS_OBJECT, examples="x, y")
define(ndarray, "view real imag nbytes diagonal", UNLOOPED, examples="x")
define(ndarray, "tobytes nonzero", UNLOOPED, **_NEW, examples="x")
define(ndarray, "fill sort partition", CHANGES_ITS_OBJECT, examples="x; x, i")
define(np, "fill_diagonal put putmask", CHANGES_ITS_OBJECT, examples="x, i; x, [1], i; x, y > 1, i")

# The vectoriser leaves these to the cache. Each row has the number of arguments before `out`.
for _owner, _names, _count, _examples in [
    (np, "absolute fabs arcsinh arctan cbrt exp2 sinh cosh tan trunc negative conj", 1, "x"),
    (np, "deg2rad rad2deg radians degrees reciprocal isinf invert", 1, "x; grey"),
    (np, "arcsin arccos arctanh", 1, "x / 9"),
    (np, "fmod copysign logaddexp float_power heaviside", 2, "x, y"),
    (np, "polyval extract", 2, "x[0], y[0]"),
    (np, "select", 3, "[x > 1], [y]"),
    (np, "ravel_multi_index", 9, "grey[:2], (8, 8)"),
    (np, "trace", 4, "x"),
    (
        np,
        "mod floor_divide true_divide fmax fmin logical_xor matmul cross",
        9,
        "x[:, :3], y[:, :3]",
    ),
    (np, "equal not_equal less less_equal greater greater_equal outer", 2, "x, y"),
    (np, "bitwise_and bitwise_or bitwise_xor left_shift right_shift", 2, "grey, grey"),
    (np, "amax amin nansum nanstd nanvar nanargmax nanargmin cumprod", 2, "x"),
    (np, "argwhere tril triu cov corrcoef gradient angle unwrap", 9, "x"),
    (np, "isclose allclose array_equal setdiff1d intersect1d union1d kron inner", 9, "x, y"),
    (np, "partition argpartition resize", 9, "x, i"),
    (np, "convolve correlate", 9, "x[0], y[0]"),
    (np, "hanning hamming blackman identity", 1, "i"),
    (np, "indices", 9, "(i, i)"),
    (np, "packbits unpackbits lexsort", 9, "grey"),
    (np, "insert", 9, "x, 0, 1"),
    (np, "take_along_axis", 3, "grey, grey, 0"),
    (np, "tensordot", 3, "x, y"),
    (np, "unravel_index", 3, "i, (3, 4)"),
    (np, "polyfit", 9, "x[0], y[0], 1"),
    (ndarray, "dot", 2, "x, y.T"),
    (ndarray, "take", 3, "x, [i]"),
    (np.fft, "fft ifft rfft irfft fft2 ifft2 rfft2 irfft2 fftn ifftn fftshift ifftshift", 4, "x"),
    (np.fft, "rfftn irfftn", 4, "x"),
    (np.linalg, "cholesky inv pinv det svd eig eigh eigvals eigvalsh qr", 9, "np.eye(3)"),
    (np.linalg, "solve lstsq", 9, "np.eye(3), x; np.eye(3), x, None"),
]:
    define(_owner, _names, UNLOOPED, **_NEW, max_arguments=_count, examples=_examples)
_KEPT = (Only("overwrite_input", None),)
_RANKS = "percentile quantile nanpercentile nanquantile"
define(np, _RANKS, UNLOOPED, **_NEW, max_arguments=3, requires=_KEPT, examples="x, 0.5")
define(np, "nanmedian", UNLOOPED, **_NEW, max_arguments=2, requires=_KEPT, examples="x")
define(np, "nan_to_num", UNLOOPED, **_NEW, requires=(Only("copy", 1, (True,)),), examples="x")
_VIEWS = "atleast_3d real imag diag diagonal asfortranarray average size histogram histogramdd"
define(np, _VIEWS, UNLOOPED, examples="x")
define(np, "around", UNLOOPED, max_arguments=2, examples="x")
define(np, "array_split hsplit vsplit rollaxis", UNLOOPED, examples="x, 1")
define(np, "meshgrid histogram2d", UNLOOPED, examples="x[0], y[0]")
define(np, "einsum", UNLOOPED, examples="'ij,kj', x, y")
define(np.lib.stride_tricks, "sliding_window_view", UNLOOPED, examples="x, i, 0")

_UNMAPPED = (Only("mmap_mode", 1, (None, "r", "c")),)
define(
    np,
    "load",
    reads_file(0),
    requires=_UNMAPPED,
    lower=readers.ending_in(".npz", decoders.load_array),
    examples="array_file",
)
define(np, "loadtxt genfromtxt fromfile", reads_file(0), examples="text_file")
_Archive = np.lib.npyio.NpzFile
define(_Archive, "__enter__", UNLOOPED)
define(_Archive, "close __exit__", ADVANCES, **_NEW)
HELD[_Archive] = lambda _: ()
define(np, "memmap", EXTERNAL, returns=Returns.STATE, requires=(Only("mode", 2, ("r", "r+", "c")),))

_DISTRIBUTIONS = "random normal uniform standard_normal beta binomial poisson exponential"
_DISTRIBUTIONS += " permutation"
_LEGACY = "rand randn randint random_sample"
for _owner, _own in (np.random.RandomState, _LEGACY), (np.random.Generator, "integers"):
    define(_owner, f"{_own} {_DISTRIBUTIONS}", DRAWS, **_NEW, batched=draws.method)
    define(_owner, "choice", DRAWS, batched=draws.method)
    define(_owner, "gamma lognormal dirichlet multinomial", DRAWS, **_NEW)
    define(_owner, "shuffle", Effect(draws=True, writes_to=1))
define(np.random, "default_rng RandomState", EXTERNAL, **_NEW)
for _name in "random", "standard_normal":
    OPS[id(getattr(np.random.Generator, _name))].max_arguments = 3
