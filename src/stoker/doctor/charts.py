"""The page's charts, as inline SVG."""

import math
from collections.abc import Mapping, Sequence
from html import escape

Points = Sequence[Sequence[float]]

_COLOURS = ("#c2410c", "#2563eb", "#15803d", "#7c3aed")
_GREY, _GRID = "#616e7c", "#e4e7eb"
_MAX_LANES = 18
_NOTHING = "<p>Nothing was measured: the run was too short, or had no workers.</p>"


def _ticks(most: float) -> list[float]:
    """Return round numbers from 0 to at least `most`."""
    most = most or 1.0
    unit = 10.0 ** math.floor(math.log10(most / 5))
    step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor * 5 >= most)
    return [step * i for i in range(math.ceil(most / step) + 1)]


def _text(x: float, y: float, text: str, anchor: str = "middle", colour: str = _GREY) -> str:
    place = f"x='{x:.1f}' y='{y:.1f}' text-anchor='{anchor}'"
    return f"<text {place} fill='{colour}'>{escape(text)}</text>"


def _rule(x1: float, y1: float, x2: float, y2: float) -> str:
    return f"<path d='M{x1:.1f} {y1:.1f}L{x2:.1f} {y2:.1f}' stroke='{_GRID}'/>"


def _svg(width: int, height: int, parts: list[str]) -> str:
    return f"<svg role='img' viewBox='0 0 {width} {height}'>{''.join(parts)}</svg>"


def timeline(lanes: Mapping[str, Points]) -> str:
    if not (end := max((span[1] for spans in lanes.values() for span in spans), default=0)):
        return _NOTHING
    shown, left, width, row = list(lanes.items())[:_MAX_LANES], 96, 840, 18
    bottom, parts = row * len(shown), []
    for tick in (tick for tick in _ticks(end) if tick <= end):
        x = left + width * tick / end
        parts += [_rule(x, 0, x, bottom), _text(x, bottom + 14, f"{tick:g} s")]
    for place, (name, spans) in enumerate(shown):
        y, colour = row * place, _COLOURS[place > 0]
        parts.append(_text(left - 8, y + 13, name, "end"))
        boxes = "".join(
            f"M{left + width * start / end:.2f} {y + 3}h{width * (stop - start) / end:.2f}v12"
            f"H{left + width * start / end:.2f}z"
            for start, stop in spans
        )
        parts.append(f"<path d='{boxes}' fill='{colour}'/>")
    if hidden := len(lanes) - len(shown):
        parts.append(_text(left, bottom + 30, f"and {hidden} more workers", "start"))
    return _svg(960, bottom + (36 if hidden else 20), parts)


def lines(series: Mapping[str, Points], unit: str, *, evenly: bool = False) -> str:
    """Draw a line chart. With `evenly`, the x values are spaced equally, whatever their size."""
    shown = [(name, points) for name, points in series.items() if points][: len(_COLOURS)]
    if not shown:
        return _NOTHING
    xs = sorted({point[0] for _, points in shown for point in points})
    across = xs if evenly else _ticks(xs[-1])
    up = _ticks(max(point[1] for _, points in shown for point in points))
    left, width, top, height = 70, 380, 26, 140

    def at(x: float, y: float) -> tuple[float, float]:
        share = (xs.index(x) + 0.5) / len(xs) if evenly else x / across[-1]
        return left + width * share, top + height * (1 - y / up[-1])

    parts = [_text(left + width / 2, top + height + 32, unit)]
    parts += [_text(at(x, 0)[0], top + height + 16, f"{x:g}") for x in across]
    for tick in up:
        y = at(across[0], tick)[1]
        parts += [_rule(left, y, left + width, y), _text(left - 6, y + 4, f"{tick:,.10g}", "end")]
    legend = float(left)
    for (name, points), colour in zip(shown, _COLOURS, strict=False):
        places = [at(x, y) for x, y in points]
        path = " ".join(f"{x:.1f},{y:.1f}" for x, y in places)
        parts.append(f"<polyline points='{path}' fill='none' stroke='{colour}' stroke-width='2'/>")
        if len(places) <= 20:
            parts += [
                f"<circle cx='{x:.1f}' cy='{y:.1f}' r='3.5' fill='{colour}'/>" for x, y in places
            ]
        parts.append(_text(legend, 12, name, "start", colour))
        legend += 7 * len(name) + 16
    return _svg(468, top + height + 38, parts)
