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
from stoker.doctor.trials import SPAWN_SECONDS, TrialFailed, Way, apart, iterate
from stoker.frameworks.patching import Stock
from stoker.metrics import clock
from stoker.sizes import format_arguments

_MOST_TRIED = 32
_PROFILE_SECONDS = 2.0
_WAVES = 3  # a trial lasts at least this many times one batch in one worker
_LEVEL = 0.9  # a rate this close to the best counts as the same


class Unusable(Exception):
    """One line that says what is wrong with the target."""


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


def _loader_from(target: str, batch_size: int) -> Stock[Any]:
    with contextlib.redirect_stdout(sys.stderr):
        value = _call(target)
    if isinstance(value, Stock):
        return value
    if isinstance(value, IterableDataset):
        return Stock(value, batch_size)
    indexable = hasattr(value, "__getitem__") and hasattr(value, "__len__")
    if not indexable or isinstance(value, (str, bytes, dict, tuple)):
        raise Unusable(
            f"{target} returned a value of type {type(value).__name__}, not a dataset or loader."
        )
    if not len(value):
        raise Unusable(f"{target} returned an empty dataset.")
    return Stock(value, batch_size, shuffle=True)


def _epochs(loader: Stock[Any], way: Way) -> Iterator[Any]:
    while True:
        empty = True
        for batch in iterate(loader, way):
            empty = False
            yield batch
        if empty:
            raise ValueError("the loader gives no batch")


def steady_rate(times: list[float], workers: int) -> float:
    """Batches a second, from the start and the time of each batch.

    Workers that start together deliver in waves, so this counts whole waves of the later half.
    """
    count, wave = len(times) - 1, max(1, workers)
    if later := count // 2 // wave * wave:
        return later / (times[-1] - times[-1 - later])
    return max(done / (times[done] - times[0]) for done in range(1, count + 1))


def _trial(loader: Stock[Any], way: Way, seconds: float, step: float) -> dict[str, Any]:
    """Short epochs start within the measured time, as they would in training."""
    sys.stdout = sys.stderr
    batches = _epochs(loader, way)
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
    workers = context_of(loader).metrics.workers if way.workers == "auto" else int(way.workers)
    result: dict[str, Any] = {"rate": size * steady_rate(times, workers), "batches": len(times) - 1}
    if way.engine == "stoker":
        result["summary"] = summarise(str(way), context_of(loader))
    return result


def _profile(loader: Stock[Any], seconds: float) -> dict[str, Any]:
    result: dict[str, Any] = {}
    way = Way("stoker", 0, compiles=False)
    lines = hotlines.hottest(lambda: result.update(_trial(loader, way, seconds, 0)))
    for line in lines:
        line["seconds"] = line["share"] / result["rate"]
    return result | {"lines": lines}


def hottest_lines(loader: Stock[Any]) -> list[dict[str, Any]]:
    """Of the code as written. Empty where it fails, which the script will meet by itself."""
    with contextlib.suppress(TrialFailed):
        profile = functools.partial(_profile, loader, _PROFILE_SECONDS)
        return list(apart(profile, 30 * _PROFILE_SECONDS)["lines"])
    return []


def _ways(loader: Stock[Any], stats: dict[str, Any]) -> list[Way]:
    """The likeliest first, in case the time runs out."""
    cores = max(1, round(ranks.cores_for_rank()))
    computing = max(stats["computing_seconds"], 1e-6)
    filling = min(_MOST_TRIED, round(cores * (1 + stats["io_seconds"] / computing)))
    counts = [cores, 0, max(1, cores // 2), 2 * cores]
    if filling > 1.5 * cores:
        counts = [filling, cores, (filling + cores) // 2]
    ways = [Way(engine, count) for count in dict.fromkeys(counts) for engine in ("stoker", "torch")]
    return ways if torch_internals.is_stream(loader) else [Way("stoker", "auto"), *ways]


def _choose(results: dict[Way, dict[str, Any]]) -> Way:
    ours = {way: result["rate"] for way, result in results.items() if way.engine == "stoker"}
    level = [way for way, rate in ours.items() if rate >= _LEVEL * max(ours.values())]
    return min(level, key=lambda way: -1 if way.workers == "auto" else int(way.workers))


def _call_to_use(loader: Stock[Any], way: Way, change: dict[str, Any]) -> str:
    options: dict[str, Any] = {"batch_size": loader.batch_size} if loader.batch_size else {}
    options["num_workers"] = way.workers
    options |= {name: value for name, value in change.items() if name != "num_workers"}
    return f"stoker.DataLoader(dataset, {format_arguments(options)}, ...)"


def examine(
    target: str, budget: float, step: float, batch_size: int, to: output.Destinations
) -> None:
    loader = _loader_from(target, batch_size)
    deadline = clock() + budget
    results: dict[Way, dict[str, Any]] = {}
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
            profile = apart(functools.partial(_profile, loader, budget / 10), budget / 2 + 1)
        except TrialFailed as error:
            raise Unusable(
                f"loading a batch from {target} failed: {error}"
                + ". Raise --budget, or lower the batch size." * str(error).startswith("no answer")
            ) from None
        if SPAWN_SECONDS:
            deadline = clock() + 0.9 * budget
        ways = _ways(loader, profile["summary"]["stats"])
        least = _WAVES * (profile["summary"]["stats"]["seconds"] / profile["batches"] + step)
        for done, way in enumerate(ways):
            if (left := deadline - clock()) <= (least if done else 0):
                failures.append(f"No time was left for {ways[done]} and on: raise --budget.")
                break
            bar.update(task, description=str(way), completed=budget - left, refresh=True)
            seconds = 0.8 * left / (len(ways) - done) * (2 if way.workers == "auto" else 1)
            seconds = min(max(seconds, least), 0.8 * left)
            try:
                results[way] = apart(
                    functools.partial(_trial, loader, way, seconds, step), left + 2
                )
            except TrialFailed as error:
                failures.append(f"{way} failed: {error}")
            if SPAWN_SECONDS:  # only the measured time counts against the budget
                deadline = clock() + left - seconds
    if not any(way.engine == "stoker" for way in results):
        results[Way("stoker", 0)] = profile
    best = _choose(results)
    summary = results[best]["summary"] | {"name": f"{target} under {best}"}
    summary["throughput"] = {}
    for way, result in sorted(results.items(), key=lambda pair: str(pair[0].workers).zfill(4)):
        settled = result["summary"]["stats"]["workers"] if way.workers == "auto" else way.workers
        series = 'stoker, "auto"' if way.workers == "auto" else way.engine
        summary["throughput"].setdefault(series, []).append([settled, result["rate"]])
    if "num_workers" in summary["stats"]["change"]:  # the trials know better
        rest = "The other worker counts were tried, and were no quicker."
        summary["rows"] = [(x, rest if x == "change" else text) for x, text in summary["rows"]]
        summary["stats"] |= {"advice": rest, "change": {}, "gain": None}
    advice = {
        "call": _call_to_use(loader, best, summary["stats"]["change"]),
        "trials": [way._asdict() | {"samples_per_second": x["rate"]} for way, x in results.items()],
        "hottest_lines": profile["lines"],
        "problems": failures,
    }
    output.deliver({"loaders": [summary], "doctor": advice}, to, sys.stdout)
