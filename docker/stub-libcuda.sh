#!/bin/sh
# Usage: stub-libcuda.sh FOLDER    Builds a libcuda.so.1 from the pinned cuda.h, whose every
# function returns CUDA_ERROR_STUB_LIBRARY. With it a library loads, and a call reaches a driver.
set -eu
export ZIG_GLOBAL_CACHE_DIR="$(mktemp -d)"
cc="python -m ziglang cc -target $(uname -m)-linux-gnu"
mkdir -p "$1"
cd "$1"
$cc -E -x c /opt/venv/lib/python3*/site-packages/nvidia/cu13/include/cuda.h |
  sed -n 's/^ *CUresult  *\(cu[A-Za-z0-9_]*\) *(.*/int \1(void) { return 34; }/p' | sort -u >stub.c
$cc -O2 -s -shared -fPIC -nostdlib -Wl,-soname,libcuda.so.1 stub.c -o libcuda.so.1
rm -r stub.c "$ZIG_GLOBAL_CACHE_DIR"
python -c "import ctypes; assert ctypes.CDLL('./libcuda.so.1').cuInit(0) == 34"
