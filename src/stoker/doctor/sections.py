"""The contents of a report, shared by the terminal and the HTML page."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from stoker.compiler.explain import ExplainedLine, listing
from stoker.sizes import counted, format_seconds, format_size

_SETTINGS = {"swap": "swapped import", "cache": "cache", "auto": '"auto"'}
_COLUMNS = "{:>10}  {:>10}  {:13}  {}"
_LEGEND = (
    'The rate is the loader\'s alone, and an epoch includes the step. "Other draws" means that the '
    "random augmentations differ from torch's."
)


class Section(NamedTuple):
    title: str
    rows: list[tuple[str, str]]
    charts: dict[str, Any] | None = None
    is_aligned: bool = False
    """Whether the rows hold columns or source code, which must not be wrapped."""


def sections(report: dict[str, Any]) -> list[Section]:
    found = list(_sections(report))
    nothing = "The script iterated over no torch DataLoader, so there is nothing to report."
    return found or [Section("stoker saw no loader", [("result", nothing)])]


def _sections(report: dict[str, Any]) -> Iterator[Section]:
    for check in report.get("checks", ()):
        rates = check["batches_per_second"].items()
        speeds = [
            ("speed", f"{rate:,.1f} batches/s under {setting}, start-up included")
            for setting, rate in rates
        ]
        yield Section(f"stoker check: {check['name']}", [("result", check["text"]), *speeds])
    if report.get("checks"):
        note = "The script stops at its first batch, so loaders that it creates later are missed."
        yield Section("Not checked", [("note", note)])
    if "doctor" in report:
        yield from _doctor(report["doctor"], {x["name"]: x for x in report["loaders"]})
        return
    for loader in report.get("loaders", ()):
        yield Section(f"stoker: {loader['name']}", [(a, b) for a, b in loader["rows"]], loader)
        yield from _source(loader.get("explanation"))
    if missed := report.get("not_taken_over"):
        rows = [("loader", f"{one['name']}: {one['reason']}") for one in missed]
        yield Section("stoker could not take over", rows)
    if left_out := report.get("left_out"):
        yield Section("More loaders", [("left out", f"{left_out:,} later loaders")])


def _source(explanation: dict[str, Any] | None) -> Iterator[Section]:
    if explanation:
        lines = [ExplainedLine(**line) for line in explanation["lines"]]
        rows = [*(("", note) for note in explanation["notes"]), *listing(lines)]
        yield Section(explanation["headline"], rows, is_aligned=True)


def _trial_rows(trial: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """Yield a setting's row of the table, or two rows if it has a cache."""
    setting, workers = trial["setting"], trial["workers"]
    label = _SETTINGS.get(setting) or f"torch, {counted(workers, 'worker')}"
    unequal = "other draws" if setting == "auto" else "DIFFERENT"
    equal = {True: "equal", False: unequal, None: "unseeded"}[trial["equal"]]
    memory = format_size(trial["memory"])
    epochs = {"": ""}
    if trial["cache_bytes"]:
        memory += f" + {format_size(trial['cache_bytes'])} cached"
        epochs = {", epoch 1": "first_", ", later": ""}
    for suffix, prefix in epochs.items():
        rate = f"{trial[f'{prefix}samples_per_second']:,.0f}"
        seconds = format_seconds(trial[f"{prefix}epoch_seconds"])
        batches = "" if setting == "torch" else equal
        yield label + suffix, _COLUMNS.format(rate, seconds, batches, memory)


def _promise(offer: dict[str, Any], has_setup: bool) -> str:
    gains = offer["gain_by_epochs"].items()
    runs = ", ".join(f"{gain:.1f}x for {counted(int(n), 'epoch')}" for n, gain in gains)
    return f"The speed-up would be about {runs}{', start-up included' * has_setup}."


def _result(advice: dict[str, Any]) -> str:
    if advice["advised"]:
        return _promise(advice["advised"], advice["setup_seconds"] is not None)
    if advice["model_is_limit"]:
        return "The model is the limit, and nothing needs changing."
    same = " with the same batches" * bool(advice["with_other_draws"])
    return f"No setting gains 10%{same}, so keep the loader as it is."


def _conclusion(advice: dict[str, Any]) -> Iterator[Section]:
    step = "Its time is not known, so the gain is the loader's alone. --step-ms gives one."
    if seconds := advice["step_seconds"]:
        waiting = max(0.0, advice["waiting_share"])
        step = f"It takes {format_seconds(seconds)}, and the loop waits {waiting:.0%} of the time."
    yield Section("The whole run", [("a step", step), ("result", _result(advice))])
    if offer := advice["advised"]:
        yield Section("The edit", [("", line) for line in offer["edit"]], is_aligned=True)
    if offer := advice["with_other_draws"]:
        lines = [_promise(offer, advice["setup_seconds"] is not None), *offer["edit"]]
        title = 'Or "auto", if the random draws may differ from torch\'s'
        yield Section(title, [("", line) for line in lines], is_aligned=True)


def _doctor(advice: dict[str, Any], charts: dict[str, Any]) -> Iterator[Section]:
    tables: dict[str, list[tuple[str, str]]] = {}
    header = "", _COLUMNS.format("samples/s", "an epoch", "batches", "memory")
    for trial in advice.get("trials", ()):
        tables.setdefault(trial["loader"], [header]).extend(_trial_rows(trial))
    for name, rows in tables.items():
        yield Section(name, rows, charts.get(name), is_aligned=True)
    yield from _source(advice.get("explanation"))
    notes = [("problem", text) for text in advice["problems"]]
    legend = [_LEGEND] * bool(tables)
    if notes := notes + [("note", text) for text in [*legend, *advice.get("notes", ())]]:
        yield Section("Notes", notes)
    if "advised" in advice:
        yield from _conclusion(advice)
