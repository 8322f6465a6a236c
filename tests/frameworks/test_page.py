"""The examples on the manual page, each in a fresh interpreter."""

import re
from pathlib import Path

import pytest
from support import run_script

PAGE = Path(__file__).parents[2] / "docs" / "frameworks.md"
EXAMPLES = re.findall(r"^```py\n(.*?)^```", PAGE.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("number", range(len(EXAMPLES)))
def test_example(tmp_path, number):
    strict = "import stoker, warnings; warnings.simplefilter('error', stoker.StokerWarning)\n"
    run_script(tmp_path, strict + EXAMPLES[number])
