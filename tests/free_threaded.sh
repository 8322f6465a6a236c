#!/usr/bin/env bash
# Install stoker on free-threaded Python, with the extension and without a compiler.
# torch is left out, since only its CUDA build of several GB exists for that Python on Linux.
set -euo pipefail
checkout="$(cd "$(dirname "$0")/.." && pwd)"
scratch="$(mktemp -d)"
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
unset PYTHONPATH PYTHON_GIL

micromamba create --quiet --yes --prefix "$scratch/env" --channel conda-forge \
    python-freethreading=3.14 pip

# install: from a fresh copy, so that no earlier build is reused.
install() {
    rm -rf source && mkdir source
    git -C "$checkout" ls-files -z src setup.py pyproject.toml README.md LICENSE |
        tar -C "$checkout" --null --files-from - -c | tar -C source -x
    env/bin/python -m pip install --quiet --no-deps --no-compile --force-reinstall ./source
    kernels="$(echo env/lib/python3.*t/site-packages/stoker/kernels)"
    test -f "$kernels/pixels.py"
}

install
PYTHONPATH="$kernels" env/bin/python -W error - <<'PYTHON'
import random
import sys
from concurrent.futures import ThreadPoolExecutor

import _native

assert not sys._is_gil_enabled(), "the extension turned the GIL on"


def grey(version, seed):
    source, target = random.Random(seed).randbytes(4 << 16), bytearray(4 << 16)
    images = (memoryview(x).cast("B", (256, 256, 4)) for x in (source, target))
    _native.apply(version, "grey", *images, ())
    return target[::4]


expected = [grey(_native.VERSIONS[0], seed) for seed in range(64)]
with ThreadPoolExecutor(8) as threads:
    assert list(threads.map(grey, [_native.VERSIONS[-1]] * 64, range(64))) == expected
PYTHON

CC=no-such-compiler install
test -z "$(find "$kernels" -name '_native*')"
