#!/usr/bin/env bash
# Install stoker as a user would, from a wheel, an sdist and a git URL, and use it outside the
# checkout. The git URL gives the last commit, and the other two the working tree.
#
# tests/installed.sh [ENVIRONMENT]: borrow that virtual environment's torch (by default that of
# .venv, if there is one). All else is installed afresh, so a missing dependency shows.
set -euo pipefail
checkout="$(cd "$(dirname "$0")/.." && pwd)"
lender="$(realpath -m "${1:-$checkout/.venv}")"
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

pip() {
    venv/bin/pip --quiet --disable-pip-version-check "$@"
}

cp "$checkout/examples/demo.py" .
"${PYTHON:-python3}" -m venv venv
packages="$(echo venv/lib/*/site-packages)"
for part in "$lender/${packages#venv/}"/{torch,torch-*,torchgen,functorch,nvidia*,cuda*,triton*}; do
    if [[ -e $part ]]; then
        ln -s "$part" "$packages"
    fi
done

# The tools have a folder of their own, so that their dependencies do not stand in for stoker's.
pip install --no-compile --target tools build twine
PYTHONPATH="$PWD/tools" venv/bin/python -m build --outdir dist "$checkout" | tail -n 20
PYTHONPATH="$PWD/tools" venv/bin/python -m twine check --strict dist/*

pip install --no-compile "${TORCH:-torch}" "$(echo dist/*.whl)[demo]"
check yes

pip uninstall --yes stoker
pip install --no-cache-dir dist/*.tar.gz
check yes

pip uninstall --yes stoker
pip install "git+file://$checkout@$(git -C "$checkout" rev-parse HEAD)"
check yes

pip uninstall --yes stoker
CC=no-such-compiler pip install --no-cache-dir "git+file://$checkout"
check no
