"""The contents of a report, shared by the terminal and the HTML page."""

import os
from collections.abc import Iterator
from typing import Any, NamedTuple

from stoker.sizes import format_seconds


class Section(NamedTuple):
    title: str
    rows: list[tuple[str, str]]
    charts: dict[str, Any] | None = None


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
    for loader in report.get("loaders", ()):
        yield Section(f"stoker: {loader['name']}", [(a, b) for a, b in loader["rows"]], loader)
        yield from _lines(loader.get("hottest_lines", []))
    if missed := report.get("not_taken_over"):
        rows = [("loader", f"{one['name']}: {one['reason']}") for one in missed]
        yield Section("stoker could not take over", rows)
    if left_out := report.get("left_out"):
        yield Section("More loaders", [("left out", f"{left_out:,} later loaders")])
    if advice := report.get("doctor"):
        yield from _advice(advice)


def _advice(advice: dict[str, Any]) -> Iterator[Section]:
    by_count: dict[str, list[str]] = {}
    for trial in sorted(advice["trials"], key=lambda trial: str(trial["workers"]).zfill(4)):
        rate = f"{trial['engine']} {trial['samples_per_second']:>9,.0f}"
        by_count.setdefault(f"workers: {trial['workers']}", []).append(rate)
    rows = [(count, "    ".join(rates)) for count, rates in by_count.items()]
    yield Section("Samples a second", rows + [("problem", text) for text in advice["problems"]])
    yield from _lines(advice["hottest_lines"])
    yield Section("The call", [("use", advice["call"])])


def _lines(lines: list[dict[str, Any]]) -> Iterator[Section]:
    def row(line: dict[str, Any]) -> tuple[str, str]:
        step = f"  [{line['step']}]" if line["step"] else ""
        where = f"{os.path.basename(line['file'])}:{line['line']}"
        return (
            f"{line['share']:.0%}, {format_seconds(line['seconds'])}",
            f"{where}  {line['code']}{step}",
        )

    if lines:
        rest = (
            f"{1 - sum(line['share'] for line in lines):.0%}",
            "other lines, collating and the loader",
        )
        yield Section("Hottest lines, for one uncompiled sample", [*map(row, lines), rest])
