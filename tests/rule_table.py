"""The manual's table of supported functions. Run this under `.venv-vision` to rewrite it."""

import importlib
from collections import defaultdict
from pathlib import Path

from stoker.compiler import registry

PAGE = Path(__file__).parents[1] / "docs" / "functions.md"
HEADER = "| Library | Vectorised | Random draws | Fused | File readers |\n"
COLUMNS = "vectorised", "draw", "fused", "reader"
LIBRARIES = {
    "`random`": ["random"],
    "NumPy": ["numpy"],
    "torch": ["torch"],
    "Pillow": ["PIL"],
    "torchvision": ["torchvision", "functional", "_functional_pil", "v2"],
}
"""Each row's prefixes of entries' names. The page summarises the other libraries in prose."""


def columns_of(op):
    effect = op.effect
    if effect and effect.reads_file is not None:
        yield "reader"
    elif op.lower is not None and op.inspects is None and not (effect and effect.draws):
        yield "fused"
    if effect and effect.draws and op.batched:
        yield "draw"
    elif effect in (registry.PURE, registry.writes_to(0)):
        yield "vectorised"


def rows():
    importlib.import_module("torchvision.transforms.v2")
    assert registry.lowerings_hold()  # which loads the entries, and gives some their lowerings
    names = defaultdict(set)
    for op in registry.OPS.values():
        owner, _, name = op.name.replace(" ", ".").rpartition(".")
        is_internal = name.startswith("_") or name == "forward" or "Transform" in owner
        if not is_internal:
            for column in columns_of(op):
                names[owner.partition(".")[0], column].add(name)
    for library, prefixes in LIBRARIES.items():
        cells = ({x for prefix in prefixes for x in names[prefix, column]} for column in COLUMNS)
        yield f"| {library} | {' | '.join(', '.join(sorted(cell)) for cell in cells)} |\n"


def page():
    return PAGE.read_text().partition(HEADER)[0] + HEADER + "|---" * 5 + "|\n" + "".join(rows())


if __name__ == "__main__":
    PAGE.write_text(page())
