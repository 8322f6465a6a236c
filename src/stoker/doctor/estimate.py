"""Works out what a run would take under each setting, from measurements. No side effects."""

from dataclasses import dataclass, field
from typing import NamedTuple

from stoker.doctor.measuring import EpochCost, Measurement

TORCH, SWAP, CACHE, AUTO = SETTINGS = "torch", "swap", "cache", "auto"
"""The settings, from the smallest edit to the biggest."""
WORTH_AN_EDIT = 1.1
"""A smaller gain is within the noise of a short measurement."""
RUN_EPOCHS = 10
"""The length of the run for which a setting is chosen."""
PROMISED_EPOCHS = 1, 3, RUN_EPOCHS, 100
"""The lengths of run for which the gain is reported."""
_UNKNOWN_BATCHES = 1000


class StepCost(NamedTuple):
    """The seconds that the loop spends on one batch, by the clock and on all cores."""

    seconds: float = 0.0
    cpu: float = 0.0

    def times(self, factor: float) -> "StepCost":
        return StepCost(self.seconds * factor, self.cpu * factor)


@dataclass
class LoaderResults:
    """A loader's measurements, by setting."""

    step: StepCost
    cores: float
    batch_size: int
    length: int | None
    """The batches in an epoch, if the loader can tell."""
    dataset_size: int | None
    current: str = TORCH
    """The setting that the script has."""
    measured: dict[str, Measurement] = field(default_factory=dict)
    equal: dict[str, bool | None] = field(default_factory=dict)
    """Whether a setting's batches are torch's, or None if two runs of torch differ too."""
    passes: int = 1
    """How often the script reads the loader in one epoch of training."""

    @property
    def has_known_length(self) -> bool:
        return bool(self.length) or any(x.is_whole for x in self.measured.values())

    @property
    def batches(self) -> int:
        whole = (x.batches for x in self.measured.values() if x.is_whole)
        return next(whole, self.length or _UNKNOWN_BATCHES)

    def nearest(self, setting: str) -> str:
        """Return the setting, or the nearest smaller one that applies to this loader."""
        tried = [x for x in SETTINGS[: SETTINGS.index(setting) + 1] if x in self.measured]
        return max([self.current, *tried], key=SETTINGS.index)

    def cache_bytes(self, setting: str) -> tuple[float, float]:
        """Return the size of the cache after an epoch, and the share of the samples in it."""
        found = self.measured[setting]
        if found.cache is None or not found.cache.hits:
            return 0.0, 1.0
        if found.is_whole:  # its later epochs had the hits that a real run has
            return found.cache.memory, 1.0
        if not (self.length or self.dataset_size):
            return found.cache.max_memory, 0.0  # a stream may never repeat itself
        samples = self.dataset_size or self.batches * self.batch_size
        needed = found.cache.memory * samples / (found.batches * self.batch_size)
        size = min(needed, found.cache.max_memory)
        return size, size / needed if needed else 0.0

    def memory(self, setting: str) -> float:
        """Return the memory that a setting needs besides its cache.

        A trial subtracts the whole cache, though its processes may not have touched all of it. So
        the figure with no cache is a floor, scaled down where there are fewer workers.
        """
        found, plain = self.measured[setting], self.measured.get(SWAP)
        if plain is None or found.cache is None or not found.cache.memory:
            return found.memory
        share = min(1.0, (1 + found.workers) / (1 + plain.workers))
        return max(found.memory, share * plain.memory)

    def seconds(self, cost: EpochCost, step: StepCost) -> float:
        """Return an epoch's time. The loader, the trainer or the cores set the pace."""
        shared = (cost.cpu + step.cpu) / self.cores
        each = max(cost.batch, cost.in_trainer + step.seconds, shared)
        return cost.start + each * (self.batches - 1) + step.seconds

    def epochs(self, setting: str, step: StepCost | None = None) -> tuple[float, float]:
        """Return the seconds of a first and of a later epoch."""
        found, step = self.measured[setting], self.step if step is None else step
        first, later = self.seconds(found.first, step), self.seconds(found.later, step)
        if setting == TORCH:  # its first epoch warmed the disk's cache for all the others
            return later, later
        share = self.cache_bytes(setting)[1]
        return first, share * later + (1 - share) * first

    @property
    def waiting_share(self) -> float:
        """The share of an epoch that the loop now spends outside its step."""
        return 1 - self.step.seconds * self.batches / self.epochs(self.current)[1]


def run_seconds(loaders: list[LoaderResults], setting: str, epochs: int) -> float:
    """Return the time of so many epochs, each with its passes over every loader of known length."""
    counted = [loaders[0], *(x for x in loaders[1:] if x.has_known_length)]
    costs = [(*x.epochs(x.nearest(setting)), x.passes * epochs) for x in counted]
    return sum(first + later * (passes - 1) for first, later, passes in costs)


def gain(loaders: list[LoaderResults], setting: str, epochs: int, setup: float = 0.0) -> float:
    before, after = (setup + run_seconds(loaders, x, epochs) for x in (TORCH, setting))
    return before / after


def choose(loaders: list[LoaderResults], *, keeps_batches: bool) -> str | None:
    """Return the smallest edit that no bigger one clearly beats, or None if none is worth it."""
    best, best_gain = None, 1.0
    for setting in SWAP, CACHE, AUTO:
        differs = any(x.equal.get(x.nearest(setting)) is False for x in loaders)
        # "auto" has other draws, so only batches that were seen to be equal count as such.
        differs |= setting == AUTO and any(x.equal.get(AUTO, True) is None for x in loaders)
        if differs and (keeps_batches or setting != AUTO):
            continue
        if (found := gain(loaders, setting, RUN_EPOCHS)) >= WORTH_AN_EDIT * best_gain:
            best, best_gain = setting, found
    return best
