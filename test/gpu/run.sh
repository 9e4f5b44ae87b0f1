#!/usr/bin/env bash
# Builds the CUDA kernels, tests them on the first GPU, and times them. It needs nvcc, its host
# compiler and a python3 with a CUDA build of PyTorch. Arguments go to benchmark.py.
set -euo pipefail
cd "$(dirname "$0")/../.."

export HYPERPLAN_BUILD=${HYPERPLAN_BUILD:-$PWD/build/gpu}
export PYTHONPATH=$PWD/tools/python${PYTHONPATH:+:$PYTHONPATH}
out=$HYPERPLAN_BUILD
mkdir -p "$out/lib"
torch=$(python3 -c '
import sys, torch
if not torch.cuda.is_available():
    sys.exit(f"error: PyTorch {torch.__version__} sees no GPU. It must be a CUDA build.")
print(torch.__path__[0])')

kernels=(kernels/mhc/cuda/{Backward,Forward}.cu)
ops=(kernels/mhc/{Operands,Ops}.cpp tools/python/MhcLibrary.cpp test/gpu/WithoutCpu.cpp)
suite=(kernels/mhc/Reference.cpp test/unit/mhc/{CudaHardware,CudaTest,Problem,Suite}.cpp)
printf '#include <%s>\n' gtest/gtest.h hwy/base.h >"$out/probe.cpp"
if ! nvcc -std=c++20 -E "$out/probe.cpp" &>/dev/null; then
  echo "note: skipping the C++ suite, which needs GoogleTest and Highway's headers"
  suite=()
fi

objects() { for source; do echo "$out/$(basename "$source").o"; done; }
compile() {
  if [[ $1 == *.cu ]]; then
    nvcc --options-file kernels/mhc/cuda/nvcc.flags -I. -c "$1" -o "$(objects "$1")"
  else
    nvcc -std=c++20 -O1 -Xcompiler=-fPIC -DHP_WITH_CUDA -I. -isystem "$torch/include" \
      -c "$1" -o "$(objects "$1")"
  fi
}
# link OUTPUT SOURCE... FLAG...
link() {
  local output=$1 inputs=()
  for argument in "${@:2}"; do
    if [[ $argument == -* ]]; then inputs+=("$argument"); else inputs+=("$(objects "$argument")"); fi
  done
  nvcc -arch=sm_80 "${inputs[@]}" -o "$output"
}

compilers=()
for source in "${kernels[@]}" "${ops[@]}" "${suite[@]}"; do
  compile "$source" &
  compilers+=($!)
done
for compiler in "${compilers[@]}"; do wait "$compiler"; done
link "$out/lib/libhyperplan_mhc.so" "${kernels[@]}" "${ops[@]}" \
  -shared -L"$torch/lib" -ltorch_cpu -lc10

if ((${#suite[@]})); then
  link "$out/MhcCudaTest" "${kernels[@]}" "${suite[@]}" -lgtest_main -lgtest
  "$out/MhcCudaTest" --gtest_brief=1
fi
python3 test/gpu/test_mhc_cuda.py
python3 test/gpu/benchmark.py "$@"
