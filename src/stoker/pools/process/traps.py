"""The usual reasons why a local worker is stuck. Runs in the trainer."""

import linecache
import re

import torch

from stoker.fetch import overlapping
from stoker.pools.process.session import Session
from stoker.system import processes


def likely_causes(session: Session, pid: int, stack: str) -> list[str]:
    found = []
    if processes.is_stopped(pid):
        found.append("The worker was stopped by a signal or a debugger; SIGCONT resumes it.")
    frames = re.findall(r'File "(.*)", line (\d+) in (.*)', stack.rpartition("Current thread")[2])
    source = " ".join(f"{name} {linecache.getline(file, int(n))}" for file, n, name in frames[:1])
    awaiting_readers = (overlapping.__file__, "_read_together")
    if awaiting_readers in [(file, name) for file, _, name in frames]:
        found.append("The worker waits for its reading threads, whose stacks show the stuck read.")
    elif session.fork_seconds and re.search("lock|acquire|mutex", source, re.IGNORECASE):
        holders = ", ".join(session.threads_at_fork) or "the trainer itself"
        found.append(
            f"It seems to wait for a lock. A lock held at the fork (by {holders}) stays held in "
            "the worker for ever. Make the lock in each worker, or pass "
            "multiprocessing_context='forkserver'."
        )
    if session.fork_seconds and torch.cuda.is_initialized() and "cuda" in source.lower():
        found.append(
            "It seems to use CUDA, which cannot work after a fork. Keep the dataset on the CPU, "
            "or pass multiprocessing_context='spawn'."
        )
    return found
