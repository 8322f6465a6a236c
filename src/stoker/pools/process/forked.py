"""A launcher forked from the trainer, which gives a snapshot of it for the cost of one fork."""

import functools
import os
import sys
import threading
import time
from collections.abc import Callable

import torch

from stoker.fetch import native_threads
from stoker.fetch.spec import FetchSpec
from stoker.introspect import exclusion
from stoker.pools.process import launcher, startup
from stoker.pools.process.session import Session
from stoker.system import forks, offsets, signals
from stoker.system.connections import connected_pair
from stoker.system.processes import explaining_refusal, fork
from stoker.transport.channel import Channel

if sys.platform != "win32":
    import multiprocessing.popen_fork  # noqa: F401  (or every launcher would import it anew)


def open_session(spec: FetchSpec, owner: object) -> Session:
    # A stream's workers may rely on a shared offset to divide a file between them. With private
    # offsets, each would read the whole file.
    files = [] if spec.stream else offsets.record()
    excluded = exclusion.targets(spec.dataset, spec.exclude)
    if spec.dynamic:
        native_threads.libraries()  # find them once here, rather than in each worker

    def adopt_spec() -> FetchSpec:
        offsets.reopen(files)
        exclusion.replace(excluded)
        return spec

    return fork_launcher(adopt_spec, owner, one_thread=spec.dynamic)


def fork_launcher(
    adopt_spec: Callable[[], FetchSpec], owner: object, *, one_thread: bool = False
) -> Session:
    """Fork a launcher whose workers each call `adopt_spec` to get their spec."""
    trainer = os.getpid()
    ours, theirs = connected_pair()

    def adopt_in_fork() -> FetchSpec:
        torch.set_num_threads(1)  # before any tensor operation: OpenMP's threads do not exist here
        return adopt_spec()

    def prepare(process: launcher.Launcher) -> None:
        if one_thread:
            native_threads.limit_libraries()
        work = functools.partial(startup.run_worker, adopt_in_fork, trainer, os.getpid())
        process.groups.append(launcher.ForkingGroup(Channel(theirs), work=work))

    forks.flush_output()
    threads = [one.name for one in threading.enumerate() if one is not threading.current_thread()]
    started = time.monotonic()
    session = None
    try:
        with explaining_refusal(), signals.uninterrupted(), signals.held(), forks.keeping(theirs):
            pid = fork(lambda: launcher.serve(trainer, prepare))
            session = Session(Channel(ours), owner, child=pid)
    except BaseException:
        theirs.close()
        ours.close()
        if session is not None:
            session.stop()
            session.finish(wait=True)
        raise
    theirs.close()
    session.threads_at_fork = threads
    session.fork_seconds = time.monotonic() - started
    return session
