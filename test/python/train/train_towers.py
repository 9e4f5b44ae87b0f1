"""Decoders behind a tower: a block that needs only the inputs, and so can be transposed."""

import torch
import torch.nn.functional as F
from torch import nn
from train_decoders import Deep


class Trained(Deep):
    """The tower adds to each token what it makes of that token's pixels."""

    depth, pixels, hidden = 2, 6, 96

    def __init__(self):
        super().__init__()
        self.tower = nn.Sequential(
            nn.Linear(self.pixels, self.hidden),
            nn.GELU(),
            nn.Dropout(self.dropout),
            nn.Linear(self.hidden, self.width),
        )
        self.tower.register_buffer("scale", torch.rand(self.width))

    def batch(self, step):
        return super().batch(step) | {"pixels": torch.randn(self.rows, self.length, self.pixels)}

    def forward(self, ids, labels, pixels):
        seen = self.tower(pixels)
        x = self.embed(ids) + seen * self.tower.scale
        for layer in self.layers:
            x = layer(x, None)
        return F.cross_entropy(self.head(self.finish(x, seen)).flatten(0, 1), labels.flatten())

    def finish(self, x, seen):
        return self.norm(x)


class Frozen(Trained):
    def __init__(self):
        super().__init__()
        self.tower.requires_grad_(False)


class PartlyFrozen(Trained):
    def __init__(self):
        super().__init__()
        self.tower[0].requires_grad_(False)


class Noisy(Trained):
    """A recomputed tower must draw the same mask again."""

    dropout = 0.2


class ReadAgain(Trained):
    """The last stage reads the tower's result too, and shares one of its weights."""

    def finish(self, x, seen):
        return self.norm(x + seen + self.tower[3].bias)


class SharedActivation(Trained):
    """One module object runs both in the tower and behind it."""

    def __init__(self):
        super().__init__()
        self.norm = nn.Sequential(self.norm, self.tower[1])


class Heavy(Frozen):
    """The tower costs more than the decoder."""

    hidden = 8192


class Weightless(Trained):
    """The tower only prepares the data, and the loss's divisor depends on it."""

    pixels = Trained.width

    def __init__(self):
        super().__init__()
        self.tower = nn.Softplus()
        self.tower.register_buffer("scale", torch.rand(self.width))

    def finish(self, x, seen):
        return self.norm(x) / seen.mean()
