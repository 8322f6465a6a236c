"""From a fresh process to a worker that is ready for its first message. Runs in the worker."""

import contextlib
import functools
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable

import torch

from stoker.fetch.progress import Progress, Stopped
from stoker.fetch.spec import Job
from stoker.pools.process.control import Start
from stoker.pools.process.heap import keep_big_blocks
from stoker.pools.process.status_page import Board
from stoker.system import forks, signals
from stoker.system.memory import libc
from stoker.transport.channel import Channel
from stoker.worker.loop import Worker
from stoker.worker.stealing import SharingWorker

_PR_SET_PDEATHSIG = 1


def run_worker(adopt_job: Callable[[], Job], trainer: int, launcher: int, start: Start) -> None:
    board = Board(start.board)
    try:
        try:
            signals.set_for_worker(board.progress, trainer)
            die_with(launcher)
            Board.record_crashes(start.board)
            # Before any tensor operation: the parent's OpenMP threads do not exist here.
            torch.set_num_threads(1)
            keep_big_blocks()
            _yield_to_trainer()
            serve(adopt_job, Channel(start.channel), board.progress)
        finally:
            # Until this is done, the handler can raise, so it is inside the outer `try`.
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
    except signals.Terminated:
        forks.flush_output()
        signals.die_of_sigterm()
    except Stopped:
        pass


def serve(adopt_job: Callable[[], Job], channel: Channel, progress: Progress) -> None:
    while not (messages := channel.receive()):
        if channel.ended:
            return
        channel.wait(None)
    setup, *rest = messages
    worker = (SharingWorker if setup.dynamic else Worker)(setup, channel, progress)
    worker.take(rest)
    worker.prepare(adopt_job)
    worker.run()


@functools.cache
def die_with(launcher: int) -> None:
    """The launcher starts workers from its main thread, so the parent-death signal is apt."""
    if sys.platform == "linux":
        libc().prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
        if os.getppid() != launcher:
            raise Stopped
    elif (parent := multiprocessing.parent_process()) is not None:
        threading.Thread(target=lambda: (parent.join(), os._exit(1)), daemon=True).start()


def _yield_to_trainer() -> None:
    """A batch process has the same share of a core, but does not preempt whoever wakes it."""
    with contextlib.suppress(AttributeError, OSError):
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
