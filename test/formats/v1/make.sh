#!/usr/bin/env bash
# How release 0.1.0 made the files beside this one: ./dev exec test/formats/v1/make.sh
#
# Never make them again. They stand for users' files, which later releases must open and train to
# the same numbers (test/python/formats). A new version of a format gets a folder of its own.
set -euo pipefail
cd -P "$(dirname "$0")"
if [[ -e step-00000003 ]]; then
  echo "error: the files of version 1 exist, and must stay as they were released." >&2
  exit 1
fi
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

hp-export model.py:make -o "$work/export"
sed "s|$PWD/||g" "$work/export/model.mlir" >model.mlir
cp "$work/export/model.safetensors" .
python -c 'import model, safetensors.torch, torch
torch.manual_seed(1)
safetensors.torch.save_file(model.rows(10), "data.safetensors")'

hp-opt model.mlir --mesh dp=1 -o one-rank.plan
hp-opt model.mlir --mesh pp=2,fsdp=2 --microbatches 2 -o four-ranks.plan

flags=(--weights model.safetensors --data data.safetensors --lr 0.05 --shuffle --seed 3)
hp-run one-rank.plan "${flags[@]}" --steps 6 --metrics "$work/metrics.jsonl"
sed -E 's/,"lr".*/}/' "$work/metrics.jsonl" >expected.jsonl
hp-run four-ranks.plan "${flags[@]}" --steps 3 --checkpoint "$work/checkpoint"
cp -rT "$work/checkpoint/step-00000003" step-00000003
