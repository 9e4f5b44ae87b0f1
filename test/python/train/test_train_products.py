"""Products that add in place give PyTorch's gradients, in our own kernel and in libtorch's."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from train_harness import assert_alike, call

VOCABULARY, WIDTH = 67, 40


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up = (nn.Linear(WIDTH, 23, bias=False) for _ in range(2))
        self.down, self.mix = nn.Linear(23, WIDTH, bias=False), nn.Linear(WIDTH, WIDTH, bias=False)

    def forward(self, x):
        x = x + self.down(F.silu(self.gate(x)) * self.up(x))
        # The addend is also a factor, and the weight has two gradients.
        x = x + self.mix(x)
        return (x + self.mix(x)).tanh()


class TiedAndGated(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.layers = nn.Sequential(Gated(), Gated())

    def forward(self, ids, labels):
        logits = F.linear(0.1 * self.layers(self.embed(ids)), self.embed.weight)
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten())

    def batch(self, step):
        return {name: torch.randint(VOCABULARY, (4, 5)) for name in ("ids", "labels")}


@pytest.mark.parametrize(
    ("flags", "products"),
    [
        ("fsdp=2", "own"),
        ("fsdp=2", "libtorch"),
        ("tp=2", "own"),
        ("pp=2 --microbatches 2 --schedule zb-h1", "own"),
    ],
)
def test_products_that_add(exported, flags, products):
    subject = exported(TiedAndGated)
    assert_alike(subject.train(flags, "--products", products), subject.in_pytorch)
    assert b"aten.addmm.default" in subject.plan.read_bytes()


def test_unknown_products_are_refused():
    done = call("hp-run", "model.plan", "--products", "fast")
    assert done.returncode != 0
    assert "--products" in done.stderr
