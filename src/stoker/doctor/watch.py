"""Inside a script under `stoker run`: take over its loaders, and report on them at its end."""

import atexit
import contextlib
import functools
import inspect
import json
import multiprocessing.util
import os
import shutil
import sys
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

from stoker import ranks
from stoker.base import BaseLoader, context_of, observers
from stoker.doctor import check, output
from stoker.doctor.summary import summarise
from stoker.engine.config import why_torchs_engine
from stoker.frameworks.patching import Stock, patch
from stoker.loader import DataLoader
from stoker.system import forks

_MOST_REPORTS = 40


class Record:
    def __init__(self, loader: Stock[Any]) -> None:
        kind = type(loader)
        self.name = f"{kind.__name__} over {type(loader.dataset).__name__}, made at {_site(loader)}"
        rank, world = ranks.rank_and_world()
        self.name += f", rank {rank}" if world > 1 else ""
        self.loader, self.context = weakref.ref(loader), context_of(loader)
        self.obstacle: str | None = None
        if kind._get_iterator not in [x._get_iterator for x in (Stock, BaseLoader, DataLoader)]:
            self.obstacle = "its class has an iterator of its own"
        elif kind.__iter__ is not Stock.__iter__:
            self.obstacle = "its class has an __iter__ of its own, or it was never iterated"

    @property
    def is_over(self) -> bool:
        return self.loader() is None and not self.context.iterators


def _site(loader: Stock[Any]) -> str:
    frame = inspect.currentframe()
    while frame is not None and frame.f_back is not None:
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package not in ("stoker", "torch") and frame.f_locals.get("self") is not loader:
            break
        frame = frame.f_back
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}" if frame else "?"


class Watcher:
    """The loaders of one process."""

    def __init__(self, orders: dict[str, Any]) -> None:
        self.orders = orders
        self.disown()

    def disown(self) -> None:
        self.records: list[Record] = []
        self.report: dict[str, Any] = {"loaders": [], "not_taken_over": [], "left_out": 0}
        self._leaves_report = False

    def add(self, loader: Stock[Any]) -> None:
        # Closing the books on finished loaders lets their datasets go.
        self.close_books(lambda record: record.is_over)
        self.records.append(Record(loader))
        if not self._leaves_report and os.getpid() != self.orders["root"]:
            self._leaves_report = True
            atexit.register(self.leave_report)
            multiprocessing.util.Finalize(None, self.leave_report, exitpriority=0)
        forks.register(self)

    def before_iterator(self, loader: Stock[Any]) -> None:
        record = next((one for one in self.records if one.loader() is loader), None)
        if record is not None and (reason := why_torchs_engine(loader)):
            record.obstacle = f"torch's own iterator runs {reason}"
        if count := self.orders["check"]:
            self.orders["check"] = None  # the comparison iterates too
            name = record.name if record else "The first loader"
            _check_and_exit(self.orders, name, loader, count)

    def close_books(self, chosen: Callable[[Record], bool] = lambda _: True) -> None:
        for record in [record for record in self.records if chosen(record)]:
            self.records.remove(record)
            used = record.context.metrics.epochs > 0
            entries = self.report["loaders" if used else "not_taken_over"]
            if len(entries) >= _MOST_REPORTS:
                self.report["left_out"] += 1
            elif used:
                entries.append(summarise(record.name, record.context))
            elif record.obstacle is not None:
                entries.append({"name": record.name, "reason": record.obstacle})

    def leave_report(self) -> None:
        """For the first process to pick up."""
        if self._leaves_report:
            self._leaves_report = False
            self.close_books()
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
    build = Stock.__init__

    @functools.wraps(build)
    def build_and_record(loader: Stock[Any], *arguments: Any, **options: Any) -> None:
        build(loader, *arguments, **options)
        watcher.add(loader)

    setattr(Stock, "__init__", build_and_record)  # noqa: B010
    observers.append(watcher.before_iterator)


def _check_and_exit(orders: dict[str, Any], name: str, loader: Stock[Any], count: int) -> None:
    result = check.compare(name, loader, count, auto=orders["auto"])
    if os.getpid() == orders["root"]:
        output.deliver({"checks": [result]}, output.Destinations(*orders["to"]), sys.stdout)
    else:
        leave(orders, {"checks": [result]})
    forks.flush_output()
    # Not an exception, which the script could catch. The first process gives the exit code.
    os._exit(int(os.getpid() == orders["root"] and not result["equal"]))


def finish(orders: dict[str, Any]) -> None:
    """In the first process, as it exits."""
    parts = []
    for watcher in _watchers:
        watcher.close_books()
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
