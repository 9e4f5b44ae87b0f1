"""Where the GPU tests' inputs, products and libraries lie."""

import importlib.util
import os
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
INPUTS = Path(os.environ.get("HYPERPLAN_GPU_INPUTS", ROOT / "build/gpu-inputs")).resolve()
BUILD = Path(os.environ.get("HYPERPLAN_BUILD", ROOT / "build/gpu")).resolve()

RUNNER = BUILD / "bin/hp-run"
MHC_LIBRARY = BUILD / "lib/libhyperplan_mhc.so"
OPS_LIBRARY = BUILD / "lib/libhyperplan_ops.so"
PRODUCTS = (RUNNER, MHC_LIBRARY, OPS_LIBRARY)


def torch_and_nccl():
    """The folders of their wheels. Importing PyTorch to ask it would take seconds."""
    spec = importlib.util.find_spec("torch")
    torch = Path(spec.origin).parent if spec else None
    if not (torch and (torch / "lib/libtorch_cuda.so").exists()):
        sys.exit(f"error: {sys.executable} has no CUDA build of PyTorch; install one with pip")
    nccl = torch.parent / "nvidia/nccl"
    if not (nccl / "include/nccl.h").exists():
        sys.exit(f"error: {nccl} is missing; install PyTorch with pip, with its dependencies")
    return torch, nccl
