import os
import shutil
import sys
from functools import cache
from pathlib import Path

import pytest

# These tests share the models and the harnesses of the CPU's.
sys.path += [str(Path(__file__).parents[1] / name) for name in ("run", "train")]
pytest.register_assert_rewrite("cuda_harness", "run_harness", "train_harness")


@pytest.fixture(scope="session")
def exported(tmp_path_factory):
    """Gives a model's Subject, and exports each model once."""
    from train_harness import Subject

    return cache(lambda model: Subject(model, tmp_path_factory.mktemp(model.__name__)))


@pytest.fixture
def gpus(tmp_path, monkeypatch):
    """Makes `hp-run` stand for hp-run-emulated."""
    from cuda_harness import Gpus

    plain = Path(shutil.which("hp-run"))
    emulated = plain.parents[1] / "test" / "bin" / "hp-run-emulated"
    if not emulated.exists():
        pytest.skip("hp-run-emulated is not built: it needs nvcc, NCCL and a CPU-only libtorch")
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin" / "hp-run").symlink_to(emulated)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=os.pathsep)
    return Gpus(plain, tmp_path / "logs", monkeypatch)
