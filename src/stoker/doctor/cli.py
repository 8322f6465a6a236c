"""The command line."""

import argparse
import json
import os
import re
import secrets
import sys
import tempfile
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import NoReturn

from stoker.doctor import examine
from stoker.doctor.output import Destinations
from stoker.stats.report import printable
from stoker.system import processes

_DEFAULT_FILES = {"--json": "-", "--html": "stoker-report.html"}
_DEFAULT_BATCHES = "20"


def _above(least: float, kind: Callable[[str], float]) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not least < (value := kind(text)) < float("inf"):
            raise argparse.ArgumentTypeError(f"must be more than {least:g}, not {text}")
        return value

    return number


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("stoker", description="Find out why a training loop waits.")
    version = metadata.version("stoker") if "--version" in sys.argv else ""
    parser.add_argument("--version", action="version", version=version)
    commands = parser.add_subparsers(dest="command", required=True)

    about = "run an unchanged script on stoker's engine, and report on each loader"
    run = commands.add_parser("run", help=about, description=about, allow_abbrev=False)
    run.add_argument("--auto", action="store_true", help='give map-style loaders "auto" workers')
    run.add_argument(
        "--check",
        type=_above(0, int),
        metavar="[N]",
        help=f"compare N batches of each loader with torch's (default: {_DEFAULT_BATCHES})",
    )
    run.add_argument("--profile", action="store_true", help="show what each line of loading costs")
    run.add_argument("-m", dest="module", action="store_true", help="SCRIPT is a module's name")

    about = "try worker counts on a dataset or loader, and print the call to use"
    doctor = commands.add_parser("doctor", help=about, description=about, allow_abbrev=False)
    doctor.add_argument("target", metavar="FILE.py:FUNCTION", help="returns a dataset or a loader")
    doctor.add_argument("--budget", type=_above(0, float), default=30.0, metavar="SECONDS")
    doctor.add_argument(
        "--step-ms", type=_above(-1e-9, float), default=0.0, help="the simulated time of a step"
    )
    doctor.add_argument(
        "--batch-size", type=_above(0, int), default=32, help="for a dataset (default: 32)"
    )

    for command in run, doctor:
        command.add_argument("--json", metavar="[FILE]", help="default: standard output")
        command.add_argument("--html", metavar="[FILE]", help="default: stoker-report.html")
    run.add_argument("script", metavar="SCRIPT [ARGS]", nargs=argparse.REMAINDER)
    return parser


def _with_defaults(words: list[str]) -> list[str]:
    """Insert the default after each bare option, or `--json` would overwrite the script."""
    words, at = list(words), 1
    while at < len(words) and (words[at].startswith("-") or words[0] != "run"):
        word, following = words[at], "".join(words[at + 1 : at + 2])
        if word in _DEFAULT_FILES:
            is_option = following.startswith("-") and following != "-"
            if not following or is_option or ".py:" in following or following.endswith(".py"):
                words.insert(at + 1, _DEFAULT_FILES[word])
        elif word == "--check" and not re.fullmatch(r"-?[\d.]+", following):
            words.insert(at + 1, _DEFAULT_BATCHES)
        at += 2 if word in (*_DEFAULT_FILES, "--check") else 1
    return words


def fail(text: str) -> NoReturn:
    print(f"stoker: {printable(text)}", file=sys.stderr)
    sys.exit(2)


def _destination(name: str | None) -> str | None:
    """Resolve a report's path, and check now, not after a day of training, that it is writable."""
    if name in (None, "-"):
        return name
    path = Path(name or "").absolute()
    if (rank := os.environ.get("RANK", "0")) != "0":
        path = path.with_name(f"{path.stem}.rank{rank}{path.suffix}")
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        fail(f"cannot write {name}: give a file in a folder that exists.")
    return str(path)


def _run(arguments: argparse.Namespace, to: Destinations) -> NoReturn:
    """Replace this process by the script, which then has its own signals, output and exit code."""
    if not (script := arguments.script):
        fail("run needs a script, as in: stoker run train.py --epochs 3")
    if not arguments.module and not os.path.exists(script[0]):
        fail(f"there is no script {script[0]}. For a module, use: stoker run -m NAME")
    orders = {
        "folder": os.path.join(tempfile.gettempdir(), f"stoker-run-{secrets.token_hex(16)}"),
        "auto": arguments.auto,
        "check": arguments.check,
        "profile": arguments.profile,
        "to": to,
    }
    paths = [str(Path(__file__).with_name("boot")), os.environ.get("PYTHONPATH")]
    extra = {"STOKER_RUN": json.dumps(orders), "PYTHONPATH": os.pathsep.join(filter(None, paths))}
    command = [sys.executable, *["-m"] * arguments.module, *script]
    processes.become(command, os.environ | extra)


def main() -> None:
    arguments = _parser().parse_args(_with_defaults(sys.argv[1:]))
    to = Destinations(_destination(arguments.json), _destination(arguments.html))
    if arguments.command == "run":
        _run(arguments, to)
    try:
        step = arguments.step_ms / 1000
        examine.examine(arguments.target, arguments.budget, step, arguments.batch_size, to)
    except examine.Unusable as error:
        fail(str(error))
    except KeyboardInterrupt:
        sys.exit(130)
