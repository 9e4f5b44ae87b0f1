#!/usr/bin/env bash
# Exports, compiles and trains a small language model on two ranks. `./dev demo` runs this.
#
# usage: demo.sh FOLDER    with HyperPlan's tools on PATH
set -euo pipefail
examples=$(dirname "$(readlink -f "$0")")
mkdir -p "${1:?give a folder for the results}"
cd "$1"

show() {
  printf '\n$ %s\n' "$*"
  "$@"
}

show hp-export "$examples/byte_model.py:build" -o export
show python "$examples/byte_model.py" "$examples/ferry.txt" -o data.safetensors
show hp-opt export/model.mlir --mesh fsdp=2 -o model.plan
show hp-run model.plan --weights export --data data.safetensors --shuffle \
  --steps 200 --lr 3e-3 --warmup 10 --clip 1 --metrics metrics.jsonl --save trained

printf '\nThe plan, the metrics and the trained weights are in %s\n' "$PWD"
