"""Random programs of element-wise ops, broadcasts, casts, views and row reductions."""

import random

import torch
import torch.nn.functional as F

# A move makes a tensor of x's shape. y has that shape too, and w broadcasts to it.
VIEWS = [
    "x.mT.contiguous().mT + y",
    "x.reshape(-1).neg().reshape(x.shape)",
    "(x.transpose(0, 1) * 2).flatten(1).neg().view(x.transpose(0, 1).shape).transpose(0, 1)",
    "torch.cat([-x[..., half:], x[..., :half]], -1) * w",
    "torch.cat([x[:, :1] * 2, y[:, 1:]], 1)",
    "torch.cat([x, y], -1)[..., 1::2] * 2",
    "torch.stack([-x, y], -1).flatten(-2)[..., half : half + x.shape[-1]]",
    "x[..., :1] * y",
    "x[:, 1:2].expand_as(y) - y",
    "torch.cat(x.split([half, x.shape[-1] - half], -1)[::-1], -1) + y",
]
POINTWISE = [
    "x + w",
    "x - y",
    "x * w",
    "x * y",
    "0.5 - x",
    "x * 0.3",
    "x / (w.abs() + 1)",
    "x.abs()",
    "x.relu()",
    "x.maximum(w)",
    "x.clamp(-0.75, 1.5)",
    "torch.where(x > w, x, y)",
    "x.masked_fill((y < 0) & ~(w >= 1), 0.5)",
    "x * (y != w)",
    "x.pow(2)",
    "F.leaky_relu(x, 0.2)",
]
# These agree with ATen bit for bit, so that any input will do.
EXACT = [
    *VIEWS,
    *POINTWISE,
    "torch.cat([x[:1], -y[1:]]) - w",
    "x[0] + y[:, 0, None]",
    "x / y",
    "w / x",
    "x.floor()",
    "x.isnan() + y",
    "x - y.amax(-1, keepdim=True)",
    "(x.bfloat16() * y.bfloat16() + w.bfloat16()).to(x.dtype)",
    "(x.bfloat16() / 3 - 0.1).to(x.dtype)",
    "x * ((y > 0).long() - (w < 0).int())",
]
# These keep moderate numbers moderate, amplify no rounding error, and mix no samples.
SMOOTH = [
    *VIEWS,
    *POINTWISE,
    "x.add(y, alpha=0.3)",
    "x.tanh()",
    "x.sigmoid() * y",
    "x.erf()",
    "(-x * x).exp()",
    "(x * x + 1).log()",
    "(x * x).log1p()",
    "(x * x + 1).sqrt()",
    "F.silu(x) * y",
    "F.gelu(x + w)",
    "F.gelu(x, approximate='tanh')",
    "F.softplus(x)",
    "x - y.mean(-1, keepdim=True)",
    "x * (y * w).sum(-1, keepdim=True).tanh()",
    "x + y.sum(1, keepdim=True) / 4",
    "x * (x.pow(2).mean(-1, keepdim=True) + 0.5).rsqrt()",
    "x - x.amax(-1, keepdim=True)",
    "(x + w).softmax(-1) * 4",
    "x.log_softmax(-1) / 4",
    "x.softmax(1)",
    "F.layer_norm(x + y, x.shape[-1:], eps=0.5)",
    "F.layer_norm(x, x.shape[-1:], row, row * 2, eps=0.5)",
    "F.rms_norm(x + y, x.shape[-1:], row, eps=0.5)",
]


class Program:
    """Lines that each make a value of earlier ones. Successive seeds go through all moves."""

    def __init__(self, seed, moves, length):
        draw = random.Random(seed)
        # Rows shorter than a vector, of whole vectors, with a tail, and of several work items.
        self.shape = (
            draw.choice([2, 4, 6]),
            draw.randint(2, 5),
            draw.choice([2, 7, 16, 45, 64, 1031]),
        )
        _, s, d = self.shape
        self.weight_shapes = [(d,), (s, 1), (s, d), (), (1, 1, d)]
        chosen = [moves[(seed * length + n) % len(moves)] for n in range(length)]
        chosen += draw.choices(moves, k=length)
        draw.shuffle(chosen)
        # Values 0 and 1 are given. Mostly a line goes on from the one before.
        self.lines = [
            (
                move,
                n + 1 if draw.random() < 0.7 else draw.randrange(n + 2),
                draw.randrange(n + 2),
                w,
            )
            for n, move in enumerate(chosen)
            for w in [draw.randrange(len(self.weight_shapes))]
        ]
        read = {value for _, x, y, _ in self.lines for value in (x, y)}
        made = range(2, len(self.lines) + 2)
        self.outputs = [value for value in made if value not in read or draw.random() < 0.1]

    def __call__(self, first, second, weights):
        values = [first, second]
        names = {"torch": torch, "F": F, "half": self.shape[-1] // 2, "row": weights[0]}
        for move, x, y, w in self.lines:
            values.append(eval(move, names, {"x": values[x], "y": values[y], "w": weights[w]}))
        return {f"v{value}": values[value] for value in self.outputs}

    def __str__(self):
        lines = [
            f"v{n} = {move} with x = v{x}, y = v{y}, w of {self.weight_shapes[w]}"
            for n, (move, x, y, w) in enumerate(self.lines, 2)
        ]
        return "\n".join([f"shape {self.shape}, outputs {self.outputs}", *lines])
