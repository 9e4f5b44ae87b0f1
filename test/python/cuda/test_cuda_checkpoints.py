"""State that lies on GPUs is saved, loaded and guarded as it is on CPUs."""

import math

import pytest
import train_decoders as decoders
import train_models as models
from cuda_harness import CUDA, runner_of
from safetensors.torch import load_file, save_file


def test_a_checkpoint_resumes_on_gpus_and_on_cpus(gpus, exported, tmp_path):
    subject = exported(decoders.Dropout)
    runner = runner_of(subject, f"fsdp=2 {CUDA}", tmp_path)
    training = ["--shuffle", "--lr", 0.01, "--eps", 1e-3]
    runner.train(*training, plan="plan", steps=6)
    unbroken = runner.losses()

    training += ["--checkpoint", tmp_path / "checkpoints"]
    runner.train(*training, plan="plan", steps=2)
    assert "resuming after step 2" in runner.train(*training, plan="plan", steps=4)
    assert runner.losses() == unbroken[:4]

    runner = runner_of(subject, "dp=1", tmp_path)
    assert "resuming after step 4" in runner.train(*training, plan="plan", steps=6)
    assert runner.losses() == pytest.approx(unbroken, rel=1e-4)


def test_a_skipped_step_changes_no_weight_or_buffer(gpus, exported, tmp_path):
    runner = runner_of(exported(models.BatchNorm), f"dp=1 {CUDA}", tmp_path)
    data = load_file(runner.data)
    data["images"][8] = math.nan
    save_file(data, tmp_path / "data")
    for steps in (1, 2):
        flags = "--data", tmp_path / "data", "--save", tmp_path / str(steps)
        said = runner.train("--skip-non-finite", *flags, plan="plan", steps=steps)
    assert "the loss of step 2 is not a number, so the step is skipped" in said
    before, after = ((tmp_path / name / "model.safetensors").read_bytes() for name in "12")
    assert before == after
