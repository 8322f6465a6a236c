"""Writes a report to the terminal, as JSON and as HTML."""

import errno
import json
import sys
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from rich.console import Console
from rich.table import Table
from rich.text import Text

from stoker.doctor import page
from stoker.doctor.sections import Section, sections
from stoker.sizes import printable


class Destinations(NamedTuple):
    """Where to write the reports: file names, or "-" for standard output."""

    json: str | None
    html: str | None


def _show(section: Section, console: Console) -> None:
    console.print(Text(f"\n{printable(section.title)}", "bold"), soft_wrap=True)
    if section.is_aligned or not console.is_terminal:
        width = max((len(label) + 2 for label, _ in section.rows if label), default=0)
        for label, text in section.rows:
            console.print(Text(f"  {printable(label):{width}}{printable(text)}"), soft_wrap=True)
        return
    table = Table.grid(padding=(0, 2))
    table.add_column(style="cyan", no_wrap=True)
    table.add_column(overflow="fold")
    for label, text in section.rows:
        style = "bold" if label in ("verdict", "change", "result") else ""
        table.add_row(Text(printable(label)), Text(printable(text), style))
    console.print(table)


def deliver(report: dict[str, Any], to: Destinations, stream: TextIO) -> None:
    console = Console(file=sys.stderr if "-" in to else stream, highlight=False)
    for section in sections(report):
        _show(section, console)
    files = ("--json", to.json, lambda x: json.dumps(x, indent=1)), ("--html", to.html, page.render)
    for flag, name, render in files:
        try:
            if name == "-":
                print(render(report), flush=True)
            elif name is not None:
                Path(name).write_text(render(report), encoding="utf-8", errors="backslashreplace")
                console.print(Text(f"Wrote {printable(name)}"), soft_wrap=True)
        except OSError as error:
            full = error.errno in (errno.ENOSPC, errno.EDQUOT)
            remedy = f"Free some space, or give {flag}" if full else f"Give {flag}"
            where = "standard output" if name == "-" else name
            text = f"stoker could not write {where}: {error.strerror}. {remedy} a file elsewhere."
            console.print(Text(printable(text)), soft_wrap=True)
