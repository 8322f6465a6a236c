"""The manual's examples that need optional libraries, each in a fresh interpreter."""

import re
from pathlib import Path

import pytest
from support import run_script

DOCS = Path(__file__).parents[2] / "docs"
TEXT = "".join(page.read_text() for page in sorted(DOCS.glob("*.md")) if page.stem != "ray")
EXAMPLES = re.findall(r"^```py\n(.*?)^```", TEXT, re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("number", range(len(EXAMPLES)))
def test_example(tmp_path, number):
    strict = "import stoker, warnings; warnings.simplefilter('error', stoker.StokerWarning)\n"
    run_script(tmp_path, strict + EXAMPLES[number])
