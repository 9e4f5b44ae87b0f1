"""The model of the stored files: a tied table, two blocks, dropout and both kinds of buffer."""

import torch
import torch.nn.functional as F
from torch import nn

VOCABULARY, WIDTH, BATCH, LENGTH = 7, 4, 4, 3


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(2))
        self.register_buffer("calls", torch.zeros(()))
        self.register_buffer("scale", torch.linspace(0.5, 1, WIDTH), persistent=False)

    def forward(self, ids, labels):
        self.calls += 1
        x = F.dropout(self.embed(ids) * self.scale, 0.25).flatten(0, 1)
        for block in self.blocks:
            x = block(x).tanh()
        return F.cross_entropy(F.linear(x, self.embed.weight), labels.flatten())


def rows(count):
    return {name: torch.randint(VOCABULARY, (count, LENGTH)) for name in ("ids", "labels")}


def make():
    return Model(), rows(BATCH)
