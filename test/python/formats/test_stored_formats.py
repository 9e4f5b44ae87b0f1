"""Files that the first release wrote still open, and train to the numbers that they gave then."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

V1 = Path(__file__).parents[2] / "formats/v1"
TRAINING = ["--lr", 0.05, "--shuffle", "--seed", 3, "--steps", 6]


def call(*words):
    done = subprocess.run(
        [str(word) for word in words], capture_output=True, text=True, timeout=120, check=False
    )
    assert done.returncode == 0, done.stderr


def figures_in(path):
    rows = map(json.loads, path.read_text().splitlines())
    return [[row["step"], row["loss"], row["grad_norm"]] for row in rows]


def check_training(plan, folder, *flags, skipped=0):
    inputs = ["--weights", V1 / "model.safetensors", "--data", V1 / "data.safetensors"]
    call("hp-run", plan, *inputs, *TRAINING, "--metrics", folder / "metrics", *flags)
    expected = figures_in(V1 / "expected.jsonl")[skipped:]
    assert figures_in(folder / "metrics") == [pytest.approx(row, rel=1e-5) for row in expected]


@pytest.mark.parametrize("plan", ["one-rank.plan", "four-ranks.plan"])
def test_a_stored_plan(plan, tmp_path):
    check_training(V1 / plan, tmp_path)


def test_the_stored_ir(tmp_path):
    call("hp-opt", V1 / "model.mlir", "--mesh", "dp=1", "-o", tmp_path / "new.plan")
    check_training(tmp_path / "new.plan", tmp_path)


def test_the_stored_checkpoint(tmp_path):
    shutil.copytree(V1 / "step-00000003", tmp_path / "saved/step-00000003")
    check_training(V1 / "one-rank.plan", tmp_path, "--checkpoint", tmp_path / "saved", skipped=3)
