"""The error for a worker that died. Runs in the trainer."""

import signal

from stoker.fetch.progress import BATCH, NOTHING
from stoker.pools.process import WorkerProcess


def explain(process: WorkerProcess) -> RuntimeError:
    record = process.record
    if record.refusal is not None:
        return RuntimeError(
            f"DataLoader worker {process.worker} could not be started: {record.refusal}. "
            "Lower num_workers, or raise the limit on processes or memory."
        )
    code = record.exitcode or 0
    how = f"killed by {signal.Signals(-code).name}" if code < 0 else f"exit code {code}"
    batch = process.board.progress[BATCH]
    doing = "" if batch == NOTHING else f" while loading batch {batch}"
    lines = [
        f"DataLoader worker {process.worker} (pid {record.pid}) exited unexpectedly{doing}: {how}.",
        process.board.stack(),
    ]
    return RuntimeError("\n".join(filter(None, lines)))


class Timeout(RuntimeError):
    """The wait for a batch outlasted `timeout`."""
