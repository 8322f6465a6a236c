"""Copying big blocks into shared buffers without going through the cache. Runs in a worker.

An ordinary store first reads its line from memory, and pushes out the sample that is being copied.
A streaming store does neither, and takes about half the time. The C library streams only blocks far
bigger than a sample, and NumPy and torch never do, so the loop is here as machine code. Wherever it
cannot be used, the copy is `memmove`.
"""

import ctypes
import functools
import mmap
import platform
import sys
from collections.abc import Callable

from stoker.system.memory import MAP_FAILED, libc

LEAST_BYTES = 128 << 10
"""A smaller block is not worth a call of its own."""
UNCACHED_BYTES = 1 << 20
"""A buffer this big has left the core's cache by the time that it is written again."""

_LINE = 64

# (target, source, size) arrive in rdi, rsi and rdx. The target and the size are whole lines. Every
# x86-64 processor has these instructions, and a test assembles the right column.
LISTING = (
    ("f30f1efa", "endbr64"),
    ("0f1006", "line: movups xmm0, [rsi]"),
    ("0f104e10", "movups xmm1, [rsi + 16]"),
    ("0f105620", "movups xmm2, [rsi + 32]"),
    ("0f105e30", "movups xmm3, [rsi + 48]"),
    ("0f2b07", "movntps [rdi], xmm0"),
    ("0f2b4f10", "movntps [rdi + 16], xmm1"),
    ("0f2b5720", "movntps [rdi + 32], xmm2"),
    ("0f2b5f30", "movntps [rdi + 48], xmm3"),
    ("4883c640", "add rsi, 64"),
    ("4883c740", "add rdi, 64"),
    ("4883ea40", "sub rdx, 64"),
    ("75d4", "jnz line"),
    ("0faef8", "sfence"),  # streaming stores are unordered, and the message must not pass them
    ("c3", "ret"),
)
_Loop = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)


@functools.cache
def _streaming_loop() -> Callable[[int, int, int], None] | None:
    if sys.platform != "linux" or platform.machine() != "x86_64" or sys.maxsize < 1 << 32:
        return None
    code = bytes.fromhex("".join(digits for digits, _ in LISTING))
    private = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    page = libc().mmap(None, len(code), mmap.PROT_READ | mmap.PROT_WRITE, private, -1, 0)
    if page == MAP_FAILED:
        return None
    ctypes.memmove(page, code, len(code))
    # Never writable and executable at once. A system that forbids even this says so here.
    if libc().mprotect(page, len(code), mmap.PROT_READ | mmap.PROT_EXEC):
        libc().munmap(page, len(code))
        return None
    return _Loop(page)


def copy_out(target: int, source: int, size: int, buffer_size: int) -> None:
    """Copy between addresses that do not overlap, into a buffer of `buffer_size` bytes."""
    if size < LEAST_BYTES or buffer_size < UNCACHED_BYTES or (loop := _streaming_loop()) is None:
        ctypes.memmove(target, source, size)
        return
    head = -target % _LINE
    end = size - (size - head) % _LINE
    if head:
        ctypes.memmove(target, source, head)
    loop(target + head, source + head, end - head)
    if end < size:
        ctypes.memmove(target + end, source + end, size - end)
