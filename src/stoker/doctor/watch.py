"""Takes over the loaders of a script under `stoker run`, and reports on them when it ends."""

import atexit
import contextlib
import functools
import json
import multiprocessing.util
import os
import shutil
import sys
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

from stoker.base import BaseLoader, context_of, observers
from stoker.doctor import check, examine, output
from stoker.doctor.summary import summarise
from stoker.doctor.trials import own_options
from stoker.engine.config import why_torchs_engine
from stoker.engine.sampling.epoch import length
from stoker.frameworks.patching import TorchLoader, options_for, patch
from stoker.frameworks.trainers import build_later_loaders
from stoker.loader import DataLoader
from stoker.options import Options
from stoker.registry import name_of
from stoker.system import forks

_MAX_REPORTS = 40


class WatchedLoader:
    def __init__(self, loader: TorchLoader[Any]) -> None:
        kind = type(loader)
        self.name = name_of(loader, "made")
        self.loader, self.context = weakref.ref(loader), context_of(loader)
        self.explanation: dict[str, Any] | None = None
        self.obstacle: str | None = None
        if kind._get_iterator not in [
            x._get_iterator for x in (TorchLoader, BaseLoader, DataLoader)
        ]:
            self.obstacle = "its class has an iterator of its own"
        elif kind.__iter__ is not TorchLoader.__iter__:
            self.obstacle = "its class has an __iter__ of its own, or it was never iterated"

    @property
    def is_over(self) -> bool:
        return self.loader() is None and not self.context.iterators


class Watcher:
    """Tracks the loaders of one process."""

    def __init__(self, orders: dict[str, Any]) -> None:
        self.orders = orders
        self.disown()

    def disown(self) -> None:
        self.records: list[WatchedLoader] = []
        self.report: dict[str, Any] = {"loaders": [], "not_taken_over": [], "left_out": 0}
        self._leaves_report = False

    def add(self, loader: TorchLoader[Any]) -> None:
        # Summarising finished loaders now lets their datasets be freed.
        self.summarise_loaders(lambda record: record.is_over)
        self.records.append(WatchedLoader(loader))
        if not self._leaves_report and os.getpid() != self.orders["root"]:
            self._leaves_report = True
            atexit.register(self.leave_report)
            multiprocessing.util.Finalize(None, self.leave_report, exitpriority=0)
        forks.register(self)

    def before_iterator(self, loader: TorchLoader[Any]) -> None:
        record = next((one for one in self.records if one.loader() is loader), None)
        if record is not None and (reason := why_torchs_engine(loader)):
            record.obstacle = f"torch's own iterator runs {reason}"
        if count := self.orders["check"]:
            self.orders["check"] = None  # the comparison iterates too
            # hold them, since each loader's record refers to it weakly
            _kept = build_later_loaders()
            others = [(x.name, x.loader()) for x in self.records if x is not record]
            first = record.name if record else "The first loader", loader
            loaders = [
                first,
                *((name, x) for name, x in others if x is not None and length(x) != 0),
            ]
            _check_and_exit(self.orders, loaders, count)
        if self.orders["profile"] and record is not None and record.explanation is None:
            options = options_for(loader, own_options(loader) or Options())
            record.explanation = examine.explained(loader, options)

    def summarise_loaders(self, chosen: Callable[[WatchedLoader], bool] = lambda _: True) -> None:
        for record in [record for record in self.records if chosen(record)]:
            self.records.remove(record)
            used = record.context.metrics.epochs > 0
            entries = self.report["loaders" if used else "not_taken_over"]
            if len(entries) >= _MAX_REPORTS:
                self.report["left_out"] += 1
            elif used:
                entries.append(summarise(record.name, record.context))
                entries[-1] |= {"explanation": record.explanation} if record.explanation else {}
            elif record.obstacle is not None:
                entries.append({"name": record.name, "reason": record.obstacle})

    def leave_report(self) -> None:
        """Write this process's report to a file, for the root process to collect."""
        if self._leaves_report:
            self._leaves_report = False
            self.summarise_loaders()
            leave(self.orders, self.report)


def leave(orders: dict[str, Any], report: dict[str, Any]) -> None:
    with contextlib.suppress(OSError):
        (folder := Path(orders["folder"])).mkdir(0o700, exist_ok=True)
        (folder / f"{os.getpid():010}.json").write_text(json.dumps(report))


_watchers: list[Watcher] = []


def start(orders: dict[str, Any]) -> None:
    watcher = Watcher(orders)
    _watchers.append(watcher)
    patch(**({"num_workers": "auto"} if orders["auto"] else {}))
    build = TorchLoader.__init__

    @functools.wraps(build)
    def build_and_record(loader: TorchLoader[Any], *arguments: Any, **options: Any) -> None:
        build(loader, *arguments, **options)
        watcher.add(loader)

    setattr(TorchLoader, "__init__", build_and_record)  # noqa: B010
    observers.append(watcher.before_iterator)


def _check_and_exit(orders: dict[str, Any], loaders: list[tuple[str, Any]], count: int) -> None:
    checks = [check.compare(name, loader, count, auto=orders["auto"]) for name, loader in loaders]
    if os.getpid() == orders["root"]:
        output.deliver({"checks": checks}, output.Destinations(*orders["to"]), sys.stdout)
    else:
        leave(orders, {"checks": checks})
    forks.flush_output()
    # Exit without an exception, which the script could catch. The root process sets the exit code.
    os._exit(int(os.getpid() == orders["root"] and not all(one["equal"] for one in checks)))


def finish(orders: dict[str, Any]) -> None:
    """Merge and print the reports of all processes. Runs in the root process as it exits."""
    parts = []
    for watcher in _watchers:
        watcher.summarise_loaders()
        parts.append(watcher.report)
    if (folder := Path(orders["folder"])).is_dir():
        for path in sorted(folder.iterdir()):
            with contextlib.suppress(OSError, ValueError):
                parts.append(json.loads(path.read_text()))
        shutil.rmtree(folder, ignore_errors=True)
    report: dict[str, Any] = {
        key: [entry for part in parts for entry in part.get(key, ())]
        for key in ("loaders", "not_taken_over", "checks")
    }
    report["left_out"] = sum(part.get("left_out", 0) for part in parts)
    forks.flush_output()
    checking = orders["check"] is not None
    output.deliver(
        report, output.Destinations(*orders["to"]), sys.stdout if checking else sys.stderr
    )
    if checking and not (report["checks"] and all(one["equal"] for one in report["checks"])):
        forks.flush_output()
        os._exit(1)
