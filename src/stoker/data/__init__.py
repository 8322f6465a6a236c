"""Helpers for data that is too big or too slow. Each works under torch's own loader too."""
