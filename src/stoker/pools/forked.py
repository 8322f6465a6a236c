"""A launcher forked from the trainer: a snapshot of it, at the price of one fork."""

import functools
import os

from stoker import forks
from stoker.fetch.job import Job
from stoker.pools import launcher, offsets, signals, startup
from stoker.pools.session import Session
from stoker.transport.channel import Channel, socket_pair


def open_session(job: Job, owner: object) -> Session:
    # The workers of a stream may be dividing one handle between them, and would each read it all.
    files = [] if job.stream else offsets.record()
    trainer = os.getpid()
    ours, theirs = socket_pair()

    def adopt_job() -> Job:
        offsets.reopen(files)
        return job

    def prepare(process: launcher.Launcher) -> None:
        work = functools.partial(startup.run_worker, adopt_job, trainer, os.getpid())
        process.crews.append(launcher.Crew(Channel(theirs), work))

    forks.flush_output()
    with signals.held(), forks.keeping(theirs):
        if (pid := os.fork()) == 0:
            launcher.serve(trainer, prepare)
        theirs.close()
        return Session(Channel(ours), owner, child=pid)
