"""A hand-written decoder, and variants whose sizes and layouts make it hard to split."""

import torch
import torch.nn.functional as F
from torch import nn

IGNORED = -100


class Decoder(nn.Module):
    """The class attributes are what the variants change."""

    rows, length, vocabulary, depth = 4, 16, 32, 2
    width, inner, heads, kv_heads, head_width = 32, 64, 4, 4, 8
    fused = tied = normed_heads = False
    dropout = 0.0

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(self.vocabulary, self.width)
        self.positions = nn.Embedding(self.length, self.width)
        self.layers = nn.ModuleList(Block(type(self)) for _ in range(self.depth))
        self.norm = nn.LayerNorm(self.width)
        self.head = nn.Linear(self.width, self.vocabulary, bias=False)
        if self.tied:
            self.embed.weight = self.head.weight

    def batch(self, step):
        ids, labels = torch.randint(self.vocabulary, (2, self.rows, self.length))
        lengths = torch.randint(1, self.length + 1, (self.rows, 1))
        return {"ids": ids, "labels": labels.where(torch.arange(self.length) < lengths, IGNORED)}

    def mask(self, ids, labels):
        """Which keys each query sees. None is causal."""

    def forward(self, ids, labels):
        x = F.dropout(self.embed(ids) + self.positions(torch.arange(self.length)), self.dropout)
        mask = self.mask(ids, labels)
        for layer in self.layers:
            x = layer(x, mask)
        return F.cross_entropy(self.head(self.norm(x)).flatten(0, 1), labels.flatten())


class Projections(nn.ModuleList):
    """Several linear maps of one input, with a weight each or with one fused weight."""

    def __init__(self, width, sizes, fused):
        super().__init__(nn.Linear(width, size) for size in ([sum(sizes)] if fused else sizes))
        self.sizes = sizes

    def forward(self, x):
        return self[0](x).split(self.sizes, -1) if len(self) == 1 else [part(x) for part in self]


class Block(nn.Module):
    def __init__(self, shape):
        super().__init__()
        self.head_width, self.dropout = shape.head_width, shape.dropout
        sizes = [heads * shape.head_width for heads in (shape.heads, *[shape.kv_heads] * 2)]
        self.attention_norm, self.mlp_norm = nn.LayerNorm(shape.width), nn.RMSNorm(shape.width)
        self.head_norm = nn.RMSNorm(shape.head_width) if shape.normed_heads else nn.Identity()
        self.qkv = Projections(shape.width, sizes, shape.fused)
        self.out = nn.Linear(sizes[0], shape.width)
        self.gate_up = Projections(shape.width, [shape.inner] * 2, shape.fused)
        self.down = nn.Linear(shape.inner, shape.width)

    def forward(self, x, mask):
        parts = self.qkv(self.attention_norm(x))
        q, k, v = (part.unflatten(-1, (-1, self.head_width)).transpose(1, 2) for part in parts)
        q, k = self.head_norm(q), self.head_norm(k)
        attended = F.scaled_dot_product_attention(
            q, k, v, mask, self.dropout, is_causal=mask is None, enable_gqa=True
        )
        x = x + F.dropout(self.out(attended.transpose(1, 2).flatten(2)), self.dropout)
        gate, up = self.gate_up(self.mlp_norm(x))
        return x + self.down(F.dropout(F.silu(gate) * up, self.dropout))


class Dropout(Decoder):
    dropout = 0.2


class Deep(Decoder):
    rows, length, depth = 8, 4, 5


class Fused(Decoder):
    fused = True


class FusedGroups(Decoder):
    """The fused weight's parts differ in size, and all heads share their norm's weight."""

    fused = normed_heads = True
    kv_heads = 2


class TwoKvHeads(Decoder):
    kv_heads = 2


class ThreeKvHeads(Decoder):
    heads, kv_heads = 6, 3


class ThreeHeads(Decoder):
    fused = True
    heads = kv_heads = 3
    inner = 61


class TiedOddVocabulary(Decoder):
    tied = True
    vocabulary = 101


class OddLength(Decoder):
    length = 13


class Window(Decoder):
    def mask(self, ids, labels):
        distance = torch.arange(self.length)[:, None] - torch.arange(self.length)
        return (distance >= 0) & (distance < 5)


class Padding(Decoder):
    """Attention in both directions, over each row's own length."""

    def mask(self, ids, labels):
        return (labels != IGNORED)[:, None, None]


class Documents(Decoder):
    """Causal within documents, whose bounds come from the data."""

    def mask(self, ids, labels):
        document = (ids < self.vocabulary // 4).cumsum(1)
        return (document[:, None, :, None] == document[:, None, None, :]).tril()
