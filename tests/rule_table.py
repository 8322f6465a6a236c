"""The manual's table of what compiles. Run this under `.venv-vision` to rewrite it."""

import importlib
from collections import defaultdict
from pathlib import Path

from stoker.compiler import table
from stoker.compiler.forms import NUMPY_SCALARS

PAGE = Path(__file__).parents[1] / "docs" / "compiler.md"
HEADER = "| Of | Once a batch | Once a sample, inside the compiled batch | Random draws |\n"
SPELT = {"": "builtins", "posixpath": "os.path", "functional": "transforms.functional"}


def rows():
    for library in "pandas", "torchvision.transforms.v2":
        importlib.import_module(library)
    table.load_rules()
    inherited = {f"numpy.{kind.__name__}" for kind in NUMPY_SCALARS}
    names = defaultdict(lambda: defaultdict(set))
    for rule in table.RULES.values():
        owner, _, name = rule.name.replace(" ", ".").rpartition(".")
        if owner not in inherited and not name.startswith("_") and "Transform" not in owner:
            names[SPELT.get(owner, owner)][rule.mode].add(name)
    for owner, by_mode in sorted(names.items(), key=lambda pair: pair[0].lower()):
        cells = (", ".join(sorted(by_mode[mode])) for mode in ("batch", "loop", "draw"))
        yield f"| `{owner}` | {' | '.join(cells)} |\n"


def page():
    return PAGE.read_text().partition(HEADER)[0] + HEADER + "|---|---|---|---|\n" + "".join(rows())


if __name__ == "__main__":
    PAGE.write_text(page())
