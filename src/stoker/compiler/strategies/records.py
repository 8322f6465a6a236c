"""What the lazy strategies for streams and for `__getitems__` share. Any process.

Their code handles many records in one call, and so has no index for each image.
"""

import contextlib
import itertools
import os
import sys
import types
from collections.abc import Callable, Iterator
from typing import IO, Any

from stoker import torch_internals
from stoker.compiler import registry
from stoker.compiler.explain import Explanation, explain_fusing, refused
from stoker.compiler.graph.keeping import Keeper, Steps
from stoker.compiler.graph.sources import RecordCache, Source
from stoker.compiler.lazy.files import Files
from stoker.compiler.lazy.run import LazyRun
from stoker.compiler.lazy.values import materialise
from stoker.fetch.decision import KEPT, Decision
from stoker.fetch.probe import ProbeReport
from stoker.fetch.spec import FetchSpec
from stoker.introspect import code, generators
from stoker.introspect.libraries import is_library, package_of

NAME = "lazy"

_IMAGE_PACKAGES = {"PIL", "torchvision", "timm"}
_DECODERS = {("datasets", "Image"), ("webdataset", "ImageHandler")}
_MAX_OBJECTS = 2000
_WATCHED_SAMPLES = 16


def _is_decoder(value: Any) -> bool:
    return (package_of(type(value)), type(value).__name__) in _DECODERS


def _names_images(value: Any) -> bool:
    if type(value) is not types.FunctionType or is_library(value):
        return package_of(value) in _IMAGE_PACKAGES or _is_decoder(value)
    names = code.names_in(value.__code__)
    named = [value.__globals__[x] for x in names if x in value.__globals__]
    packages = {*map(package_of, named), *(x.partition(".")[0] for x in names)}
    return not _IMAGE_PACKAGES.isdisjoint(packages)


def _reached(roots: dict[str, Any]) -> list[Any]:
    return [value for _, value in itertools.islice(generators.reached(roots), _MAX_OBJECTS)]


def holds_decoder(dataset: Any) -> bool:
    """Return whether a dataset seems to hold a Hugging Face table of images."""
    return "datasets" in sys.modules and any(map(_is_decoder, _reached({"dataset": dataset})))


def image_steps(roots: dict[str, Any]) -> list[str]:
    """Guess at a loader's image steps. There are none unless it names an image library."""
    if not any(map(_names_images, reached := _reached(roots))):
        return []
    registry.load()
    tables = [registry.METHODS.get(name, {}) for name in ("forward", "__call__")]
    ops = [table[type(x)] for x in reached for table in tables if type(x) in table]
    return [*dict.fromkeys(["open", *(step for op in ops for step in op.steps)])]


def explain(steps: list[str], decision: Decision) -> Explanation:
    rejection = decision.verdicts.get(NAME, KEPT)
    return explain_fusing(steps, refused(""), rejection, decision.materialised_at)


class _RecordKeeper(Keeper):
    """Counts the draws since the latest image was opened, which may be another image's."""

    def observe(self, steps: Steps) -> None:
        super().observe(steps)
        self.random.clear()


class RecordFiles(Files):
    """Reads each file whole. A proxy may wait long in a buffer, and must not depend on its file."""

    def __init__(self, dataset: Any, cache: RecordCache | None) -> None:
        super().__init__(dataset, cache, None)
        self.keeper = None if cache is None else _RecordKeeper(dataset, cache)

    def recall(self, file: IO[bytes], reader: str) -> Source | None:
        return None

    def recall_by_name(self, name: str, status: os.stat_result, reader: str) -> Source | None:
        return None

    def _with_origin(self, source: Source, status: os.stat_result | None, reader: str) -> Source:
        if self.keeper is not None and self.keeper.is_watching:
            self.keeper.watch(True)
        source.link = None
        return source


class RecordRun:
    """Holds an epoch's lazy run, watches its first samples, and stops it if they gain nothing."""

    def __init__(self, spec: FetchSpec, report: Callable[[ProbeReport], None]) -> None:
        self._spec, self._report = spec, report
        self.files = RecordFiles(spec.dataset, spec.cache)
        self.run = LazyRun(self.files)
        self._watched = 0

    @property
    def may_defer(self) -> bool:
        if (fault := self.run.checks.fault) is not None:
            self.reject(fault, is_fault=True)
        is_rejected = self._spec.decision.rejects(NAME)
        return not is_rejected and not torch_internals.has_modes() and registry.lowerings_hold()

    def reject(self, reason: str, *, is_fault: bool = False) -> None:
        if not self._spec.decision.rejects(NAME):
            self._spec.decision.record(NAME, reason)
            self._report(ProbeReport(strategy=NAME, verdict=reason, is_fault=is_fault))

    @property
    def is_watching(self) -> bool:
        return self._watched < _WATCHED_SAMPLES

    @contextlib.contextmanager
    def watching(self, samples: int) -> Iterator[None]:
        """Note whether reading so many samples defers anything, and where it needs pixels."""
        run, keeper, decision = self.run, self.files.keeper, self._spec.decision
        run.places = set()
        if keeper is not None:
            keeper.watch(True)
        try:
            yield
        finally:
            if keeper is not None:
                keeper.watch(False)
            places, run.places = run.places or set(), None
        if new := places - decision.materialised_at:
            decision.materialised_at |= new
            self._report(ProbeReport(materialised_at=tuple(new)))
        self._watched += samples

    def judge(self) -> None:
        """Stop, after a batch, if the watched samples have deferred nothing."""
        if not self.is_watching and not self.run.steps:
            self.reject("the first samples had no image step that can be fused")

    def collate(self, samples: Any) -> Any:
        """Run the loader's collate function lazily too, so that what it ignores is not computed."""
        return materialise(self.run.enter(self._spec.collate_fn, samples))
