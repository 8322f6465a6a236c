"""The command line."""

import argparse
import os
import re
import secrets
import sys
import tempfile
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import Any, NoReturn

from stoker.doctor.function import Unusable, examine_function
from stoker.doctor.output import Destinations, deliver
from stoker.doctor.script import environment_for, examine_script
from stoker.sizes import printable
from stoker.system import processes

_DEFAULT_FILES = {"--json": "-", "--html": "stoker-report.html"}
_DEFAULT_BATCHES = "20"
_TAKE_VALUES = *_DEFAULT_FILES, "--check", "--budget", "--step-ms", "--batch-size"
_FUNCTION = re.compile(r".+\.py:[^/\\]*")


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

    about = "measure what an unchanged script would gain, and print the edit to make"
    doctor = commands.add_parser("doctor", help=about, description=about, allow_abbrev=False)
    doctor.add_argument("--budget", type=_above(0, float), default=30.0, metavar="SECONDS")
    doctor.add_argument(
        "--step-ms", type=_above(-1e-9, float), help="a step's time, in place of the measured one"
    )
    doctor.add_argument(
        "--batch-size", type=_above(0, int), default=32, help="for a function's dataset (32)"
    )

    targets = {run: "SCRIPT [ARGS]", doctor: "SCRIPT [ARGS] | FILE.py:FUNCTION"}
    for command, target in targets.items():
        command.add_argument("--json", metavar="[FILE]", help="default: standard output")
        command.add_argument("--html", metavar="[FILE]", help="default: stoker-report.html")
        command.add_argument("-m", dest="module", action="store_true", help="SCRIPT is a module")
        command.add_argument("script", metavar=target, nargs=argparse.REMAINDER)
    return parser


def _with_defaults(words: list[str]) -> list[str]:
    """Insert the default after each bare option, or `--json` would overwrite the script.

    A function takes no arguments, so the options that follow it are moved before it.
    """
    words, at = list(words), 1
    while at < len(words):
        word, following = words[at], "".join(words[at + 1 : at + 2])
        if _FUNCTION.fullmatch(word) and following.startswith("-"):
            words.append(words.pop(at))
            continue
        if not word.startswith("-"):
            break
        if word in _DEFAULT_FILES:
            is_option = following.startswith("-") and following != "-"
            if not following or is_option or ".py:" in following or following.endswith(".py"):
                words.insert(at + 1, _DEFAULT_FILES[word])
        elif word == "--check" and not re.fullmatch(r"-?[\d.]+", following):
            words.insert(at + 1, _DEFAULT_BATCHES)
        at += 2 if word in _TAKE_VALUES else 1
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


def _command(arguments: argparse.Namespace) -> list[str]:
    name = arguments.command
    if not (script := arguments.script):
        fail(f"{name} needs a script, as in: stoker {name} train.py --epochs 3")
    if not arguments.module and not os.path.exists(script[0]):
        fail(f"there is no script {script[0]}. For a module, use: stoker {name} -m NAME")
    return [sys.executable, *["-m"] * arguments.module, *script]


def _run(arguments: argparse.Namespace, to: Destinations) -> NoReturn:
    """Replace this process by the script, which then has its own signals, output and exit code."""
    orders = {
        "folder": os.path.join(tempfile.gettempdir(), f"stoker-run-{secrets.token_hex(16)}"),
        "auto": arguments.auto,
        "check": arguments.check,
        "profile": arguments.profile,
        "to": to,
    }
    processes.become(_command(arguments), environment_for(orders))


def _doctor(arguments: argparse.Namespace) -> dict[str, Any]:
    step = None if arguments.step_ms is None else arguments.step_ms / 1000
    target = "".join(arguments.script[:1])
    if _FUNCTION.fullmatch(target):
        if len(arguments.script) > 1:
            fail(f"{target} is called with no arguments, so leave out {arguments.script[1]}.")
        return examine_function(target, arguments.budget, step or 0.0, arguments.batch_size)
    if "TORCHELASTIC_RUN_ID" in os.environ:
        fail("put torchrun inside: stoker doctor -m torch.distributed.run [OPTIONS] train.py")
    return examine_script(_command(arguments), arguments.budget, step)


def main() -> None:
    arguments = _parser().parse_args(_with_defaults(sys.argv[1:]))
    to = Destinations(_destination(arguments.json), _destination(arguments.html))
    if arguments.command == "run":
        _run(arguments, to)
    try:
        report = _doctor(arguments)
    except Unusable as error:
        fail(str(error))
    except KeyboardInterrupt:
        sys.exit(130)
    deliver(report, to, sys.stdout)
    if "advised" not in report["doctor"]:
        sys.exit(1)
