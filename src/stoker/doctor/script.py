"""`stoker doctor SCRIPT`: runs the script until its report, and then undoes its writes."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from stoker.doctor.undo import JOURNAL, undo
from stoker.metrics import clock
from stoker.system import processes, signals, termination

REPORT, MEASURING = "report.json", "measuring"
"""Files in the doctor's folder. The second appears when the script has been stopped."""
_SETUP_BUDGETS, _MIN_SETUP_SECONDS = 10, 120
"""How long a script may take to reach its loop. It may have data to download."""
_POLL_SECONDS = 0.1


def environment_for(orders: dict[str, Any]) -> dict[str, str]:
    """Return an environment in which Python follows those orders, through `boot/`."""
    paths = [str(Path(__file__).with_name("boot")), os.environ.get("PYTHONPATH")]
    extra = {"STOKER_RUN": json.dumps(orders), "PYTHONPATH": os.pathsep.join(filter(None, paths))}
    return os.environ | extra


def _report_of(script: "subprocess.Popen[bytes]", folder: Path, budget: float) -> dict[str, Any]:
    limit = max(_SETUP_BUDGETS * budget, _MIN_SETUP_SECONDS)
    deadline, problem = clock() + limit, ""
    while not (folder / REPORT).exists():
        if problem:
            return {"loaders": [], "doctor": {"problems": [problem]}}
        if code := script.poll():
            problem = f"The script {signals.cause_of(code)} before it could be measured."
        elif code == 0:
            problem = "The script made no torch DataLoader, so stoker has nothing to speed up."
        elif clock() > deadline and not (folder / MEASURING).exists():
            problem = f"The script reached no loop over a loader in {limit:.0f} s. Raise --budget."
        else:
            time.sleep(_POLL_SECONDS)
    return json.loads((folder / REPORT).read_text())  # type: ignore[no-any-return]


@termination.sigterm_interrupts()
def examine_script(command: list[str], budget: float, step: float | None) -> dict[str, Any]:
    """Return the report on a script. It is killed, so that no handler of its own saves anything."""
    folder = Path(tempfile.mkdtemp(prefix="stoker-doctor-"))
    (folder / JOURNAL).touch()
    orders = {"folder": str(folder), "budget": budget, "step": step, "began": time.time()}
    environment = environment_for(orders) | {"WANDB_MODE": "disabled"}
    script = subprocess.Popen(command, env=environment, stdout=sys.__stderr__)
    report = None
    try:
        report = _report_of(script, folder, budget)
    finally:
        with signals.uninterrupted():
            if script.poll() is None:
                processes.kill_family(script.pid)
            script.wait()
            notes = undo(folder)
            if report is None:
                print(*notes, sep="\n", file=sys.stderr)
    report["doctor"].setdefault("notes", []).extend(notes)
    return report
