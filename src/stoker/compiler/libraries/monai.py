"""The entry for MONAI's `Compose`, whose leading fixed transforms are cached. Any process."""

import enum
import functools
import importlib.metadata
import logging
import os
import sys
from typing import Any

from monai import config, transforms
from monai.data import MetaTensor, get_track_meta, image_reader
from monai.transforms import Compose, apply_transform
from monai.transforms.utils import is_positive
from monai.utils import enums

from stoker.compiler.analysis.values import is_path
from stoker.compiler.lazy import readers
from stoker.compiler.lazy.run import LazyRun
from stoker.compiler.lazy.scope import ROUTES
from stoker.compiler.lazy.values import LazyContainer, is_pending, kind_of
from stoker.compiler.memo import configured, pipelines, settings, shared_parts
from stoker.compiler.memo.arguments import Unkeyable
from stoker.compiler.memo.object_state import Rules
from stoker.compiler.memo.records import MISSING

_TRANSFORMS = """LoadImage EnsureChannelFirst AsChannelLast RepeatChannel SqueezeDim Transpose
    EnsureType ToTensor ToNumpy CastToType Identity CopyItems DeleteItems SelectItems ConcatItems
    Orientation Spacing SpatialResample ResampleToMatch Resize Flip Rotate90 Rotate Zoom
    Pad SpatialPad BorderPad DivisiblePad Crop SpatialCrop CenterSpatialCrop CenterScaleCrop
    CropForeground ResizeWithPadOrCrop ScaleIntensity ScaleIntensityRange ShiftIntensity
    ScaleIntensityRangePercentiles ClipIntensityPercentiles NormalizeIntensity ThresholdIntensity
    AdjustContrast MaskIntensity HistogramNormalize GaussianSmooth MedianSmooth AsDiscrete
    MapLabelValue LabelToMask ConvertToMultiChannelBasedOnBratsClasses FgBgToIndices
    ClassesToIndices"""
_READERS = "NibabelReader NumpyReader PILReader ITKReader NrrdReader PydicomReader"
_FIXED = {getattr(transforms, x + end, None) for x in _TRANSFORMS.split() for end in ("", "d")}
_FIXED |= {Compose, is_positive, *(getattr(image_reader, x, None) for x in _READERS.split())}
_SUFFIXES = ".nii", ".nii.gz", ".npy", ".npz", ".png", ".jpg", ".jpeg", ".bmp"
"""The formats in which one file holds the whole image."""
_CLASSES = {x.__name__: x for x in vars(enums).values() if isinstance(x, enum.EnumMeta)}
_CLASSES |= {"MetaTensor": MetaTensor}
_LAST_READ = "filenames"
_RULES = Rules(_FIXED.__contains__, ("R", "_tracing", _LAST_READ))
_DEPENDENCIES = "nibabel", "pillow", "scipy", "scikit-image", "itk", "pynrrd", "pydicom"
_call = Compose.__call__


def _members(step: Any) -> list[Any]:
    """Return a step, and all the steps in it if it is a `Compose`."""
    inner = step.transforms if type(step) is Compose else ()
    return [step, *(x for member in inner for x in _members(member))]


def _candidates(compose: Any) -> list[Any]:
    """Return the leading steps that log nothing, and that read only files that the input names."""
    steps: list[Any] = []
    may_load = True
    for step in compose.transforms:
        for member in _members(step):
            kind = type(member)
            is_late_reader = not may_load and kind in (transforms.LoadImage, transforms.LoadImaged)
            if is_late_reader or (kind is Compose and member.log_stats is not False):
                return steps
            may_load &= kind is not transforms.CopyItemsd
        steps.append(step)
    return steps


class _MonaiSteps(pipelines.FixedSteps):
    logger = logging.getLogger("nibabel.global")

    def __init__(self, compose: Any) -> None:
        super().__init__(compose, _RULES, _candidates(compose), Compose, MetaTensor)
        if any(getattr(x, "to_gpu", False) for x in self.objects):
            raise Unkeyable
        self._read_before: list[Any] = []

    def settings_text(self) -> str:
        """Describe the libraries' settings, and those that a transform has for each thread."""
        default = os.environ.get("MONAI_TRACE_TRANSFORM", "1") != "0"
        traces = [getattr(vars(x).get("_tracing"), "value", default) for x in self.objects]
        flags = get_track_meta(), config.USE_META_DICT, config.USE_COMPILED
        others = [getattr(sys.modules.get(module), name, None) for module, name in _SETTINGS]
        return f"{traces} {flags} {others}"

    def apply(self, options: tuple[Any, ...], data: Any) -> Any:
        self._read_before = [vars(x).get(_LAST_READ) for x in self.objects]
        map_items, unpack_items, lazy, overrides = options
        for step in self.steps:
            data = apply_transform(
                step, data, map_items, unpack_items, lazy=lazy, overrides=overrides
            )
        return data

    def to_plain(self, result: Any) -> Any:
        now = [vars(x).get(_LAST_READ) for x in self.objects]
        read = {at: x for at, x in enumerate(now) if x is not self._read_before[at]}
        return shared_parts.Flattener(_CLASSES, self.objects).flatten((result, read))

    def from_plain(self, plain: Any) -> Any:
        result, read = shared_parts.rebuild(plain, _CLASSES, self.objects)
        for at, names in read.items():
            setattr(self.objects[at], _LAST_READ, names)
        return result


_SETTINGS = [
    ("PIL.ImageFile", "LOAD_TRUNCATED_IMAGES"),
    ("PIL.Image", "MAX_IMAGE_PIXELS"),
    ("nibabel.imageglobals", "error_level"),
]


def _keyed_files(run: LazyRun, names: Any, room: int) -> Any:
    """Return the argument for the path, or the paths, that a reader gets. Raise `Unkeyable`."""
    names = names.items if is_pending(names, LazyContainer) else names
    if type(names) in (list, tuple):
        return type(names)(_keyed_files(run, x, room) for x in names)
    if not is_path(names) or not str(names).endswith(_SUFFIXES) or str(names).startswith("~"):
        raise Unkeyable
    if (file := readers.named_file(run, names, room)) is None:
        raise Unkeyable
    return file


def _keyed(run: LazyRun, subject: _MonaiSteps, data: Any, room: int) -> Any:
    """Return the input with a key for each file that the steps will read. Raise `Unkeyable`."""
    members = [x for step in subject.steps for x in _members(step) if type(x) is not Compose]
    if transforms.LoadImage in map(type, members[1:]) or type(data) in (list, tuple):
        raise Unkeyable
    if type(data) is not dict:
        is_loaded = any(type(x) is transforms.LoadImage for x in members)
        return _keyed_files(run, data, room) if is_loaded else data
    if not all(isinstance(x, transforms.MapTransform) for x in members):
        raise Unkeyable
    if dict in map(kind_of, data.values()):  # a step may edit it in place
        raise Unkeyable
    keys = {key for x in members if type(x) is transforms.LoadImaged for key in x.keys}
    return {key: _keyed_files(run, x, room) if key in keys else x for key, x in data.items()}


def _compose(run: LazyRun, function: Any, compose: Any, data: Any, /, *, lazy: Any = None) -> Any:
    found = configured.subject_for(run, function, compose, _MonaiSteps)
    if found is None or type(compose) is not Compose or compose.log_stats is not False:
        return None
    site, subject = found
    data = data.items if is_pending(data, LazyContainer) else data
    try:
        keyed = _keyed(run, subject, data, site.record_size)
    except Unkeyable:
        return None
    is_lazy = compose._lazy if lazy is None else lazy
    options = compose.map_items, compose.unpack_items, is_lazy, compose.overrides
    is_dict, count = type(data) is dict, len(subject.steps)

    def apply(options: Any, given: Any) -> Any:
        steps = functools.partial(subject.apply, options)
        return pipelines.for_changes(steps)(given) if is_dict else steps(given)

    text = subject.settings_text()
    result = configured.result_of(run, site, function, subject, text, apply, options, keyed)
    if result is MISSING:
        return None
    result = pipelines.with_changes(data, result) if is_dict else result
    return functools.partial(_call, compose, result, start=count, lazy=lazy)


@functools.cache
def _versions() -> list[str]:
    found = (x for name in _DEPENDENCIES for x in importlib.metadata.distributions(name=name))
    return [x.version for x in found]


settings.add_versions("monai", _versions)
if {"start", "lazy"} <= {*_call.__code__.co_varnames}:
    configured.define_method(Compose, "__call__", _compose)
ROUTES["monai.transforms.transform"] = "apply_transform", "_apply_transform"
