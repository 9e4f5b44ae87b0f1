"""A Llama-style language model in plain PyTorch. It knows nothing of ranks or of HyperPlan."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn


@dataclass(frozen=True)
class Config:
    vocabulary: int
    context: int
    layers: int
    width: int
    mlp_width: int
    heads: int
    key_heads: int

    @property
    def head_size(self) -> int:
        return self.width // self.heads


class Rotary(nn.Module):
    """Encodes positions by turning pairs of features, one from each half of a head."""

    cos: Tensor
    sin: Tensor

    def __init__(self, config: Config) -> None:
        super().__init__()
        pairs = config.head_size // 2
        frequencies = torch.logspace(0, -4, pairs + 1)[:pairs]
        turns = torch.arange(config.context)[:, None] * frequencies
        self.register_buffer("cos", turns.cos(), persistent=False)
        self.register_buffer("sin", turns.sin(), persistent=False)

    def forward(self, heads: Tensor) -> Tensor:
        x, y = heads.chunk(2, dim=-1)
        return torch.cat([x * self.cos - y * self.sin, y * self.cos + x * self.sin], dim=-1)


class SelfAttention(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.head_size = config.head_size
        key_width = config.key_heads * config.head_size
        self.query = nn.Linear(config.width, config.width, bias=False)
        self.key = nn.Linear(config.width, key_width, bias=False)
        self.value = nn.Linear(config.width, key_width, bias=False)
        self.output = nn.Linear(config.width, config.width, bias=False)
        self.rotary = Rotary(config)

    def split_heads(self, x: Tensor) -> Tensor:
        return x.view(*x.shape[:2], -1, self.head_size).transpose(1, 2)

    def forward(self, x: Tensor) -> Tensor:
        mixed = F.scaled_dot_product_attention(
            self.rotary(self.split_heads(self.query(x))),
            self.rotary(self.split_heads(self.key(x))),
            self.split_heads(self.value(x)),
            is_causal=True,
            enable_gqa=True,
        )
        result: Tensor = self.output(mixed.transpose(1, 2).flatten(2))
        return result


class Layer(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.attention_norm = nn.RMSNorm(config.width, eps=1e-6)
        self.attention = SelfAttention(config)
        self.mlp_norm = nn.RMSNorm(config.width, eps=1e-6)
        self.gate = nn.Linear(config.width, config.mlp_width, bias=False)
        self.up = nn.Linear(config.width, config.mlp_width, bias=False)
        self.down = nn.Linear(config.mlp_width, config.width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(self.attention_norm(x))
        normal = self.mlp_norm(x)
        update: Tensor = self.down(F.silu(self.gate(normal)) * self.up(normal))
        return x + update


class LanguageModel(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.embedding = nn.Embedding(config.vocabulary, config.width)
        self.layers = nn.ModuleList(Layer(config) for _ in range(config.layers))
        self.norm = nn.RMSNorm(config.width, eps=1e-6)
        self.head = nn.Linear(config.width, config.vocabulary, bias=False)
        nn.init.normal_(self.embedding.weight, std=0.02)

    def forward(self, input_ids: Tensor, labels: Tensor) -> Tensor:
        """The mean loss of predicting `labels`, the token that follows each of `input_ids`."""
        x = self.embedding(input_ids)
        for layer in self.layers:
            x = layer(x)
        return F.cross_entropy(self.head(self.norm(x)).flatten(0, 1), labels.flatten())


def next_token_batch(rows: Tensor) -> dict[str, Tensor]:
    """The model's inputs, from rows of tokens that are one longer than its context."""
    return {"input_ids": rows[:, :-1].contiguous(), "labels": rows[:, 1:].contiguous()}
