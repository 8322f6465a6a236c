"""`stoker doctor`: try worker counts beside torch's loader, and say which call to use."""

import contextlib
import functools
import importlib.util
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import Progress
from torch.utils.data import IterableDataset

from stoker import ranks, torch_internals
from stoker.base import context_of
from stoker.doctor import hotlines, output
from stoker.doctor.summary import summarise
from stoker.doctor.trials import SPAWN_SECONDS, TrialFailed, TrialSetting, in_subprocess, iterate
from stoker.frameworks.patching import TorchLoader
from stoker.metrics import clock
from stoker.sizes import format_arguments

_MAX_TRIED = 32
_PROFILE_SECONDS = 2.0
_WAVES = 3  # a trial lasts at least this many times one batch in one worker
_LEVEL = 0.9  # a rate this close to the best counts as the same


class Unusable(Exception):
    """Raised with one line that says what is wrong with the target."""


def _call(target: str) -> Any:
    file, _, name = target.rpartition(":")
    path = Path(file)
    if not file or not name.isidentifier():
        raise Unusable(f"{target} is not FILE.py:FUNCTION, as in train.py:make_dataset.")
    spec = importlib.util.spec_from_file_location(path.stem, path.absolute())
    if not path.is_file() or spec is None or spec.loader is None:
        raise Unusable(f"there is no Python file {file}.")
    sys.path.insert(0, str(path.absolute().parent))
    sys.argv = [file]
    module = importlib.util.module_from_spec(spec)
    sys.modules.setdefault(spec.name, module)
    doing = f"importing {file}"
    try:
        spec.loader.exec_module(module)
        if not callable(function := getattr(module, name, None)):
            own = [
                key for key, x in vars(module).items() if getattr(x, "__module__", 0) == spec.name
            ]
            raise Unusable(
                f"{file} has no function {name}. It defines: {', '.join(own) or 'none'}."
            )
        doing = f"calling {name}()"
        return function()
    except Unusable:
        raise
    except (Exception, SystemExit) as error:
        raise Unusable(f"{doing} raised {type(error).__name__}: {error}") from error


def _loader_from(target: str, batch_size: int) -> TorchLoader[Any]:
    with contextlib.redirect_stdout(sys.stderr):
        value = _call(target)
    if isinstance(value, TorchLoader):
        return value
    if isinstance(value, IterableDataset):
        return TorchLoader(value, batch_size)
    indexable = hasattr(value, "__getitem__") and hasattr(value, "__len__")
    if not indexable or isinstance(value, (str, bytes, dict, tuple)):
        raise Unusable(
            f"{target} returned a value of type {type(value).__name__}, not a dataset or loader."
        )
    if not len(value):
        raise Unusable(f"{target} returned an empty dataset.")
    return TorchLoader(value, batch_size, shuffle=True)


def _epochs(loader: TorchLoader[Any], setting: TrialSetting) -> Iterator[Any]:
    while True:
        empty = True
        for batch in iterate(loader, setting):
            empty = False
            yield batch
        if empty:
            raise ValueError("the loader gives no batch")


def steady_rate(times: list[float], workers: int) -> float:
    """Return the batches per second, given the start time and each batch's arrival time.

    Workers that start together deliver in waves, so this counts whole waves of the later half.
    """
    count, wave = len(times) - 1, max(1, workers)
    if later := count // 2 // wave * wave:
        return later / (times[-1] - times[-1 - later])
    return max(done / (times[done] - times[0]) for done in range(1, count + 1))


def _trial(
    loader: TorchLoader[Any], setting: TrialSetting, seconds: float, step: float
) -> dict[str, Any]:
    """Measure one setting's throughput. Starting short epochs counts, as it would in training."""
    sys.stdout = sys.stderr
    batches = _epochs(loader, setting)
    if SPAWN_SECONDS:  # the first spawn would be the whole trial
        next(batches)
    times = [clock()]
    for _ in batches:
        if step:
            time.sleep(step)
        times.append(clock())
        if times[-1] - times[0] > seconds:
            break
    size = loader.batch_size or getattr(loader.batch_sampler, "batch_size", 1)
    workers = (
        context_of(loader).metrics.workers if setting.workers == "auto" else int(setting.workers)
    )
    result: dict[str, Any] = {"rate": size * steady_rate(times, workers), "batches": len(times) - 1}
    if setting.engine == "stoker":
        result["summary"] = summarise(str(setting), context_of(loader))
    return result


def _profile(loader: TorchLoader[Any], seconds: float) -> dict[str, Any]:
    result: dict[str, Any] = {}
    setting = TrialSetting("stoker", 0, compiles=False)
    lines = hotlines.hottest(lambda: result.update(_trial(loader, setting, seconds, 0)))
    for line in lines:
        line["seconds"] = line["share"] / result["rate"]
    return result | {"lines": lines}


def hottest_lines(loader: TorchLoader[Any]) -> list[dict[str, Any]]:
    """Profile the uncompiled code.

    Return nothing on an error, which the script will raise itself.
    """
    with contextlib.suppress(TrialFailed):
        profile = functools.partial(_profile, loader, _PROFILE_SECONDS)
        return list(in_subprocess(profile, 30 * _PROFILE_SECONDS)["lines"])
    return []


def _settings(loader: TorchLoader[Any], stats: dict[str, Any]) -> list[TrialSetting]:
    """Return the settings to try, the most promising first in case time runs out."""
    cores = max(1, round(ranks.cores_for_rank()))
    computing = max(stats["computing_seconds"], 1e-6)
    filling = min(_MAX_TRIED, round(cores * (1 + stats["io_seconds"] / computing)))
    counts = [cores, 0, max(1, cores // 2), 2 * cores]
    if filling > 1.5 * cores:
        counts = [filling, cores, (filling + cores) // 2]
    settings = [
        TrialSetting(engine, count)
        for count in dict.fromkeys(counts)
        for engine in ("stoker", "torch")
    ]
    return (
        settings
        if torch_internals.is_stream(loader)
        else [TrialSetting("stoker", "auto"), *settings]
    )


def _choose(results: dict[TrialSetting, dict[str, Any]]) -> TrialSetting:
    ours = {
        setting: result["rate"] for setting, result in results.items() if setting.engine == "stoker"
    }
    level = [setting for setting, rate in ours.items() if rate >= _LEVEL * max(ours.values())]
    return min(level, key=lambda setting: -1 if setting.workers == "auto" else int(setting.workers))


def _call_to_use(loader: TorchLoader[Any], setting: TrialSetting, change: dict[str, Any]) -> str:
    options: dict[str, Any] = {"batch_size": loader.batch_size} if loader.batch_size else {}
    options["num_workers"] = setting.workers
    options |= {name: value for name, value in change.items() if name != "num_workers"}
    return f"stoker.DataLoader(dataset, {format_arguments(options)}, ...)"


def examine(
    target: str, budget: float, step: float, batch_size: int, to: output.Destinations
) -> None:
    loader = _loader_from(target, batch_size)
    deadline = clock() + budget
    results: dict[TrialSetting, dict[str, Any]] = {}
    failures = []
    console = Console(stderr=True)
    # Refreshed by hand, since a thread that draws it could hold a lock at a fork.
    with Progress(
        console=console,
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
        disable=not console.is_terminal,
    ) as bar:
        task = bar.add_task("finding the hottest lines", total=budget)
        bar.refresh()
        try:
            profile = in_subprocess(
                functools.partial(_profile, loader, budget / 10), budget / 2 + 1
            )
        except TrialFailed as error:
            raise Unusable(
                f"loading a batch from {target} failed: {error}"
                + ". Raise --budget, or lower the batch size." * str(error).startswith("no answer")
            ) from None
        if SPAWN_SECONDS:
            deadline = clock() + 0.9 * budget
        settings = _settings(loader, profile["summary"]["stats"])
        least = _WAVES * (profile["summary"]["stats"]["seconds"] / profile["batches"] + step)
        for done, setting in enumerate(settings):
            if (left := deadline - clock()) <= (least if done else 0):
                failures.append(
                    f"No time was left for {settings[done]} and later trials: raise --budget."
                )
                break
            bar.update(task, description=str(setting), completed=budget - left, refresh=True)
            seconds = 0.8 * left / (len(settings) - done) * (2 if setting.workers == "auto" else 1)
            seconds = min(max(seconds, least), 0.8 * left)
            try:
                results[setting] = in_subprocess(
                    functools.partial(_trial, loader, setting, seconds, step), left + 2
                )
            except TrialFailed as error:
                failures.append(f"{setting} failed: {error}")
            if SPAWN_SECONDS:  # only the measured time counts against the budget
                deadline = clock() + left - seconds
    if not any(setting.engine == "stoker" for setting in results):
        results[TrialSetting("stoker", 0)] = profile
    best = _choose(results)
    summary = results[best]["summary"] | {"name": f"{target} under {best}"}
    summary["throughput"] = {}
    for setting, result in sorted(results.items(), key=lambda pair: str(pair[0].workers).zfill(4)):
        settled = (
            result["summary"]["stats"]["workers"] if setting.workers == "auto" else setting.workers
        )
        series = 'stoker, "auto"' if setting.workers == "auto" else setting.engine
        summary["throughput"].setdefault(series, []).append([settled, result["rate"]])
    if "num_workers" in summary["stats"]["change"]:  # the trials are better evidence
        rest = "The other worker counts were tried, and were no quicker."
        summary["rows"] = [(x, rest if x == "change" else text) for x, text in summary["rows"]]
        summary["stats"] |= {"advice": rest, "change": {}, "gain": None}
    advice = {
        "call": _call_to_use(loader, best, summary["stats"]["change"]),
        "trials": [
            setting._asdict() | {"samples_per_second": x["rate"]} for setting, x in results.items()
        ],
        "hottest_lines": profile["lines"],
        "problems": failures,
    }
    output.deliver({"loaders": [summary], "doctor": advice}, to, sys.stdout)
