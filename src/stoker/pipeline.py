"""Builds the pipeline. It is the only chooser of fast paths. Runs wherever the loading does."""

from stoker.compiler import gather, stock
from stoker.compiler.effects.analysis import is_stateless
from stoker.fetch.concurrency import ConcurrentPipeline
from stoker.fetch.getitems import GetitemsPipeline
from stoker.fetch.interface import Traits
from stoker.fetch.map_style import MapPipeline
from stoker.fetch.progress import Progress
from stoker.fetch.seeding import PieceSeeder
from stoker.fetch.spec import FetchSpec
from stoker.metrics import Meter

is_vectorized = gather.can_gather
private_copy = stock.private_copy


def build_pipeline(
    spec: FetchSpec, base_seed: int, progress: Progress, meter: Meter
) -> MapPipeline:
    """For one epoch of a map-style dataset, after `worker_init_fn`. A stream has no fast path."""
    if is_vectorized(spec):
        return gather.GatherPipeline(spec, progress, meter)
    kind: type[MapPipeline] = MapPipeline
    if spec.reads_whole:
        kind = GetitemsPipeline
    elif spec.is_async or spec.threads > 1:
        kind = ConcurrentPipeline
    return kind(spec, PieceSeeder(spec, base_seed) if spec.dynamic else None, progress, meter)


def traits_of(spec: FetchSpec) -> Traits:
    """Those of the pipeline that would be built now. Only the dynamic schedule needs proofs."""
    traits = gather.TRAITS if is_vectorized(spec) else Traits()
    if spec.dynamic and stock.looks_provable(spec):
        traits = traits._replace(needs_worker=False)
    if spec.splits and traits.stateless is None:
        traits = traits._replace(stateless=is_stateless(spec.dataset) or None)
    return traits
