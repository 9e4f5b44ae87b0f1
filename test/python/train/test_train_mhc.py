"""Models with hyper-connections train under each axis as they do in PyTorch."""

import math
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from train_harness import call, cases, flops, run_plan

from hyperplan.commands import export as hp_export
from hyperplan.mhc import HyperConnection, enter_streams, leave_streams

EXAMPLES = Path(__file__).parents[3] / "examples"
ROWS, LENGTH, VOCABULARY, WIDTH, DEPTH = 4, 8, 12, 12, 4


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        heads = (part.unflatten(2, (2, -1)).transpose(1, 2) for part in self.qkv(x).chunk(3, 2))
        mixed = F.scaled_dot_product_attention(*heads, is_causal=True)
        return self.out(mixed.transpose(1, 2).flatten(2))


def mlp():
    return nn.Sequential(nn.Linear(WIDTH, 32), nn.GELU(), nn.Linear(32, WIDTH))


class SinglePass(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY)
        blocks = [Attention, mlp] * (DEPTH // 2)
        self.layers = nn.ModuleList(HyperConnection(block(), WIDTH) for block in blocks)

    def hidden(self, x):
        state = enter_streams(x)
        for layer in self.layers:
            state = layer(state)
        return leave_streams(state)

    def forward(self, ids, labels):
        logits = self.head(self.hidden(self.embed(ids)))
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten())

    def batch(self, step):
        return {name: torch.randint(VOCABULARY, (ROWS, LENGTH)) for name in ("ids", "labels")}


class Classic(SinglePass):
    """The layers of transformers' DeepSeek-V4, around simpler blocks."""

    def __init__(self):
        from transformers.models.deepseek_v4 import modeling_deepseek_v4 as deepseek

        super().__init__()
        config = deepseek.DeepseekV4Config(hidden_size=WIDTH)
        self.layers = nn.ModuleList([Attention(), mlp()])
        self.sites = nn.ModuleList(deepseek.DeepseekV4HyperConnection(config) for _ in self.layers)
        for parameter in self.sites.parameters():
            nn.init.normal_(parameter, std=0.3)

    def hidden(self, x):
        x = x[..., None, :] * torch.linspace(0.5, 1, 4, dtype=x.dtype)[:, None]
        for site, block in zip(self.sites, self.layers, strict=True):
            post, mix, collapsed = (part.to(x.dtype) for part in site(x))
            x = post[..., None] * block(collapsed)[..., None, :] + mix.mT @ x
        return x.prod(2) + x[:, :, 0]


@cases(
    (SinglePass, "dp=1"),
    (SinglePass, "fsdp=2 --microbatches 2"),
    (SinglePass, "cp=2,tp=2"),
    (SinglePass, "pp=2,dp=2 --microbatches 2 --schedule zb-h1"),
    (Classic, "fsdp=2,tp=2"),
)
def test_mesh(exported, model, flags):
    subject = exported(model)
    alone = flops(subject.compile("dp=1"))
    report = subject.check(f"{flags} --strict")
    ranks = report["world_size"] / len(report["stages"])
    assert ranks * sum(stage["flops"] for stage in report["stages"]) == alone


def test_flops_count_the_mixing_and_the_projection(exported):
    subject = exported(SinglePass)
    matrices = [m.weight.numel() for m in subject.build().modules() if isinstance(m, nn.Linear)]
    attention, boundary = 7 * LENGTH * WIDTH, 3 * (4 + 24) * 4 * WIDTH
    per_token = 3 * sum(matrices) + DEPTH // 2 * attention + DEPTH * boundary
    assert flops(subject.compile("dp=1")) == 2 * ROWS * LENGTH * per_token


def test_the_state_crosses_a_cut(exported):
    report = exported(SinglePass).check("pp=2 --microbatches 2 --split layers.2 --strict")
    sent = sum(entry["bytes"] for entry in report["collectives"] if entry["kind"] == "send")
    state = ROWS * LENGTH * (WIDTH + 4 * WIDTH + 4 + 4 + 16) * 4
    # The busiest rank sends the state or its gradient, and at most a scalar besides.
    assert state <= sent <= state + 8


def test_the_example_learns_its_text(tmp_path):
    data, plan = tmp_path / "data.safetensors", tmp_path / "model.plan"
    assert hp_export.main([f"{EXAMPLES}/mhc_model.py:build", "-o", str(tmp_path)], "0") == 0
    for command in [
        (sys.executable, EXAMPLES / "byte_model.py", EXAMPLES / "ferry.txt", "-o", data),
        ("hp-opt", tmp_path / "model.mlir", "--mesh", "fsdp=2", "--strict", "-o", plan),
    ]:
        done = call(*command)
        assert done.returncode == 0, done.stderr
    losses = run_plan(plan, tmp_path, data, "--shuffle", "--steps", 60, "--lr", 3e-3).losses
    assert losses[0] > 0.9 * math.log(256)
    # The frequencies of the letters alone would give about 3.
    assert losses[-1] < 2.3
