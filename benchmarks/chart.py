"""Draw the README's chart from the tables in docs/benchmarks.md."""

import re
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib import pyplot

DOCS = Path(__file__).parents[1] / "docs"
SERIES = {"The swap": "#f59e0b", "With the cache": "#c2410c", "DALI (CPU, other pixels)": "#9aa5b1"}


def rows_under(first_heading):
    """Return the rows of the first table that has that heading first, by their names."""
    text = (DOCS / "benchmarks.md").read_text()
    lines = text[text.index(f"| {first_heading} |") :].partition("\n\n")[0].splitlines()
    header, _, *rows = ([cell.strip() for cell in x.strip("|").split("|")] for x in lines)
    return {row[0]: dict(zip(header, row, strict=True)) for row in rows}


def gains():
    """Return each recipe's gain over torch for each of the series that it has."""
    found, images = {}, rows_under("Samples a second | torch | DALI")
    for name in "Training", "Validation":
        cells = (images[name][column] for column in ("stoker", "Its later epochs", "DALI"))
        found[f"ImageFolder, {name.lower()}"] = [float(re.findall(r"\((.*)x", x)[0]) for x in cells]
    for name, row in rows_under("Recipe").items():
        if name != "Geometric mean":
            found[name] = [float(row["The swap"]), float(row["Cache, later epochs"])]
    return found


def main():
    matplotlib.use("agg")
    found = gains()
    figure, plot = pyplot.subplots(figsize=(8, 7.5))
    for at, (label, colour) in enumerate(SERIES.items()):
        places, values = np.array(
            [(y, x[at]) for y, x in enumerate(found.values()) if len(x) > at]
        ).T
        bars = plot.barh(places + 0.3 * (at - 0.5), values, 0.3, color=colour, label=label)
        plot.bar_label(bars, fmt="%.1f", padding=2, fontsize=8)
    plot.set_yticks(range(len(found)), found)
    plot.axvline(1, color="black", linewidth=0.8, linestyle=":")
    plot.invert_yaxis()
    plot.margins(x=0.06, y=0.01)
    plot.legend(frameon=False, loc="center right")
    plot.set_xlabel("Times as fast as torch's loader (dotted)")
    plot.spines[["top", "right"]].set_visible(False)
    figure.tight_layout()
    figure.savefig(DOCS / "speed.png", dpi=100)


if __name__ == "__main__":
    main()
