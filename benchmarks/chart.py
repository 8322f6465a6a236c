"""Draw the README's chart from the tables in docs/benchmarks.md."""

from pathlib import Path

import matplotlib
from matplotlib import pyplot

DOCS = Path(__file__).parents[1] / "docs"
BARS = {  # a table's row and column
    "MNIST, normalised": ("MNIST, normalised", "stoker"),
    "CIFAR-10 with crop and flip": ("CIFAR-10 with crop and flip", "stoker"),
    "Rows of a pandas frame": ("Rows of a pandas frame", "stoker"),
    "Hugging Face tokens": ("Tokens in Hugging Face `datasets`", "stoker"),
    "JPEG files, training, cached": ("Training", "Its later epochs"),
    "JPEG files, training, first epoch": ("Training", "stoker"),
    "The same under DALI (CPU, other pixels)": ("Training", "DALI"),
}


def ratio(row, column):
    header = None
    for line in (DOCS / "benchmarks.md").read_text().splitlines():
        cells = [cell.strip() for cell in line.strip("|").split("|")]
        header = (header or cells) if line.startswith("|") else None
        if header and cells[0] == row:
            return float(cells[header.index(column)].partition("(")[2].removesuffix("x)"))
    raise LookupError(row)


def main():
    matplotlib.use("agg")
    figure, plot = pyplot.subplots(figsize=(8, 3))
    colours = ["#9aa5b1" if "DALI" in name else "#c2410c" for name in BARS]
    bars = plot.barh(list(BARS), [ratio(*place) for place in BARS.values()], color=colours)
    plot.bar_label(bars, fmt="%.1fx", padding=3)
    plot.axvline(1, color="black", linewidth=0.8, linestyle=":")
    plot.invert_yaxis()
    plot.margins(x=0.08)
    plot.set_xlabel("stoker's samples a second, over torch's (dotted), on two cores")
    plot.spines[["top", "right"]].set_visible(False)
    figure.tight_layout()
    figure.savefig(DOCS / "speed.png", dpi=100)


if __name__ == "__main__":
    main()
