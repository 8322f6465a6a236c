"""The manual's table of what compiles. Run this under `.venv-vision` to rewrite it."""

import importlib
from collections import defaultdict
from pathlib import Path

from stoker.compiler import registry
from stoker.compiler.batch import containers, steps
from stoker.compiler.batch.columns import NUMPY_SCALARS

PAGE = Path(__file__).parents[1] / "docs" / "compiler.md"
HEADER = "| Of | Once a batch | Once a sample, inside the compiled batch | Random draws |\n"
SPELT = {"": "builtins", "posixpath": "os.path", "functional": "transforms.functional"}


def column_of(op):
    if op.effect.draws:
        return "draw"
    if op.effect.reads_file is not None or op.effect.waits:
        return None
    loops = op.batched in (None, containers.reduce, steps.tolist)
    return "loop" if loops and op.kernel is None else "batch"


def rows():
    for library in "pandas", "torchvision.transforms.v2":
        importlib.import_module(library)
    registry.load()
    inherited = {f"numpy.{kind.__name__}" for kind in NUMPY_SCALARS}
    names = defaultdict(lambda: defaultdict(set))
    for op in registry.OPS.values():
        owner, _, name = op.name.replace(" ", ".").rpartition(".")
        is_listed = owner not in inherited and "Transform" not in owner and op.effect is not None
        if is_listed and not name.startswith("_") and (column := column_of(op)):
            names[SPELT.get(owner, owner)][column].add(name)
    for owner, by_mode in sorted(names.items(), key=lambda pair: pair[0].lower()):
        cells = (", ".join(sorted(by_mode[mode])) for mode in ("batch", "loop", "draw"))
        yield f"| `{owner}` | {' | '.join(cells)} |\n"


def page():
    return PAGE.read_text().partition(HEADER)[0] + HEADER + "|---|---|---|---|\n" + "".join(rows())


if __name__ == "__main__":
    PAGE.write_text(page())
