"""Runs each measurement in a process of its own, and formats tables of the results."""

import contextlib
import multiprocessing
import os
import statistics
import sys
import warnings

import psutil

SECONDS = 120


def family(process=None):
    process = process or psutil.Process()
    return [process, *process.children(recursive=True)]


def total(processes, measure):
    found = 0
    for process in processes:
        with contextlib.suppress(psutil.Error):
            found += measure(process)
    return found


def memory(processes):
    return total(processes, lambda process: process.memory_full_info().pss)


def cpu_seconds():
    return total(family(), lambda process: sum(process.cpu_times()[:4]))


def end(process):
    """Kill a process, unless it is a resource tracker, which must first remove shared memory."""
    if "resource_tracker" not in " ".join(process.cmdline()):
        process.kill()
    return 0


def apart(function, *arguments, seconds=SECONDS):
    """Return the function's result from a fork, or None. Run no torch operation before this."""
    ours, theirs = multiprocessing.Pipe(duplex=False)
    sys.stdout.flush()
    if (pid := os.fork()) == 0:
        warnings.simplefilter("ignore")
        try:
            theirs.send(function(*arguments))
        except Exception as error:
            print(f"  {function.__name__}{arguments} failed: {error!r}", file=sys.stderr)
            theirs.send(None)
        finally:
            # wait to be killed, along with the workers of peers that cannot close
            ours.poll(SECONDS)
            os._exit(0)
    theirs.close()
    try:
        if ours.poll(seconds):
            return ours.recv()
        print(f"  {function.__name__}{arguments} gave no answer in {seconds} s", file=sys.stderr)
        return None
    except EOFError:
        return None
    finally:
        total(family(psutil.Process(pid)), end)
        os.waitpid(pid, 0)
        ours.close()


def number(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def spread(values):
    """Format the median, with the lowest and the highest value."""
    if not values:
        return "failed"
    return f"{number(statistics.median(values))} ({number(min(values))} to {number(max(values))})"


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines) + "\n"
