"""hp-export --no-weights, then hp-run --random-weights, against the model's own initialisation."""

import copy
import json
import math
import shutil

import numpy as np
import pytest
import torch
from run_harness import Runner, call
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn.init import trunc_normal_

import hyperplan
from hyperplan.philox import philox
from hyperplan.sources.weightless import parameters_on_meta

RECIPES = "initial-weights.json"
ROWS, WIDTH = 129, 96
PLANS = {
    "dp=1": [],
    "fsdp=2,tp=2": ["--place", "embed.weight=tp:shard(1)", "--place", "fused=tp:shard(1)"],
    "pp=2": ["--microbatches", "2"],
}


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(ROWS, WIDTH, padding_idx=5)
        self.norm = nn.LayerNorm(WIDTH)
        self.hidden = nn.Linear(WIDTH, WIDTH)
        self.teacher = copy.deepcopy(self.hidden).requires_grad_(False)
        self.head = nn.Linear(WIDTH, ROWS)
        self.head.weight = self.embed.weight
        self.scaled = nn.Parameter(1 - torch.randn(WIDTH, ROWS).t() / 50)
        self.ramp = nn.Parameter(torch.arange(1, WIDTH + 1).log())
        for name in ("truncated", "tail", "fused", "rates", "identity", "replaced"):
            setattr(self, name, nn.Parameter(torch.empty(ROWS, WIDTH)))
        trunc_normal_(self.truncated, std=0.02, a=-0.01, b=0.04)
        trunc_normal_(self.tail, a=2, b=3)
        nn.init.eye_(self.identity)
        self.replaced.data = torch.rand(ROWS, WIDTH) * 4
        with torch.no_grad():
            nn.init.xavier_uniform_(self.fused[:, ::2])
            self.fused[:, 1::2] = torch.arange(ROWS * WIDTH / 2).view(ROWS, -1)
            self.fused[3] = 0.5
            self.rates.uniform_(1, 16).log_().neg_()
            self.head.bias.zero_()
        self.register_buffer("noise", torch.randn(ROWS, WIDTH, dtype=torch.float64))
        self.register_buffer("ids", torch.arange(3) + 2**60)
        self.register_buffer("floor", torch.full((2,), -math.inf))
        self.register_buffer("table", torch.from_numpy(np.linspace(0, 1, 7)))
        self.register_buffer("matrix", torch.randn(3, 3))
        self.register_buffer("inverse", self.matrix.inverse())

    def forward(self, ids):
        x = self.norm(self.embed(ids))
        x = self.hidden(x) + self.teacher(x) * self.ramp
        return (self.head(x) + x @ self.fused.t()).sin().mean()


RANDOM = ["embed.weight", "hidden.weight", "scaled", "truncated", "tail", "rates", "replaced"]
RANDOM += ["noise"]
FIXED = ["norm.weight", "norm.bias", "head.bias", "ramp", "identity", "ids", "floor", "table"]


def prepare(build, folder, plans):
    batch = {"ids": torch.arange(32).view(4, 8)}
    with parameters_on_meta() as initialisation:
        model = build()
    hyperplan.export(model, batch, folder / "export", weights=False, initialisation=initialisation)
    save_file(batch, folder / "data.safetensors")
    paths = {mesh: folder / f"{mesh}.plan" for mesh in plans}
    for mesh, flags in plans.items():
        done = call(["hp-opt", folder / "export", "--mesh", mesh, *flags, "-o", paths[mesh]])
        assert done.returncode == 0, done.stderr
    return Runner(folder / "export", folder / "data.safetensors", paths, folder)


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return prepare(Model, tmp_path_factory.mktemp("scratch"), PLANS)


def draw(runner, plan="dp=1", seed=0):
    flags = ["--random-weights", "--seed", seed, "--lr", 0, "--save", runner.folder / "drawn"]
    runner.train(*flags, plan=plan, steps=1)
    saved = load_file(runner.folder / "drawn/model.safetensors")
    return {name: tensor.clone() for name, tensor in saved.items()}


@pytest.fixture(scope="module")
def drawn(scratch):
    return draw(scratch)


@pytest.fixture(scope="module")
def expected():
    torch.manual_seed(0)
    return Model().state_dict()


def assert_alike_in_distribution(ours, theirs):
    """Kolmogorov and Smirnov's test, which two samples of one distribution fail once in 10^5."""
    ours, theirs = (tensor.flatten().sort().values for tensor in (ours, theirs))
    ranks = [torch.searchsorted(sample, ours, right=True) for sample in (ours, theirs)]
    assert (ranks[0] - ranks[1]).abs().max() < 2.5 * math.sqrt(2 * len(ours))


@pytest.mark.parametrize("plan", list(PLANS)[1:])
def test_every_mesh_draws_the_same_bits(scratch, drawn, plan):
    torch.testing.assert_close(draw(scratch, plan), drawn, rtol=0, atol=0)


def test_random_weights_have_the_models_own_distributions(drawn, expected):
    assert drawn.keys() == expected.keys() - {"head.weight"}
    for name in RANDOM:
        assert_alike_in_distribution(drawn[name], expected[name])
    assert_alike_in_distribution(drawn["fused"][:, ::2], expected["fused"][:, ::2])


def test_all_else_is_exact(drawn, expected):
    for name in FIXED:
        torch.testing.assert_close(drawn[name], expected[name], rtol=0, atol=0)
    assert torch.equal(drawn["embed.weight"] == 0, expected["embed.weight"] == 0)
    assert torch.equal(drawn["fused"][:, 1::2], expected["fused"][:, 1::2])
    assert torch.equal(drawn["fused"][3], expected["fused"][3])
    assert torch.equal(drawn["teacher.weight"], drawn["hidden.weight"])
    torch.testing.assert_close(drawn["matrix"].inverse(), drawn["inverse"])


def test_names_seeds_and_neighbours_are_independent(scratch, drawn):
    other = draw(scratch, seed=1)
    samples = [each[name].flatten()[: WIDTH**2] for each in (drawn, other) for name in RANDOM]
    samples += [samples[0].roll(shift) for shift in (1, 4, WIDTH)]
    correlations = torch.stack(samples).corrcoef() - torch.eye(len(samples))
    assert correlations.abs().max() < 5 / WIDTH


def test_a_number_is_a_function_of_the_seed_the_name_and_the_index(scratch):
    stream = 0xCBF29CE484222325
    for letter in b"noise":
        stream = (stream ^ letter) * 0x100000001B3 % 2**64
    groups = np.arange(ROWS * WIDTH // 4, dtype=np.uint64)
    counter = [groups, *(np.full_like(groups, word) for word in (0, stream % 2**32, stream >> 32))]
    units = torch.from_numpy((np.stack(philox(counter, 7), 1) + 0.5) / 2**32)
    noise = draw(scratch, seed=7)["noise"]
    torch.testing.assert_close(noise.view(-1, 4), torch.special.ndtri(units), rtol=0, atol=1e-12)


def test_nobody_gets_random_weights_by_accident(scratch, runner):
    assert "add --random-weights to train from scratch" in scratch.refusal(plan="dp=1")
    assert f"{RECIPES}, which does not exist" in runner.refusal("--random-weights")
    message = runner.refusal("--random-weights", "--weights", scratch.export)
    assert "'embed.weight' has the shape [129,96], but the plan needs float32 [101, 48]" in message
    assert "'frozen' is missing" in message


class Irreproducible(nn.Module):
    def __init__(self):
        super().__init__()
        self.good = nn.Embedding(32, 4)
        for name in ("orthogonal", "untouched", "half_done", "squashed", "mirror"):
            setattr(self, name, nn.Parameter(torch.empty(4, 4)))
        nn.init.orthogonal_(nn.init.zeros_(self.orthogonal))
        with torch.no_grad():
            self.half_done[:2] = self.half_done[:, :2] = 1
            self.squashed.normal_().tanh_()
            self.mirror.copy_(self.good.weight[:4].t())

    def forward(self, ids):
        return self.good(ids).mean()


def test_what_cannot_be_reproduced_is_refused_by_name(tmp_path):
    with pytest.warns(UserWarning, match="will not be able to draw 'orthogonal' and 4 more"):
        runner = prepare(Irreproducible, tmp_path, {"dp=1": []})
    message = runner.refusal("--random-weights", plan="dp=1")
    for line in [
        f"'orthogonal': its values come from torch.nn.init.orthogonal_, at {__file__}:",
        f"'squashed': its values come from aten.tanh_, at {__file__}:",
        "'untouched': nothing initialises it",
        "'half_done': nothing initialises it, or all of it",
        "it holds the random numbers of 'mirror', in other places",
    ]:
        assert line in message


def test_a_model_that_is_built_on_the_meta_device_is_refused(tmp_path):
    class Deferred(nn.Embedding):
        def forward(self, ids):
            return super().forward(ids).mean()

    def build():
        with torch.device("meta"):
            return Deferred(32, 4)

    with pytest.warns(UserWarning, match="built under torch.device"):
        runner = prepare(build, tmp_path, {"dp=1": []})
    assert "'weight': the model is built under" in runner.refusal("--random-weights", plan="dp=1")


def region(first, counts, strides):
    where = {"first": first, "counts": counts, "strides": strides}
    return {"op": "fill", "args": [0], "region": where}


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        ({"op": "poisson"}, "there is no op 'poisson'"),
        ({"op": "normal", "args": [0, 1, 2]}, "'normal' takes 2 numbers, not 3"),
        ({"op": "normal", "args": [0, 1]}, "'stream' not found"),
        ({"op": "values", "tensor": "ids"}, "lack a tensor 'ids' of 96 elements"),
        (region(90, [7], [1]), "leaves the 96 elements"),
        (region(0, [2, 2], [1, 1]), "overlaps itself"),
        (region(0, [2], [2**63]), "leaves the 96 elements"),
    ],
)
def test_a_corrupt_recipe_is_named(scratch, tmp_path, step, cause):
    shutil.copytree(scratch.export, tmp_path, dirs_exist_ok=True)
    recipes = json.loads((tmp_path / RECIPES).read_text())
    recipes["weights"]["ramp"]["steps"] = [step]
    (tmp_path / RECIPES).write_text(json.dumps(recipes))
    message = scratch.refusal("--random-weights", "--weights", tmp_path, plan="dp=1")
    assert f"{tmp_path / RECIPES} is corrupt at 'ramp'" in message
    assert cause in message


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"version": 1, "weig', "cut short"),
        ('{"version": 2}', "has format version 2, but this release reads version 1"),
        ("[]", "lacks a version or weights"),
    ],
)
def test_a_corrupt_or_newer_file_is_named(scratch, tmp_path, text, cause):
    (tmp_path / RECIPES).write_text(text)
    message = scratch.refusal("--random-weights", "--weights", tmp_path, plan="dp=1")
    assert str(tmp_path / RECIPES) in message
    assert cause in message
