#!/usr/bin/env bash
# Install stoker as a user would, from a wheel and from a git URL, and use it outside the checkout.
# The git URL gives the last commit, and the wheel the working tree.
set -euo pipefail
checkout="$(cd "$(dirname "$0")/.." && pwd)"
scratch="$(mktemp -d)"
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
unset PYTHONPATH PYTHONDONTWRITEBYTECODE

check() {
    venv/bin/python - <<'PYTHON'
import sys
from pathlib import Path

import stoker

package = Path(stoker.__file__).parent
assert package.is_relative_to(sys.prefix), f"stoker was imported from {package}"
assert (package / "py.typed").exists(), "py.typed is not installed"
PYTHON
    venv/bin/python demo.py --epochs 1
    venv/bin/stoker --help
}

cp "$checkout/examples/demo.py" .
"${PYTHON:-python3}" -m venv venv
venv/bin/pip wheel --quiet --no-deps --wheel-dir wheels "$checkout"
venv/bin/pip install --quiet --no-compile "${TORCH:-torch}" "$(echo wheels/stoker-*.whl)[demo]"
check

venv/bin/pip uninstall --quiet --yes stoker
venv/bin/pip install --quiet "stoker[demo] @ git+file://$checkout@$(git -C "$checkout" rev-parse HEAD)"
check
