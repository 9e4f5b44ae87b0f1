"""Steps whose loss or gradient is not finite, because of one sample on one rank."""

import math

import pytest
import torch
from run_harness import Runner, call, the_message
from safetensors.torch import load_file, save_file
from torch import nn

import hyperplan

BATCH, WIDTH, STEPS = 4, 16, 7
PLANS = {"fsdp=2": [], "pp=2": ["--microbatches", "2", "--split", "second"]}
# By the step: the input, what its last row gets, and what is then said.
FLAWS = {
    2: ("x", math.nan, "the loss of step {} is not a number"),
    4: ("offset", math.inf, "the loss of step {} is infinite"),
    5: ("scale", 0.0, "the gradient norm of step {} is not a number"),
}


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.register_buffer("mean", torch.zeros(WIDTH))
        self.register_buffer("calls", torch.zeros((), dtype=torch.int64))

    def forward(self, x, offset, scale):
        """`offset` spoils the loss alone, and a `scale` of 0 the gradients alone."""
        hidden = self.first(x).tanh()
        out = self.second(hidden - self.mean)
        self.mean.lerp_(hidden.detach().mean(0), 0.3)
        self.calls += 1
        return ((out.square().sum(-1) * scale).sqrt() + offset).mean()


def make_model():
    torch.manual_seed(0)
    return Model()


def make_data(flaws):
    torch.manual_seed(1)
    rows = STEPS * BATCH
    data = {
        "x": torch.randn(rows, WIDTH),
        "offset": torch.rand(rows),
        "scale": torch.rand(rows) + 1,
    }
    for step, (name, value, _) in flaws.items():
        data[name][step * BATCH - 1] = value
    return data


def batch_of(data, step):
    return {name: rows[(step - 1) * BATCH : step * BATCH] for name, rows in data.items()}


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    folder = tmp_path_factory.mktemp("non_finite")
    hyperplan.export(make_model(), batch_of(make_data({}), 1), folder)
    plans = {mesh: folder / f"{mesh}.plan" for mesh in PLANS}
    for mesh, flags in PLANS.items():
        done = call(["hp-opt", folder / "model.mlir", "--mesh", mesh, *flags, "-o", plans[mesh]])
        assert done.returncode == 0, done.stderr
    return folder, plans


def runner_with(flaws, compiled, folder):
    export, plans = compiled
    save_file(make_data(flaws), folder / "data.safetensors")
    return Runner(export, folder / "data.safetensors", plans, folder)


def train_in_pytorch(data, clip):
    model, losses = make_model(), []
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    for step in range(1, STEPS + 1):
        before = {name: buffer.clone() for name, buffer in model.named_buffers()}
        optimizer.zero_grad()
        loss = model(**batch_of(data, step))
        loss.backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), clip)
        if loss.isfinite() and norm.isfinite():
            optimizer.step()
        else:
            model.load_state_dict(before, strict=False)
        losses.append(loss.item() if loss.isfinite() else None)
    return losses, model.state_dict()


@pytest.mark.parametrize(("plan", "clip"), [("fsdp=2", 0.5), ("pp=2", None)])
def test_skipped_steps_change_nothing(compiled, tmp_path, plan, clip):
    runner = runner_with(FLAWS, compiled, tmp_path)
    flags = ["--skip-non-finite", "--lr", 0.01, "--poison", "--save", tmp_path / "saved"]
    said = runner.train(*flags, *(["--clip", clip] if clip else []), plan=plan, steps=STEPS)
    losses, state = train_in_pytorch(make_data(FLAWS), clip or math.inf)
    assert runner.losses() == pytest.approx(losses, rel=1e-5)
    assert state["calls"] == STEPS - len(FLAWS)
    torch.testing.assert_close(load_file(tmp_path / "saved/model.safetensors"), state)
    for step, (_, _, message) in FLAWS.items():
        assert said.count(f"warning: {message.format(step)}, so the step is skipped") == 1


@pytest.mark.parametrize("plan", PLANS)
@pytest.mark.parametrize("flaw", FLAWS.values(), ids=lambda flaw: flaw[0])
def test_otherwise_the_job_stops(compiled, tmp_path, plan, flaw):
    runner = runner_with({3: flaw}, compiled, tmp_path)
    done = call(runner.command("--save", tmp_path / "saved", plan=plan, steps=STEPS))
    assert done.returncode == 1
    assert flaw[2].format(3) in the_message(done.stderr)
    assert "--skip-non-finite" in done.stderr
    assert len(runner.rows()) == 3
    assert not (tmp_path / "saved").exists()


def test_a_resumed_job_remembers_its_skipped_steps(compiled, tmp_path):
    runner = runner_with(FLAWS, compiled, tmp_path)
    flags = ["--skip-non-finite", "--lr", 0.01, "--checkpoint", tmp_path / "checkpoints"]
    runner.train(*flags, steps=4)
    assert "resuming after step 4" in runner.train(*flags, steps=STEPS)
    losses, _ = train_in_pytorch(make_data(FLAWS), math.inf)
    assert runner.losses() == pytest.approx(losses, rel=1e-5)
