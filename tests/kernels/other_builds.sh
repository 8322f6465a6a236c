#!/usr/bin/env bash
# The kernels with warnings as errors: under ASan and UBSan, and for ARM under qemu.
# It needs Debian's gcc-aarch64-linux-gnu, libc6-dev-arm64-cross and qemu-user.
set -euo pipefail
cd "$(dirname "$0")/../.."
python="${1:-python3}"
sources=src/stoker/kernels/c
flags=(-std=c11 -O3 -ffp-contract=off -fno-trapping-math -Wall -Wextra -Werror)
mkdir -p build

headers="$("$python" -c 'import sysconfig; print(sysconfig.get_path("include"))')"
gcc "${flags[@]}" -g -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all \
    -shared -fPIC -isystem "$headers" "$sources"/*.c -lm -o build/_native.so
LD_PRELOAD="$(gcc -print-file-name=libasan.so)" ASAN_OPTIONS=detect_leaks=0 PYTHONMALLOC=malloc \
    "$python" tests/kernels/harness.py --extension build/_native.so --fuzz "${FUZZ:-2000}"

aarch64-linux-gnu-gcc "${flags[@]}" -static -I"$sources" tests/kernels/driver.c \
    "$sources"/{portable,neon,rearrange,repack,resize,steps}.c -lm -o build/driver
"$python" tests/kernels/harness.py --emulated "qemu-aarch64 build/driver" --cases 100
