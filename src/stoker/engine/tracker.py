"""Whether persistent workers still have the trainer's dataset. Runs in the trainer."""

from stoker.fetch.spec import Job
from stoker.introspect import exclusion, walk
from stoker.introspect.changes import Fingerprint, Patch


class Tracker:
    def __init__(self, job: Job) -> None:
        self._seen = Fingerprint(job.roots(), exclusion.targets(job.dataset, job.exclude))

    def update(self, job: Job) -> tuple[list[Patch], str | None]:
        """The changes that live workers can follow, and the first that they cannot."""
        before, excluded = self._seen, exclusion.targets(job.dataset, job.exclude)
        self._seen = Fingerprint(job.roots(), excluded, before)
        patches = []
        for path in self._seen.changes(before):
            if (patch := self._seen.patch(path, before)) is None:
                return [], walk.spell(path)
            patches.append(patch)
        return patches, None
