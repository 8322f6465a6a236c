"""Where a loading process is, in a few integers that another process can read. Any process."""

from collections.abc import MutableSequence

Progress = MutableSequence[int]

STOP = 0
"""Set by the trainer: leave before the next sample."""
BATCH = 1
"""The number of the batch in hand, or `NOTHING`."""
POSITION = 2
"""The place in that batch of the sample being read, or one of the stages below."""
THREADS = 3
"""Set by the trainer: how many samples may be read at once, where that is proved safe."""
CLAIMS = 4
"""The first of two fields for each of `SLOTS` batches: see `worker/claims.py`."""
SLOTS = 64
FIELDS = CLAIMS + 2 * SLOTS

NOTHING = -1
WHOLE_BATCH = -2
COLLATING = -3
SENDING = -4
STARTING = -5
UNKNOWN = -6
"""Only in the trainer's copy for a remote worker that is out of reach."""


class Stopped(BaseException):
    """The trainer wants no more. Not an `Exception`, so that the user's handlers let it pass."""


def unwatched() -> Progress:
    return [0] * FIELDS
