"""Finds and loads the shared library that holds the mHC kernels."""

import functools
import os
import shutil
from pathlib import Path
from typing import Any

import torch

from hyperplan.errors import HyperPlanError, summarize

_FILE = Path("lib/libhyperplan_mhc.so")


def _build_folders() -> list[Path]:
    """The one that HYPERPLAN_BUILD names, or else that of the tools on PATH and the clone's."""
    if named := os.environ.get("HYPERPLAN_BUILD"):
        return [Path(named)]
    runner = shutil.which("hp-run")
    on_path = [Path(runner).resolve().parents[1]] if runner else []
    return list(dict.fromkeys([*on_path, Path(__file__).resolve().parents[4] / "build"]))


@functools.cache
def kernels() -> Any:
    """The namespace of the library's ops. They have no derivatives: boundary.py adds those."""
    candidates = [folder / _FILE for folder in _build_folders()]
    path = next(filter(Path.exists, candidates), None)
    if path is None:
        raise HyperPlanError(
            f"the mHC kernels are not built: there is no {' or '.join(map(str, candidates))}",
            "run your command with ./dev exec, or build the CMake target hyperplan_mhc and put "
            "that build's bin folder on PATH",
        )
    try:
        torch.ops.load_library(str(path))
    except OSError as error:
        raise HyperPlanError(
            f"cannot load {path}: {summarize(error.__cause__ or error)}",
            f"build it against the PyTorch that is running, which is {torch.__version__}",
        ) from error
    return torch.ops.hyperplan_kernels
