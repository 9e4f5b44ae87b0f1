"""The demo's model with four residual streams. It trains on the data that byte_model.py makes.

hp-export mhc_model.py:build -o DIR
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from byte_model import BATCH_ROWS, CONFIG
from decoder import Config, SelfAttention, next_token_batch
from hyperplan.mhc import HyperConnection, enter_streams, leave_streams


class Mlp(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.gate = nn.Linear(config.width, config.mlp_width, bias=False)
        self.up = nn.Linear(config.width, config.mlp_width, bias=False)
        self.down = nn.Linear(config.mlp_width, config.width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        update: Tensor = self.down(F.silu(self.gate(x)) * self.up(x))
        return update


class MhcLanguageModel(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.embedding = nn.Embedding(config.vocabulary, config.width)
        # Each connection also holds its block's norm.
        self.layers = nn.ModuleList(
            HyperConnection(block(config), config.width)
            for _ in range(config.layers)
            for block in (SelfAttention, Mlp)
        )
        self.norm = nn.RMSNorm(config.width, eps=1e-6)
        self.head = nn.Linear(config.width, config.vocabulary, bias=False)
        nn.init.normal_(self.embedding.weight, std=0.02)

    def forward(self, input_ids: Tensor, labels: Tensor) -> Tensor:
        state = enter_streams(self.embedding(input_ids))
        for layer in self.layers:
            state = layer(state)
        logits = self.head(self.norm(leave_streams(state)))
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


def build() -> tuple[nn.Module, dict[str, Tensor]]:
    torch.manual_seed(0)
    rows = torch.randint(CONFIG.vocabulary, (BATCH_ROWS, CONFIG.context + 1))
    return MhcLanguageModel(CONFIG), next_token_batch(rows)
