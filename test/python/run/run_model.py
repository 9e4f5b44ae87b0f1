"""The one model of these tests: a tied table of odd size, a frozen weight and a written buffer."""

import torch
import torch.nn.functional as F
from torch import nn

VOCABULARY, WIDTH, BATCH, LENGTH = 101, 48, 8, 32


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.norm = nn.LayerNorm(WIDTH)
        self.hidden = nn.Linear(WIDTH, WIDTH)
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.head.weight = self.embed.weight
        self.frozen = nn.Parameter(torch.randn(WIDTH), requires_grad=False)
        self.register_buffer("calls", torch.zeros((), dtype=torch.int64))

    def forward(self, ids, labels):
        self.calls += 1
        x = F.gelu(self.hidden(self.norm(self.embed(ids)) + self.frozen))
        return F.cross_entropy(self.head(x).flatten(0, 1), labels.flatten())


def rows(count):
    return {name: torch.randint(VOCABULARY, (count, LENGTH)) for name in ("ids", "labels")}


def make():
    torch.manual_seed(0)
    return Model(), rows(BATCH)
