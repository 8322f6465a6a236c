"""The entries for nibabel. Any process.

A scan's header is really read in every epoch. Reading its voxels is a traced call.
"""

import os
from typing import Any

import nibabel
import numpy as np
from nibabel.arrayproxy import ArrayProxy
from nibabel.dataobj_images import DataobjImage
from nibabel.spatialimages import SpatialImage

from stoker.compiler.analysis.values import is_path
from stoker.compiler.lazy import readers
from stoker.compiler.lazy.run import LazyRun
from stoker.compiler.lazy.values import Prepared, Proxy, given, is_pending, materialise
from stoker.compiler.memo.results import HELD
from stoker.compiler.registry import LOWERING_GUARDS, UNLOOPED, Guard, Op, define, reads_file

_ONE_FILE = ".nii", ".nii.gz"
_KINDS = nibabel.Nifti1Image, nibabel.Nifti2Image


def _floats(voxels: ArrayProxy, *arguments: Any, **keywords: Any) -> Any:
    return DataobjImage(voxels).get_fdata(*arguments, **keywords)


_VOXELS = Op("nibabel.ArrayProxy", ArrayProxy, reads_file(0))
_FLOATS = Op("nibabel.get_fdata", _floats, UNLOOPED)


class Scan(Proxy):
    """A loaded image that only this proxy can reach, with the results that it should be holding."""

    fields = frozenset({"affine", "header", "shape", "ndim"})

    def __init__(self, image: Any) -> None:
        self.image, self.kind = image, type(image)
        self.affine, self.header = image.affine, image.header
        self.shape, self.ndim = image.shape, image.ndim
        self.voxels: Any = None
        """A twin of the image's `dataobj`, as a handle."""
        self.floats: Any = None
        """The result of `get_fdata`, which a second call would return again."""

    def traced_voxels(self, run: LazyRun) -> Any:
        if self.voxels is None:
            own = self.image.dataobj
            spec = own.shape, own.dtype, own.offset, own.slope, own.inter
            prepared = readers.read_file(run, _VOXELS, (own.file_like, spec), {})
            self.voxels = prepared() if prepared else own
        return self.voxels

    def compute(self) -> Any:
        if self.voxels is not None and not is_pending(self.voxels):
            self.image._dataobj = materialise(self.voxels)
        self.image._fdata_cache = materialise(self.floats)
        return self.image


def _load(run: LazyRun, function: Any, filename: Any) -> Prepared | None:
    if run.tracer is None or not is_path(filename) or not os.fspath(filename).endswith(_ONE_FILE):
        return None

    def load() -> Any:
        image = run.files.timed(run.from_site(lambda: function(filename)))
        is_plain = type(image) in _KINDS and type(image.dataobj) is ArrayProxy
        return Scan(image) if is_plain else image

    return load


def _dataobj(run: LazyRun, _function: Any, scan: Any) -> Prepared | None:
    return given(scan.traced_voxels(run)) if is_pending(scan, Scan) else None


def _get_fdata(run: LazyRun, _function: Any, scan: Any, /, **keywords: Any) -> Prepared | None:
    if not is_pending(scan, Scan) or scan.floats is not None or run.tracer is None:
        return None
    if (prepared := run.tracer.call(_FLOATS, (scan.traced_voxels(run),), keywords)) is None:
        return None

    def read() -> Any:
        floats = prepared()
        scan.floats = floats if keywords.get("caching", "fill") == "fill" else None
        return floats

    return read


_EMPTY = DataobjImage(np.empty(0))
del _EMPTY._dataobj, _EMPTY._fdata_cache  # which fails if `Scan` would set the wrong names
HELD[ArrayProxy] = lambda _: ()
_CALLEES = "__init__ __array__ __getitem__ _get_scaled _get_unscaled"
LOWERING_GUARDS.append(Guard((ArrayProxy, name) for name in _CALLEES.split()))
define(nibabel, "load", reads_file(0), lower=_load, examples="scan_file")
define(DataobjImage, "get_fdata", None, lower=_get_fdata)
define(DataobjImage, "dataobj", None, lower=_dataobj)
define(SpatialImage, "affine header", None)
