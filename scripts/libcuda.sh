#!/bin/bash
# Puts NVIDIA's real driver library in .tools/cuda for the tests. It loads without a GPU.
set -euo pipefail

prefix=$(realpath "$(dirname "$0")/..")/.tools/cuda
[[ -e $prefix/cuda-compat/libcuda.so.1 ]] && exit
if ! command -v micromamba >/dev/null; then
    echo "micromamba is not installed, so the tests that need NVIDIA's libcuda will be skipped." >&2
    exit
fi
echo "Fetching NVIDIA's libcuda from conda-forge" >&2
# cuda-compat itself is empty: the files are in the package that it depends on. --always-copy gives this checkout
# a file of its own, where a hard link into the package cache would share its probes with every other checkout.
micromamba create --quiet --yes --prefix "$prefix" --override-channels --channel conda-forge \
    --no-deps --always-copy cuda-compat-impl=595 ||
    echo "It could not be fetched, so the tests that need it will be skipped." >&2
