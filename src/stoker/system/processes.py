"""Starting, ending and measuring processes. Any process."""

import contextlib
import errno
import functools
import os
import signal
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import psutil

from stoker.system import forks, host, signals
from stoker.system.memory import File

_REMEDIES = {
    errno.EAGAIN: "A limit on processes and threads is reached. Raise `ulimit -u` or the "
    "container's pids limit, or end other processes",
    errno.ENOMEM: "Memory is short. Free some or raise the limit; if this process is big, pass "
    "multiprocessing_context='forkserver', which does not copy it",
}


@contextlib.contextmanager
def explaining_refusal() -> Iterator[None]:
    """Around the start of a launcher."""
    try:
        yield
    except OSError as error:
        if error.errno not in _REMEDIES:
            raise
        raise OSError(
            error.errno,
            f"The system refused the process that starts the loader's workers: "
            f"{os.strerror(error.errno)}. {_REMEDIES[error.errno]}. "
            "num_workers=0 needs no process.",
        ) from error


def fork(run: Callable[[], object]) -> int:
    """The pid of a child that calls `run`, and leaves without its parent's exit handlers."""
    forks.flush_output()
    if (pid := os.fork()) == 0:
        finish_with(run)
    return pid


def finish_with(run: Callable[[], object]) -> NoReturn:
    code = 1
    try:
        run()
        code = 0
    except BaseException:
        traceback.print_exc()
        forks.flush_output()
    finally:
        os._exit(code)


def reap(child: int, *, kill: bool) -> bool:
    """Whether it has gone. It is still this process's child, so the pid is still its own."""
    with contextlib.suppress(ChildProcessError):  # the user's own handler may have reaped it
        if os.waitpid(child, os.WNOHANG)[0] == 0:
            if not kill:
                return False
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
    return True


def become(command: list[str], environment: dict[str, str]) -> NoReturn:
    os.execve(command[0], command, environment)


@functools.cache
def die_with(parent: int) -> None:
    """For a process that its parent's main thread started."""
    host.die_with_parent()
    if os.getppid() != parent:
        raise signals.Terminated


def memory_of(pid: int | None = None) -> tuple[int, int, int] | None:
    """Its pid, its share of all that it maps (PSS), and what it alone holds."""
    try:
        process = psutil.Process(pid)
        memory = process.memory_full_info()
    except (psutil.Error, OSError):
        return None
    return process.pid, getattr(memory, "pss", memory.uss), memory.uss


def is_stopped(pid: int | None) -> bool:
    with contextlib.suppress(psutil.Error):
        return bool(psutil.Process(pid).status() == psutil.STATUS_STOPPED)
    return False


def thread_count() -> int:
    return int(psutil.Process().num_threads())


def present_settings() -> list[Callable[[], object]]:
    """The calls that bring back this process's environment, output, signals and affinity."""
    call = functools.partial
    undo: list[Callable[[], object]] = [
        call(_set_environment, dict(os.environ)),
        call(signal.setitimer, signal.ITIMER_REAL, 0),
    ]
    for descriptor, name in enumerate(("stdout", "stderr"), 1):
        undo.append(call(setattr, sys, name, getattr(sys, name)))
        undo.append(call(File.duplicate(descriptor).replace, descriptor))
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
        undo.append(call(_set_handler, number, signal.getsignal(number)))
    if hasattr(os, "sched_getaffinity"):
        undo.append(call(os.sched_setaffinity, 0, os.sched_getaffinity(0)))
    return undo


def _set_environment(saved: dict[str, str]) -> None:
    for name in os.environ.keys() - saved.keys():
        del os.environ[name]
    os.environ.update(saved.items() - os.environ.items())


def _set_handler(number: int, handler: Any) -> None:
    if signal.getsignal(number) is not handler:
        signal.signal(number, signal.SIG_DFL if handler is None else handler)
