"""The worker count under `"auto"`: the fewest that end the waiting. Runs in the trainer."""

import math
from collections import deque
from dataclasses import dataclass

MAX_WORKERS = 128
MAX_READS = 256
"""The highest count, which only workers with threads reach."""
_GROWTH = 4
_HEADROOM = 1.25  # workers beyond the average need, for batches that are slower than average
_WAITING = 0.03  # a smaller share of the trainer's time counts as no waiting
_GAIN = 1.08  # more workers must deliver this much more to stay
_KEPT_PACE = 0.75  # with each worker slower than this, a count in between is tried
_PACE_CHANGE = 1.5
_PERSISTENCE = 3  # readings in a row before a change is believed, since single ones are noisy
_WARM_SECONDS = 0.4  # before workers can lose to the trainer
_RETRY_SECONDS = 10.0  # before the trainer is tried again, doubling each time that it was slower
_DOUBT_SECONDS = 2.0  # before workers are tried again, since they may have lost in a bad moment
_RETRIAL_SECONDS = 1.5  # a trial that depended on the cores may have met a passing burst
_STORAGE_DELAY = 12  # times that, for one that depended on storage, whose limits mostly last
_FORGET_SECONDS = 120.0  # what held the count down may have passed without a sign

_CHEAP_SAMPLE_SECONDS = 1e-3  # anything slower stays out of the trainer
_ISOLATION_SECONDS = 0.2e-3  # saving and restoring the trainer's generators, for each batch
_TRIVIAL_SAMPLE_SECONDS = 10e-6
_TRIVIAL_BATCH_SECONDS = 0.35e-3  # about what sending a batch through a worker costs


@dataclass(frozen=True)
class Reading:
    """The measurements of an interval at one worker count. Times are seconds per batch."""

    seconds: float
    """The interval's length, or 0 for a whole epoch, whose time other readings have counted."""
    step: float
    """The trainer's own work."""
    waiting: float
    """The trainer's time in `next()`."""
    load: float
    """The time from a worker's first read to its finished message."""
    cpu: float
    queued: float
    """The part of `load` spent waiting for a core."""
    transport: float = 0.0
    """The part of `load` that the trainer would be spared."""
    batch_size: float = 1
    steady: bool = True
    """Whether the interval covers many batches for each worker, and not just an epoch's start."""
    room: int = MAX_WORKERS
    """How many workers memory, descriptors and the epoch's length allow."""
    may_inline: bool = False

    @property
    def cycle(self) -> float:
        return self.step + self.waiting

    @property
    def unhindered(self) -> float:
        return max(self.cpu, self.load - self.queued)

    @property
    def computes(self) -> bool:
        return self.cpu > 0.8 * self.unhindered


class Tuner:
    """Chooses the next worker count from each reading. A count of 0 loads in the trainer."""

    def __init__(self, cores: float, count: int | None = None) -> None:
        self._cores = cores
        self.count = max(1, min(round(cores), 4)) if count is None else count
        self.saturated = False
        """Whether more workers were tried and delivered no more."""
        self._rates: dict[int, float] = {}  # batches a second that each tried count can deliver
        self._trial_from = 0
        self._floor, self._ceiling = 1, MAX_READS
        self._paces: dict[int, tuple[float, float]] = {}
        self._since = 0.0
        self._forget_after, self._retrial_seconds = _FORGET_SECONDS, _RETRIAL_SECONDS
        self._spare = self._grace = 0
        self._left: tuple[int, float] = (max(1, self.count), math.inf)  # workers, and their cycle
        self._odd_paces = self._strikes = 0
        self._struck_seconds = 0.0
        self._cycles: deque[float] = deque(maxlen=_PERSISTENCE)
        self._worker_seconds = 0.0
        self._inline_ban, self._next_ban = 0.0, _RETRY_SECONDS
        self._inline_seconds, self._doubt_after = 0.0, _DOUBT_SECONDS

    def observe(self, reading: Reading) -> int:
        self._notice_pace(reading)
        self._inline_ban -= reading.seconds
        if self.count and reading.steady:
            self._cycles.append(reading.cycle)
            self._worker_seconds += reading.seconds
        if self.count == 0:
            self.count = self._in_trainer(reading)
        elif not self.enter_trainer(reading):
            self.count = max(1, min(self._with_workers(reading), reading.room))
        return self.count

    def enter_trainer(self, reading: Reading) -> bool:
        """Move loading to the trainer if this reading shows a gain, and return whether it did."""
        cycle = min([reading.cycle, *self._cycles]) if reading.seconds else reading.cycle
        # Workers that have just started are slower than they will be.
        warm = len(self._cycles) == _PERSISTENCE and self._worker_seconds > _WARM_SECONDS
        proven = warm or not reading.seconds
        if not self._suits_trainer(reading, cycle if proven else 0.0):
            return False
        self._left, self._trial_from, self.count = (self.count, cycle), 0, 0
        self._strikes, self._struck_seconds, self._inline_seconds = 0, 0.0, 0.0
        return True

    def leave_trainer(self) -> int:
        self._inline_ban, self._next_ban = self._next_ban, 2 * self._next_ban
        return self._back_to_workers()

    def _back_to_workers(self) -> int:
        self.count = self._left[0]
        self._cycles.clear()
        self._worker_seconds = 0.0
        return self.count

    def _notice_pace(self, reading: Reading) -> None:
        """Forget the rates of tried counts when the work has changed, or much time has passed."""
        self._since += reading.seconds
        pace = reading.unhindered, max(reading.step, reading.unhindered / max(1, self.count) / 2)
        before = self._paces.setdefault(self.count, pace)
        changed = any(
            max(now, then) > _PACE_CHANGE * min(now, then)
            for now, then in zip(pace, before, strict=True)
        )
        self._odd_paces = self._odd_paces + 1 if changed else 0
        if self._odd_paces >= _PERSISTENCE or self._since > self._forget_after:
            self._paces, self._rates, self._since = {self.count: pace}, {}, 0.0
            self._floor, self._ceiling, self._trial_from = 1, MAX_READS, 0
            self.saturated, self._odd_paces, self._forget_after = False, 0, _FORGET_SECONDS

    def _is_trivial(self, reading: Reading, cost: float, slack: float = 1.0) -> bool:
        allowed = min(1e-3, _TRIVIAL_SAMPLE_SECONDS * reading.batch_size)
        return cost < slack * max(_TRIVIAL_BATCH_SECONDS, allowed, reading.step * _WAITING / 2)

    def _suits_trainer(self, reading: Reading, cycle: float) -> bool:
        cost = reading.unhindered * (1 - reading.transport / reading.load)
        cheap = cost < _CHEAP_SAMPLE_SECONDS * reading.batch_size
        if not reading.may_inline or not cheap:
            return False
        saves = _GAIN * (cost + _ISOLATION_SECONDS) < cycle - reading.step
        quicker = saves and reading.computes and self._inline_ban <= 0
        return quicker or self._is_trivial(reading, cost)

    def _in_trainer(self, reading: Reading) -> int:
        slower = reading.cycle > _GAIN * self._left[1]
        costly = reading.unhindered > 2 * _CHEAP_SAMPLE_SECONDS * reading.batch_size
        trivial = self._is_trivial(reading, reading.unhindered, slack=2.5)
        if trivial or not (slower or costly):
            self._strikes, self._struck_seconds = 0, 0.0
            self._inline_seconds += reading.seconds
            if trivial or self._cores < 2 or self._inline_seconds < self._doubt_after:
                return 0
            self._doubt_after *= 4
            return self._back_to_workers()
        # The first batches in the trainer pay for fresh memory, so one bad reading is no proof.
        self._strikes += 1
        self._struck_seconds += reading.seconds
        proven = self._strikes > _PERSISTENCE or self._struck_seconds > 0.5
        return self.leave_trainer() if proven else 0

    def _filling(self, reading: Reading) -> int:
        """Return the count that keeps the cores busy."""
        if reading.computes:
            return max(1, round(self._cores))
        # At the mean, a core idles whenever several workers happen to wait on I/O together.
        mean = self._cores / max(reading.cpu / reading.unhindered, 1e-3)
        return math.ceil(mean + math.sqrt(mean) / 2)

    def _with_workers(self, reading: Reading) -> int:
        count = self.count
        waits = reading.waiting > _WAITING * reading.cycle
        self._rates[count] = count / reading.load
        if self._trial_from:
            return self._on_trial(reading, waits)
        needed = math.ceil(_HEADROOM * reading.unhindered / max(reading.step, 1e-6))
        cores_allow = self._filling(reading)
        limit = min(cores_allow, self._ceiling, reading.room)
        if waits and count < limit and (needed > count or reading.steady):
            self._trial_from, self._spare, self._grace = count, 0, 0
            if needed <= count:
                self._floor = count + 1
            return min(limit, max(needed, count + 1), _GROWTH * count)
        enough = min(cores_allow if reading.computes else math.ceil(_HEADROOM * cores_allow), count)
        if not waits:
            enough = min(enough, max(needed, self._floor))
        self._spare = self._spare + 1 if enough < count else 0
        return enough if self._spare > 1 else count

    def _on_trial(self, reading: Reading, waits: bool) -> int:
        count, before = self.count, self._trial_from
        crowded = reading.queued > 0.2 * reading.load
        sluggish = self._rates[count] / count < _KEPT_PACE * self._rates[before] / before
        if sluggish and reading.computes and not crowded and self._grace < _PERSISTENCE:
            self._grace += 1  # new workers pay for page faults first
            return count
        verdict = self._judge(waits)
        if crowded or verdict < count:
            delay = self._retrial_seconds * (1 if crowded or reading.computes else _STORAGE_DELAY)
            self._since, self._forget_after = 0.0, min(_FORGET_SECONDS, delay)
            self._retrial_seconds = min(_FORGET_SECONDS, 4 * self._retrial_seconds)
        return verdict

    def _judge(self, waits: bool) -> int:
        """Keep the count on trial only if fewer workers cannot deliver as much."""
        count, before, rates = self.count, self._trial_from, self._rates
        self._trial_from = 0
        gain = min(_GAIN, 1 + abs(count / before - 1) / 2)
        fewest = min(n for n, rate in rates.items() if rate * gain >= max(rates.values()))
        if count > before:
            # If each worker were as quick as before, this many would give the new rate.
            knee = math.ceil(before * rates[count] / rates[before])
            if fewest == count and (knee >= _KEPT_PACE * count or not waits):
                return count
            if fewest == count and knee not in rates:
                self._trial_from = count
                return knee
        self._ceiling, self._floor, self.saturated = fewest, 1, True
        return fewest
