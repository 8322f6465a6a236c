"""A report as one HTML file, with no script and nothing to fetch."""

from html import escape
from typing import Any

from stoker.doctor import charts
from stoker.doctor.sections import Section, sections
from stoker.sizes import printable

_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1f2933; background: #fff;
       max-width: 960px; margin: 24px auto; padding: 0 16px; }
h2 { font-size: 18px; margin: 28px 0 8px; overflow-wrap: anywhere; }
h3 { font-size: 14px; margin: 18px 0 4px; }
th { text-align: left; vertical-align: top; color: #616e7c; font-weight: 500;
     padding: 2px 18px 2px 0; white-space: nowrap; }
td { padding: 2px 0; overflow-wrap: anywhere; white-space: pre-wrap; }
.verdict td { font-size: 22px; font-weight: 700; color: #c2410c; line-height: 1; }
.change td, .result td { font-weight: 600; }
.aligned { font: 13px/1.4 ui-monospace, monospace; }
.aligned th { white-space: pre; }
.pair { display: grid; grid-template-columns: repeat(auto-fit, minmax(320px, 1fr)); gap: 0 24px; }
svg { width: 100%; height: auto; font-size: 12px; }
"""
_MARKED = ("verdict", "change", "result")


def _charts(loader: dict[str, Any]) -> str:
    memory = {
        name: [[t, size / 1e6] for t, size in points] for name, points in loader["memory"].items()
    }
    by_count = charts.lines(loader["throughput"], "workers", evenly=True)
    return (
        f"<h3>Timeline</h3>{charts.timeline(loader['timeline'])}<div class='pair'>"
        f"<div><h3>Samples a second by worker count</h3>{by_count}</div>"
        f"<div><h3>Memory over time (PSS, MB)</h3>{charts.lines(memory, 'seconds')}</div></div>"
    )


def _section(section: Section) -> str:
    rows = "".join(
        f"<tr class='{label if label in _MARKED else ''}'><th>{escape(label)}</th>"
        f"<td>{escape(printable(text))}</td></tr>"
        for label, text in section.rows
    )
    drawn = _charts(section.charts) if section.charts else ""
    table = f"<table class='{'aligned' * section.is_aligned}'>{rows}</table>"
    return f"<h2>{escape(printable(section.title))}</h2>{table}{drawn}"


def render(report: dict[str, Any]) -> str:
    return (
        "<!doctype html><html lang='en'><meta charset='utf-8'><title>stoker report</title>"
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        "<meta name='viewport' content='width=device-width, initial-scale=1'>"
        f"<style>{_STYLE}</style><body>{''.join(map(_section, sections(report)))}</body></html>"
    )
