"""Starting, ending and measuring processes. Any process."""

import contextlib
import ctypes
import errno
import functools
import os
import signal
import subprocess
import sys
import traceback
import types
from collections.abc import Callable, Iterator
from multiprocessing import resource_tracker
from typing import NoReturn

import psutil

from stoker.system import forks, host, signals
from stoker.system.memory import File
from stoker.system.termination import Terminated

_REMEDIES = {
    errno.EAGAIN: "A limit on processes and threads is reached. Raise `ulimit -u` or the "
    "container's pids limit, or end other processes",
    errno.ENOMEM: "Memory is short. Free some or raise the limit; if this process is big, pass "
    "multiprocessing_context='forkserver', which does not copy it",
}


@contextlib.contextmanager
def explaining_refusal() -> Iterator[None]:
    """Add a remedy to the error raised when the system refuses to start a launcher."""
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


def fork_keeping_tracker() -> int:
    """Call `os.fork`, and keep multiprocessing's resource tracker in the child.

    Recent Pythons drop it unless this flag is set. The child would then start a tracker of its
    own, which unlinks the user's `SharedMemory` when the child ends.
    """
    intent = getattr(resource_tracker, "_fork_intent", types.SimpleNamespace())
    intent.preserve_fd = True
    try:
        return os.fork()
    finally:
        intent.preserve_fd = False


def fork(run: Callable[[], object]) -> int:
    """Fork a child that calls `run` and exits without running exit handlers. Return its pid."""
    forks.flush_output()
    if (pid := fork_keeping_tracker()) == 0:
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


def finalize_and_exit(code: int) -> NoReturn:
    """Exit as Python does after a script, without returning to the calling frames."""
    ctypes.pythonapi.Py_Exit(code)
    raise AssertionError("Py_Exit does not return")


def reap(child: int, *, kill: bool) -> bool:
    """Reap a child, killing it first if `kill` is set, and return whether it has ended.

    The pid cannot be reused before the child is reaped, so the kill cannot hit another process.
    """
    with contextlib.suppress(ChildProcessError):  # the user's own handler may have reaped it
        if os.waitpid(child, os.WNOHANG)[0] == 0:
            if not kill:
                return False
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
    return True


def become(command: list[str], environment: dict[str, str]) -> NoReturn:
    """Replace this process by a command. Windows cannot, so there wait and copy its exit code."""
    if sys.platform != "win32":
        os.execve(command[0], command, environment)
    with subprocess.Popen(command, env=environment) as program:
        signals.set_for_idle_worker()
    sys.exit(ctypes.c_int(program.returncode).value)


def can_fork_afresh() -> bool:
    """Return whether a fork server can be used: a new interpreter whose forks are safe."""
    return host.FORKS_SAFELY and not getattr(sys, "frozen", False)


@functools.cache
def die_with(parent: int) -> None:
    """Make this process die with its parent, whose forking thread must last until it exits."""
    host.die_with_parent()
    if sys.platform != "win32" and os.getppid() != parent:
        raise Terminated


def memory_of(pid: int | None = None) -> tuple[int, int, int] | None:
    """Return a process's pid, proportional memory (PSS) and private memory (USS), or None."""
    try:
        process = psutil.Process(pid)
        memory = process.memory_full_info()
    except (psutil.Error, OSError):
        return None
    return process.pid, getattr(memory, "pss", memory.uss), memory.uss


def family(pid: int) -> list[int]:
    """Return a process's id, and then those of its descendants."""
    try:
        return [pid, *(child.pid for child in psutil.Process(pid).children(recursive=True))]
    except psutil.Error:
        return []


def family_cpu_seconds() -> float:
    """Return the processor time of this process and its descendants, the reaped ones included."""
    total = 0.0
    for pid in family(os.getpid()):
        with contextlib.suppress(psutil.Error):
            total += sum(psutil.Process(pid).cpu_times()[:4])
    return total


def kill_family(child: int) -> None:
    """Kill an unreaped child and its descendants, but leave a resource tracker to clean up."""
    members = []
    with contextlib.suppress(psutil.Error):
        members = [root := psutil.Process(child)]
        members += root.children(recursive=True)
    for member in members:
        with contextlib.suppress(psutil.Error):
            if "multiprocessing.resource_tracker" not in " ".join(member.cmdline()):
                member.kill()


def is_stopped(pid: int | None) -> bool:
    with contextlib.suppress(psutil.Error):
        return bool(psutil.Process(pid).status() == psutil.STATUS_STOPPED)
    return False


def context_switches() -> tuple[int, int]:
    """Return how often this thread has blocked and been preempted. Only Linux can tell."""
    if sys.platform != "linux":
        return 0, 0
    import resource

    usage = resource.getrusage(resource.RUSAGE_THREAD)
    return usage.ru_nvcsw, usage.ru_nivcsw


def has_children() -> bool:
    return bool(psutil.Process().children())


def thread_count() -> int:
    return int(psutil.Process().num_threads())


class ProcessWatch:
    """Detects the end of this process's parent.

    The parent-death signal is unsuitable, because it fires when the thread that forked ends.
    """

    BLIND_SECONDS = 0.5
    """The polling interval, where there is no `event` to wait for."""

    def __init__(self, parent: int) -> None:
        self._parent = parent
        self.event: File | None = None
        with contextlib.suppress(AttributeError, KeyError, OSError):
            self.event = File(host.exit_descriptor(parent))

    @property
    def has_ended(self) -> bool:
        return os.getppid() != self._parent


def exists(pid: int) -> bool:
    """Return whether any process has that id."""
    return bool(psutil.pid_exists(pid))
