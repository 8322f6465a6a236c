#!/usr/bin/env bash
# Install stoker as a user would, from a wheel and from a git URL, and use it outside the checkout.
# The git URL gives the last commit, and the wheel the working tree.
set -euo pipefail
checkout="$(cd "$(dirname "$0")/.." && pwd)"
scratch="$(mktemp -d)"
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
unset PYTHONPATH PYTHONDONTWRITEBYTECODE

# check yes|no: whether the C extension should be there.
check() {
    venv/bin/python - "$1" <<'PYTHON'
import sys
from pathlib import Path

import stoker

package = Path(stoker.__file__).parent
assert package.is_relative_to(sys.prefix), f"stoker was imported from {package}"
assert (package / "py.typed").exists(), "py.typed is not installed"

from PIL import Image
from torch.utils.data import DataLoader

Image.effect_noise((90, 60), 40).save("noise.jpg")
Path("pictures.py").write_text("""
import numpy as np
from PIL import Image

class Pictures:
    def __len__(self):
        return 4

    def __getitem__(self, i):
        return np.array(Image.open("noise.jpg").resize((32, 32 + i)))[i:]
""")
from pictures import Pictures

loader = stoker.DataLoader(Pictures(), 4)
assert next(iter(loader)).equal(next(iter(DataLoader(Pictures(), 4))))
explanation = loader.explain()
assert explanation.compiled == (sys.argv[1] == "yes"), explanation
assert ("without its C extension" in str(explanation)) == (sys.argv[1] == "no"), explanation
PYTHON
    venv/bin/python demo.py --epochs 1
    venv/bin/stoker --help
}

cp "$checkout/examples/demo.py" .
"${PYTHON:-python3}" -m venv venv
venv/bin/pip wheel --quiet --no-deps --wheel-dir wheels "$checkout"
venv/bin/pip install --quiet --no-compile "${TORCH:-torch}" "$(echo wheels/stoker-*.whl)[demo]"
check yes

venv/bin/pip uninstall --quiet --yes stoker
venv/bin/pip install --quiet "git+file://$checkout@$(git -C "$checkout" rev-parse HEAD)"
check yes

venv/bin/pip uninstall --quiet --yes stoker
CC=no-such-compiler venv/bin/pip install --quiet --no-cache-dir "git+file://$checkout"
check no
