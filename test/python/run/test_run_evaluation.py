"""An evaluation gives the loss that PyTorch does with the whole data set as one batch."""

import json

import pytest
import torch
import torch.nn.functional as F
from run_harness import Runner, call, the_message
from safetensors.torch import save_file
from torch import nn

import hyperplan

VOCABULARY, WIDTH, LENGTH = 23, 16, 6


class Model(nn.Module):
    """Its loss has a mean over labels, the root of a mean over samples, a sum, and a constant."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)
        self.norm, self.drop = nn.BatchNorm1d(WIDTH), nn.Dropout(0.5)
        self.norm.running_mean.normal_()

    def forward(self, ids, labels, target):
        x = self.drop(self.norm(self.embed(ids).mT).mT)
        x = x + self.down(self.up(x).relu())
        tokens = F.cross_entropy(self.head(x).flatten(0, 1), labels.flatten())
        error = F.mse_loss(x.mean(1), target).sqrt()
        return tokens + error + x.square().sum() / 1000 + self.head.bias.square().sum()


def rows(count):
    ids, labels = torch.randint(VOCABULARY, (2, count, LENGTH))
    labels = labels.masked_fill(torch.rand(count, LENGTH) < torch.rand(count, 1), -100)
    # The first batch has no label at all.
    labels[1 : count - 2][:8] = -100
    labels[0] = -100 if count > 16 else 1
    return {"ids": ids.clone(), "labels": labels, "target": torch.randn(count, WIDTH)}


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    torch.manual_seed(0)
    model, folders = Model(), {batch: tmp_path_factory.mktemp("export") for batch in (1, 8)}
    for batch, folder in folders.items():
        hyperplan.export(model, rows(8), folder)
        hyperplan.export_evaluation(model, rows(batch), folder)
    assert model.drop.training
    return model.eval(), folders


def runner_for(export, folder, *flags):
    plan, report = folder / "plan", folder / "report.json"
    done = call(["hp-opt", export / "eval.mlir", "--mesh", *flags, "-o", plan, "--report", report])
    assert done.returncode == 0, done.stderr
    return Runner(export, folder / "data", {"eval": plan}, folder)


@pytest.mark.parametrize(
    ("batch", "mesh", "counts"),
    [
        (1, "dp=1", [5]),
        (8, "dp=1", [3, 16, 21]),
        (8, "fsdp=2 --microbatches 2", [21]),
        (8, "tp=2,cp=2", [13]),
        (8, "dp=2,pp=2 --microbatches 4", [13]),
    ],
)
def test_each_sample_counts_once(exports, tmp_path, batch, mesh, counts):
    model, folders = exports
    runner = runner_for(folders[batch], tmp_path, *mesh.split())
    for count in counts:
        save_file(data := rows(count), runner.data)
        done = call(runner.command("--poison", plan="eval", steps=None))
        assert done.returncode == 0, done.stderr
        [result] = runner.rows()
        assert json.loads(done.stdout) == result
        assert result["samples"] == count
        assert result["loss"] == pytest.approx(model(**data).item(), rel=2e-6)


def test_only_weights_are_kept_and_nothing_is_trained(exports, tmp_path):
    model, folders = exports
    runner = runner_for(folders[8], tmp_path, "dp=1")
    [stage] = json.loads((tmp_path / "report.json").read_text())["stages"]
    assert stage["state_bytes"] < 1.5 * sum(weight.nbytes for weight in model.parameters())

    save_file(data := rows(21), runner.data)
    assert "--steps is for training" in runner.refusal(plan="eval")
    message = runner.refusal("--save", tmp_path / "out", plan="eval", steps=None)
    assert "--save is for training" in message
    data["target"][9] = torch.nan
    save_file(data, runner.data)
    done = call(runner.command(plan="eval", steps=None))
    assert done.returncode == 1
    assert "the loss of the 21 samples is not a number" in the_message(done.stderr)


def test_training_needs_its_steps(runner):
    assert "--steps is required" in runner.refusal(steps=None)


class Scored(nn.Linear):
    def __init__(self, loss):
        super().__init__(3, 3)
        self.loss = loss

    def forward(self, x):
        return self.loss(super().forward(x))


@pytest.mark.parametrize(
    ("loss", "cause"),
    [
        (lambda y: (y @ y.T).mean(), "'aten.mm.default' mixes the samples"),
        (lambda y: (y - y.mean(0)).square().mean(), "'aten.sub.Tensor' mixes the samples"),
        (lambda y: (y.softmax(0) * y).mean(), "mixes the samples"),
        (lambda y: y.amax(), "mixes the samples"),
        (lambda y: (y / len(y)).sum(), "'aten.div.Tensor' depends on the size of the batch"),
        (lambda y: y.sum() / (len(y) - 1), "depends on the size of the batch"),
        (lambda y: sum(y).sum(), "depends on the size of the batch"),
        (lambda y: (y + torch.randn_like(y)).mean(), "draws random numbers in eval mode"),
    ],
)
def test_a_loss_that_batches_cannot_give_is_refused(loss, cause, tmp_path):
    with pytest.raises(hyperplan.HyperPlanError) as refusal:
        hyperplan.export_evaluation(Scored(loss), {"x": torch.randn(4, 3)}, tmp_path)
    assert cause in str(refusal.value)
    assert not list(tmp_path.iterdir())
