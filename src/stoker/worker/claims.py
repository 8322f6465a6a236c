"""Settling who loads each piece of a batch, on its owner's status page. Trainer and workers.

The owner writes how far it has begun and then reads what is taken. The trainer writes what it takes
and then reads how far the owner has begun. So at least one sees the other, and no piece is loaded
twice. If both step back, the trainer hands the piece to the owner again.
"""

from stoker.fetch.progress import CLAIMS, SLOTS, Progress
from stoker.system.locks import fence


class Claims:
    def __init__(self, progress: Progress, epoch: int, batch: int) -> None:
        self._progress = progress
        self._begun = CLAIMS + 2 * (batch % SLOTS)
        self._taken = self._begun + 1
        self._tag = ((epoch & 0xFFFF) << 40 | batch) << 4  # tells a slot's present use from others

    def _read(self, place: int, default: int) -> int:
        value = self._progress[place]
        return value & 15 if value & ~15 == self._tag else default

    def begin(self, piece: int) -> bool:
        """Claim a piece for the owner, and return whether the trainer has left it free."""
        self._progress[self._begun] = self._tag | piece + 1
        fence()
        return piece < self._read(self._taken, 15)

    def begun(self) -> int:
        return self._read(self._begun, 0)

    def take_from(self, piece: int) -> bool:
        """Claim this piece and later ones for thieves, and return whether none was begun."""
        self._progress[self._taken] = self._tag | piece
        fence()
        return self.begun() <= piece
