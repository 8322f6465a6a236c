"""Vectorised indexing of HDF5 files. Any process.

h5py reads each sample's part. The gain is that a name is looked up once a batch, which costs
more than a small read, and that the steps after the read run once a batch.
"""

from typing import Any

import h5py

from stoker.compiler.batch.columns import Column, require_small, unsupported
from stoker.compiler.batch.objects import TYPE_HANDLERS, TypeHandlers, plain_keys
from stoker.compiler.batch.run import Run
from stoker.compiler.errors import Unsupported
from stoker.compiler.registry import EXTERNAL, Guard, Only, Op, Returns, define, define_methods

_READ = Op("parts of an HDF5 dataset", None)
_GUARD = Guard((kind, "__getitem__") for kind in (h5py.Group, h5py.Dataset))


def _attribute(run: Run, owner: Any, name: str) -> Any:
    run.note(_READ, looped=True)
    if name == "__len__":
        return len(owner)
    if name in ("shape", "dtype") and type(owner) is h5py.Dataset:
        return getattr(owner, name)
    raise unsupported(f".{name} of h5py's {type(owner).__name__}")


def _member(run: Run, group: Any, name: Any) -> Any:
    run.note(_READ, looped=True)
    if type(name) is not str or not _GUARD.holds():
        raise Unsupported("each sample is a member of its own in the HDF5 file", "use one array")
    return group[name]


def _read(run: Run, dataset: Any, key: Any) -> Any:
    run.note(_READ, looped=True)
    if dataset.dtype.kind not in "biuf" or dataset.shape is None or not _GUARD.holds():
        raise Unsupported("an HDF5 dataset does not hold plain numbers")
    if run.is_scalar:
        return dataset[key]
    first, *rest = plain_keys(run, key)
    require_small((sample := dataset[first]).nbytes)
    values = [sample, *(dataset[one] for one in rest)]
    return Column(run.size, values=values, is_original=True, is_owned=True)


TYPE_HANDLERS[h5py.Dataset] = TypeHandlers(_attribute, _read)
for _kind in h5py.File, h5py.Group:
    TYPE_HANDLERS[_kind] = TypeHandlers(_attribute, _member)

define(h5py, "File", EXTERNAL, returns=Returns.NEW, requires=(Only("mode", 1, ("r",)),))
define_methods([h5py.File, h5py.Group, h5py.Dataset], "__getitem__", EXTERNAL)
