#!/usr/bin/env bash
# Windows' own Python and torch under Wine. It needs micromamba, and installs Wine and MinGW
# with apt-get if they are missing.
#   tests/wine.sh install TORCH     make .venv-wine, and build the extension for it
#   tests/wine.sh python ARGUMENTS  run that Python
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
home=$root/.venv-wine
python=$home/python
export WINEPREFIX=$home/prefix WINEDEBUG=-all LC_ALL=C.UTF-8
# NumPy needs the real ucrtbase, and Wine lacks a call that OpenMP makes for its affinity.
export WINEDLLOVERRIDES="mscoree=;mshtml=;winedbg.exe=d;ucrtbase=n,b" KMP_AFFINITY=disabled
export WINEPATH="Z:$python/Library/bin"
unset PYTHONDONTWRITEBYTECODE  # nothing was compiled when it was installed

if [ "$1" = python ]; then
    shift
    # Wine cannot give Python a file or a closed stream as its output.
    wine "$python/python.exe" "$@" </dev/null 2>&1 | cat
    exit
fi

if ! command -v wine >/dev/null || ! command -v x86_64-w64-mingw32-gcc >/dev/null; then
    apt-get update -qq
    apt-get install -y -qq --no-install-recommends wine wine64 gcc-mingw-w64-x86-64-win32
fi
packages=$python/Lib/site-packages
if [ ! -e "$home/ready" ]; then
    rm -rf "$home"
    micromamba create --quiet --yes --prefix "$python" --platform win-64 --channel conda-forge \
        python=3.11
    # pip would choose dependencies for Linux, so all are named.
    python3 -m pip install --quiet --target "$packages" --upgrade --no-deps --no-compile \
        --platform win_amd64 --python-version 3.11 --only-binary=:all: \
        "$2" filelock fsspec jinja2 markupsafe mpmath networkx sympy typing-extensions \
        numpy cloudpickle psutil rich markdown-it-py mdurl pygments threadpoolctl xxhash zlib-ng \
        pillow pytest pytest-timeout colorama iniconfig packaging pluggy
    wine winecfg -v win10 </dev/null
    touch "$home/ready"
fi
echo "Z:$root/src" > "$packages/stoker.pth"
x86_64-w64-mingw32-gcc -shared -std=c11 -O3 -ffp-contract=off -fno-trapping-math \
    -Wall -Wextra -Werror -DPy_LIMITED_API=0x030B0000 -DMS_WIN64 -isystem "$python/include" \
    "$root"/src/stoker/kernels/c/*.c "$python/python3.dll" -o "$root/src/stoker/kernels/_native.pyd"
