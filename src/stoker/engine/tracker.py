"""Whether persistent workers still have the trainer's dataset. Runs in the trainer."""

from stoker.fetch.spec import FetchSpec
from stoker.introspect import exclusion, walk
from stoker.introspect.changes import Fingerprint, Patch


class ChangeDetector:
    def __init__(self, spec: FetchSpec) -> None:
        self._seen = Fingerprint(spec.roots(), exclusion.targets(spec.dataset, spec.exclude))

    def update(self, spec: FetchSpec) -> tuple[list[Patch], str | None]:
        """The changes that live workers can follow, and the first that they cannot."""
        before, excluded = self._seen, exclusion.targets(spec.dataset, spec.exclude)
        self._seen = Fingerprint(spec.roots(), excluded, before)
        patches = []
        for path in self._seen.changes(before):
            if (patch := self._seen.patch(path, before)) is None:
                return [], walk.spell(path)
            patches.append(patch)
        return patches, None
