"""`on_error="skip"`: recording what was left out, and filling an emptied batch. In the trainer."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from stoker.engine.context import LoaderContext
from stoker.engine.sampling.epoch import EpochRun
from stoker.fetch.interface import Skips
from stoker.fetch.spec import FetchSpec
from stoker.metrics import Fill, Skip, plain_index

_MIN_SAMPLES = 100


class SkipLog:
    """Records one epoch's skipped samples, and chooses substitutes for an emptied batch."""

    def __init__(self, spec: FetchSpec, run: EpochRun, context: LoaderContext) -> None:
        self._spec, self._run, self._context = spec, run, context
        self._seen = self._failed = 0
        self._last_error = ""
        self._candidates: dict[int, Iterator[list[Any]]] = {}

    def _listed(self, indices: Any) -> list[Any]:
        return list(indices) if self._spec.batched else [indices]

    def _record(self, number: int, indices: list[Any], skips: Skips) -> None:
        metrics = self._context.metrics
        if number not in self._candidates:  # substitutes are counted in their own batches
            self._seen += len(indices)
            self._failed += len(skips)
            for position, error in skips:
                skip = Skip(plain_index(indices[position]), error)
                metrics.record_skip(skip)
                self._context.notices.add(
                    f"Skipped the sample at index {skip.index!r}: {error}. "
                    "loader.stats().skipped lists every such sample.",
                    once=f"skip {len(str(len(metrics.skipped)))}",  # the 1st, the 10th, the 100th
                )
        self._last_error = skips[-1][1] if skips else self._last_error

    def check(self) -> None:
        if self._seen >= _MIN_SAMPLES and 2 * self._failed > self._seen:
            raise RuntimeError(
                f"{self._failed} of this epoch's first {self._seen} samples failed, which is more "
                f"than half, so the dataset itself seems broken. The last error: {self._last_error}"
                ". loader.stats().skipped has the others, and on_error='raise' gives a traceback."
            )

    def loaded(self, number: int, indices: Any, skips: Skips) -> None:
        """Record the delivery of a batch that has at least one good sample."""
        listed = self._listed(indices)
        self._record(number, listed, skips)
        bad = {position for position, _ in skips}
        good = [index for position, index in enumerate(listed) if position not in bad]
        gaps = len(skips) if self._spec.drop_last else 0
        fillers = list(itertools.islice(itertools.cycle(good), gaps))
        if self._candidates.pop(number, None) is not None:
            fillers = good + fillers
        else:
            self._run.donor = good
        if fillers:
            self._context.metrics.record_fill(Fill(number, list(map(plain_index, fillers))))

    def substitutes(self, number: int, indices: Any, skips: Skips, drawn: Iterable[Any]) -> Any:
        """Return the indices to load in place of an emptied batch.

        The substitutes are the good indices of the previous batch, or else those of later batches.
        Only the sampler's own are used, since others may belong to a validation split.
        """
        listed = self._listed(indices)
        self._record(number, listed, skips)
        self.check()
        if number not in self._candidates:
            later = map(self._listed, itertools.chain(list(drawn), self._run.queue.peek()))
            self._candidates[number] = itertools.chain(filter(None, [self._run.donor]), later)
            self._tried = 0
        self._tried += len(listed)
        donor = next(self._candidates[number], None)
        if donor is None or self._tried > max(_MIN_SAMPLES, self._seen) + 2 * len(listed):
            del self._candidates[number]
            raise RuntimeError(
                f"Every sample of batch {number} failed, and so did all that could replace "
                f"them. The last error: {self._last_error}. on_error='raise' gives a traceback."
            )
        chosen = list(itertools.islice(itertools.cycle(donor), len(listed)))
        return chosen if self._spec.batched else chosen[0]
