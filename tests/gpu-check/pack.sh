#!/bin/sh
# pack.sh PROGRAMS FOLDER: lays out the GPU check in FOLDER, with the programs in PROGRAMS.
set -eu
programs=$(realpath "$1") root=$(realpath -m "$2/gpu-check")
cd "$(dirname "$0")/../.."
install -D -t "$(dirname "$root")" tests/gpu-check/run
install -D -s -t "$root/bin" "$programs/zwerm" "$programs/zwermd" "$programs/zwerm-torch"
{
    echo LICENSE docs/gpu.md agent/torch/libtorch-cuda.txt tests/python/pytest.ini
    find agent/python/zwerm tests/gpu-check -name '*.py'
    find tests/python/gpu -name 'test_*.py' ! -name test_gpu_check.py
    find tests/python -name '*.py' ! -name 'test_*'
} | xargs cp --parents -t "$root"
