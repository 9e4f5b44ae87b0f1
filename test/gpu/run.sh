#!/usr/bin/env bash
# Builds the runtime and the kernels, tests them on a GPU, and times them. It needs nvcc, its host
# compiler, a python3 with a CUDA build of PyTorch, and what prepare.py has written.
# `run.sh --help` lists the stages, and docs/gpu-tests.md explains them.
set -euo pipefail
root=$(readlink -f "$(dirname "$0")/../..")
export PYTHONPATH=$root/tools/python:$root/examples${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1
exec python3 "$root/test/gpu/stages.py" "$@"
