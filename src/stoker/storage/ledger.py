"""Which records the cache of files may make, judged by what became of earlier ones. Any process.

A *site* is a place in the dataset's code that records come from. A *slot* is something that can
have only one useful value, such as the contents of the second file that sample 7 reads. A second
value in a slot shows that the record for the first was made in vain. A site where that keeps
happening is closed, and its records are dropped. The ledger steers only what is kept, never data.
"""

import struct
from collections.abc import Iterator

import xxhash

from stoker.storage.home import Home

_SITE = struct.Struct("=Q")
_HITS, _WASTED, _CLOSED = range(3)
_TALLY = bytes(24)
_MIN_WASTED = 8
_WASTED_PER_HIT = 4


def _key(text: str) -> int:
    return xxhash.xxh3_128_intdigest(text.encode(errors="surrogatepass"))


def _digest(text: str) -> bytes:
    return xxhash.xxh3_64_digest(text.encode(errors="surrogatepass"))


class Ledger:
    """The sites and slots, as records in a store that all workers and ranks share."""

    def __init__(self, home: Home) -> None:
        self._home = home

    def _put(self, key: int, data: bytes) -> bool:
        store = self._home.store
        return key in store or store.put(key, [data], store.clears)

    def _add(self, site: str, field: int, count: int = 1) -> list[int]:
        store, key = self._home.store, _key(f"site {site}")
        if (words := store.words_of(key)) is None and count and self._put(key, _TALLY):
            words = store.words_of(key)
        if words is None:
            return [0, 0, 0]
        if count:
            words[field] += count
        return words.tolist()

    def is_closed(self, site: str) -> bool:
        return bool(self._add(site, _CLOSED, 0)[_CLOSED])

    def close_site(self, site: str) -> bool:
        """Close a site, and return whether it was open."""
        return self._add(site, _CLOSED)[_CLOSED] == 1

    def count_hits(self, site: str, count: int) -> None:
        self._add(site, _HITS, count)

    def count_waste(self, site: str) -> bool:
        """Count a record that was made in vain, and return whether the site should be closed."""
        hits, wasted, _ = self._add(site, _WASTED)
        return wasted >= _MIN_WASTED and wasted > _WASTED_PER_HIT * hits

    def differs(self, slot: str, value: str) -> bool:
        """Return whether the slot holds another value."""
        found = self._home.store.get(_key(f"slot {slot}"), is_aligned=False)
        return found is not None and found != _digest(f"value {value}")

    def fill(self, slot: str, value: str) -> bool:
        """Put a value in a slot that is empty. Return False if the ledger is full."""
        return self._put(_key(f"slot {slot}"), _digest(f"value {value}"))

    def note(self, record: int, sites: list[str]) -> bool:
        """Remember where a record comes from. Return False if the ledger is full."""
        return self._put(record, b"".join(map(_digest, sites)))

    def records_of(self, site: str) -> Iterator[int]:
        store, wanted = self._home.store, _SITE.unpack(_digest(site))[0]
        return (key for key in store.keys() if wanted in (store.words_of(key) or ()))  # noqa: SIM118
