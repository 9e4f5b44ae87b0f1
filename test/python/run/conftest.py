import re

import pytest
import run_model
import torch
from run_harness import Runner, call
from safetensors.torch import save_file

import hyperplan

PLANS = {
    "dp=1": [],
    "fsdp=2": [],
    "dp=2,fsdp=2": ["--microbatches", "2"],
    "dp=2,pp=2": ["--microbatches", "4"],
}


@pytest.fixture(scope="session")
def run_inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    export, data = folder / "export", folder / "data.safetensors"
    hyperplan.export(*run_model.make(), export)
    torch.manual_seed(1)
    # Two and a half batches, so that the third step wraps round.
    save_file(run_model.rows(20), data)
    plans = {mesh: folder / f"{mesh}.plan" for mesh in PLANS}
    for mesh, flags in PLANS.items():
        done = call(["hp-opt", export / "model.mlir", "--mesh", mesh, *flags, "-o", plans[mesh]])
        assert done.returncode == 0, done.stderr
    return export, data, plans


@pytest.fixture(scope="session")
def unchecked_plan(run_inputs):
    """For fsdp=2, without the vocabulary's bounds, so that a bad token gets as far as its op."""
    export = run_inputs[0]
    source, plan = export.with_name("unchecked.mlir"), export.with_name("unchecked.plan")
    source.write_text(re.sub(r", hp\.inputs = {.*}}", "}", (export / "model.mlir").read_text()))
    done = call(["hp-opt", source, "--mesh", "fsdp=2", "-o", plan])
    assert done.returncode == 0, done.stderr
    return plan


@pytest.fixture
def runner(run_inputs, tmp_path):
    return Runner(*run_inputs, tmp_path)
