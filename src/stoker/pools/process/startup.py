"""Prepares a new process to be a worker, up to its first message. Runs in the worker."""

from collections.abc import Callable

import torch

from stoker.fetch.progress import BATCH, NOTHING, STOP, Progress, Stopped
from stoker.fetch.spec import FetchSpec
from stoker.pools.process.control import Start
from stoker.pools.process.status_page import StatusPage
from stoker.system import forks, host, processes, signals, termination
from stoker.transport.channel import Channel
from stoker.worker.loop import Worker


def run_worker(
    adopt_spec: Callable[[], FetchSpec], trainer: int, launcher: int, start: Start
) -> None:
    status_page = StatusPage(start.status_page)

    def set_signals() -> None:
        signals.set_for_worker(lambda: status_page.progress[STOP], trainer)

    def adopt_and_settle() -> FetchSpec:
        spec = adopt_spec()
        # As under torch, these come after the script's top level, and override what it has set.
        set_signals()
        torch.set_num_threads(1)
        return spec

    try:
        try:
            set_signals()
            processes.die_with(launcher)
            StatusPage.record_crashes(start.status_page)
            host.keep_big_blocks()
            host.yield_to_waker()
            serve(adopt_and_settle, Channel(start.channel), status_page.progress)
        finally:
            # Until this is done, the handler can raise, so it is inside the outer `try`.
            termination.obey_sigterm()
    except termination.Terminated:
        forks.flush_output()
        termination.die_of_sigterm()
    except Stopped:
        status_page.progress[BATCH] = NOTHING


def serve(adopt_spec: Callable[[], FetchSpec], channel: Channel, progress: Progress) -> None:
    while not (messages := channel.receive()):
        if channel.ended:
            return
        channel.wait(None)
    setup, *rest = messages
    Worker(setup, channel, progress).run(adopt_spec, rest)
