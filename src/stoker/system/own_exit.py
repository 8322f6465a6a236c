"""A forked process that chooses how it exits. Runs in the fork server.

multiprocessing's own fork ends by `os._exit`, and from Python 3.12.4 on first drops the exit
handlers that it inherited, such as the one that flushes `logging`.
"""

import os
from collections.abc import Callable
from multiprocessing import popen_fork, util
from multiprocessing.process import BaseProcess
from typing import Any, NoReturn

from stoker.system.processes import fork_keeping_tracker

_close = vars(util)["close_fds"]


class _Fork(popen_fork.Popen):
    def _launch(self, process: Any) -> None:
        self.sentinel, childs_end = os.pipe()
        parent_sentinel, parents_end = os.pipe()
        ours = self.sentinel, parents_end
        self.finalizer = util.Finalize(self, _close, ours)
        try:
            self.pid = fork_keeping_tracker()
            if self.pid == 0:
                try:
                    _close(*ours)
                    process.exit(process._bootstrap(parent_sentinel=parent_sentinel))
                finally:
                    os._exit(1)
        finally:
            _close(childs_end, parent_sentinel)


class ForkWithOwnExit(BaseProcess):
    _start_method, _Popen = None, _Fork
    exit: Callable[[int], NoReturn]
    """The function that the child calls with its exit code once the target has returned."""
