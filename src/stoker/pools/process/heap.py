"""Tuning the heap, since page faults cost more than most of what is done with the pages."""

import os

import numpy as np

from stoker.system.memory import HUGE_PAGE, collapse, libc, regions

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_MOST_BYTES = 512 << 20


def keep_big_blocks() -> None:
    """For a worker. glibc hands big blocks back, and fresh pages cost more than filling them."""
    tuned = "GLIBC_TUNABLES", "MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_"
    if hasattr(libc(), "mallopt") and not any(name in os.environ for name in tuned):
        libc().mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        libc().mallopt(_M_TRIM_THRESHOLD, 256 << 20)


def expect_big_blocks() -> None:
    """For the trainer, whose settings are the user's.

    Once glibc has seen a block this big freed, it keeps smaller ones instead of handing them back.
    """
    np.empty(31 << 20, np.uint8)


def use_huge_pages() -> None:
    """For the clean launcher. A fork and an exit visit every page, so fewer pages are quicker.

    A write still copies only one small page.
    """
    for start, end, access, is_file, name in regions():
        is_heap = access == "rw-p" and not is_file and name in ("", "[heap]")
        if is_heap and HUGE_PAGE <= end - start <= _MOST_BYTES:
            collapse(start, end - start)
