"""The manual's table of what compiles. Run this under `.venv-vision` to rewrite it."""

import importlib
from collections import defaultdict
from pathlib import Path

from stoker.compiler import registry
from stoker.compiler.batch import containers
from stoker.compiler.batch.columns import NUMPY_SCALARS

PAGE = Path(__file__).parents[1] / "docs" / "compiler.md"
HEADER = "| Of | Once a batch | Once a sample, inside the compiled batch | Random draws "
HEADER += "| Deferred | File readers |\n"
COLUMNS = "batch", "loop", "draw", "lazy", "reader"
SUMMARISED = ["cv2", "imageio", "librosa", "nibabel", "scipy", "skimage", "soundfile", "torchaudio"]
"""The page describes these libraries in a table of its own, which is written by hand."""
SPELT = {
    "_io.BufferedReader": "io.BufferedReader",
    "": "builtins",
    "posixpath": "os.path",
    "functional": "transforms.functional",
    "_functional_pil": "transforms.functional",
}


def columns_of(op):
    effect = op.effect
    if effect and effect.reads_file is not None:
        yield "reader"
    elif op.lower is not None and op.inspects is None and op.function not in (type, hasattr):
        yield "lazy"
    if effect and effect.draws and op.batched:
        yield "draw"
    elif effect in (registry.PURE, registry.writes_to(0)):
        loops = op.batched in (None, containers.reduce)
        yield "loop" if loops and op.kernel is None else "batch"


def rows():
    for library in "pandas", "torchvision.transforms.v2":
        importlib.import_module(library)
    registry.load()
    inherited = {f"numpy.{kind.__name__}" for kind in NUMPY_SCALARS}
    names = defaultdict(lambda: defaultdict(set))
    for op in registry.OPS.values():
        owner, _, name = op.name.replace(" ", ".").rpartition(".")
        is_listed = owner not in inherited and "Transform" not in owner
        is_listed &= owner.partition(".")[0] not in SUMMARISED
        if is_listed and not name.startswith("_"):
            for column in columns_of(op):
                names[SPELT.get(owner, owner)][column].add(name)
    for owner, by_mode in sorted(names.items(), key=lambda pair: pair[0].lower()):
        cells = (", ".join(sorted(by_mode[mode])) for mode in COLUMNS)
        yield f"| `{owner}` | {' | '.join(cells)} |\n"


def page():
    return PAGE.read_text().partition(HEADER)[0] + HEADER + "|---" * 6 + "|\n" + "".join(rows())


if __name__ == "__main__":
    PAGE.write_text(page())
