"""The names that older pickles of `stats()` hold."""

from stoker.metrics import Fill, Skip

__all__ = ["Fill", "Skip"]
