"""The examples on the manual's pages, each in a fresh interpreter."""

import re
from pathlib import Path

import pytest
from support import run_script

DOCS = Path(__file__).parents[2] / "docs"
TEXT = "".join((DOCS / f"{name}.md").read_text() for name in ("frameworks", "albumentations"))
EXAMPLES = re.findall(r"^```py\n(.*?)^```", TEXT, re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("number", range(len(EXAMPLES)))
def test_example(tmp_path, number):
    strict = "import stoker, warnings; warnings.simplefilter('error', stoker.StokerWarning)\n"
    run_script(tmp_path, strict + EXAMPLES[number])
