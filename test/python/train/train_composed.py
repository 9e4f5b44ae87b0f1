"""Models composed at random from small layers, and meshes to go with them."""

import random
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

IGNORED = -100
VOCABULARY = 11


def weight(*shape):
    return nn.Parameter(torch.randn(shape) / 2)


class Step(nn.Module):
    """Applies `function(x, earlier, *parts)`. `earlier` is some older activation, shaped as `x`."""

    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.count = function, len(parts)
        for index, part in enumerate(parts):
            setattr(self, f"part{index}", part)

    def forward(self, x, earlier):
        return self.function(x, earlier, *(getattr(self, f"part{i}") for i in range(self.count)))


class RunningMean(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.register_buffer("mean", torch.randn(width))

    def forward(self, x):
        centred = x - self.mean
        self.mean.lerp_(x.detach().mean((0, 1)), 0.3)
        return centred


def attend(x, _, project, out):
    q, k, v = project(x).unflatten(-1, (3, -1, 4)).permute(2, 0, 3, 1, 4)
    return x + out(
        F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
    )


def gate(x, _, up, down):
    first, second = up(x).chunk(2, -1)
    return down(F.silu(first) * second)


def layers_for(rng, rows, length, width):
    """Makers of layers that keep the samples apart, and of layers that mix them."""
    inner, heads = rng.choice([1, 5, 16]), rng.randint(1, 4)
    apart = [
        lambda: Step(lambda x, _, f: f(x).tanh(), nn.Linear(width, width)),
        lambda: Step(lambda x, _, f: f(x.mT).mT, nn.Linear(length, length)),
        lambda: Step(lambda x, _, f: f(x), nn.LayerNorm(width)),
        lambda: Step(lambda x, _, f: f(x), nn.RMSNorm(width, 1e-2)),
        lambda: Step(lambda x, _, f: f(x.mT).mT, nn.Conv1d(width, width, 3, padding=1)),
        lambda: Step(lambda x, _, f: f(x), RunningMean(width)),
        lambda: Step(gate, nn.Linear(width, 2 * inner), nn.Linear(inner, width)),
        lambda: Step(attend, nn.Linear(width, 12 * heads), nn.Linear(4 * heads, width)),
        lambda: Step(lambda x, _, w: (x @ w).sigmoid() @ w.T, weight(width, inner)),
        lambda: Step(lambda x, _, w: x + w, weight(rows, length, width)),
        lambda: Step(lambda x, _, w: x * w[1:-1, None], weight(length + 2)),
        lambda: Step(lambda x, y, w: x * w + y, weight()),
        lambda: Step(lambda x, y: x * y.sigmoid() - y),
        lambda: Step(lambda x, y: (x @ y.mT).softmax(-1) @ y),
        lambda: Step(lambda x, y: torch.cat([x[:, 1:], y[:, :1]], 1)),
        lambda: Step(lambda x, y: torch.cat([y[..., 1:], x[..., :1]], -1) + x),
        lambda: Step(lambda x, y: x - y.mean(1, keepdim=True)),
        lambda: Step(lambda x, y: x + y.detach().cos()),
        lambda: Step(lambda x, _: x.mT.reshape(x.shape)),
        lambda: Step(
            lambda x, _: (
                x.transpose(0, 1).flatten(0, 1).sin().view(length, rows, -1).transpose(0, 1)
            )
        ),
        lambda: Step(lambda x, _: x.cumsum(1) / 2 + x.roll(1, 2)),
    ]
    mixing = [
        lambda: Step(lambda x, y: x - y.mean(0)),
        lambda: Step(lambda x, y: x / (1 + y.square().mean()).sqrt()),
        lambda: Step(lambda x, y: x + y.flip(0)),
        lambda: Step(lambda x, _: x + x.softmax(0)),
        lambda: Step(lambda x, _: x.transpose(0, 1).reshape(x.shape)),
        lambda: Step(lambda x, _, f: f(x.mT).mT, nn.BatchNorm1d(width, eps=1e-2)),
    ]
    return apart, mixing


class Composed(nn.Module):
    def __init__(self, seed, rows, may_mix):
        super().__init__()
        rng = random.Random(seed)
        self.rows, self.length, width = rows, rng.choice([3, 4, 8]), rng.choice([5, 8, 12])
        apart, mixing = layers_for(rng, rows, self.length, width)
        self.embed, self.head = nn.Embedding(VOCABULARY, width), nn.Linear(width, VOCABULARY)
        makers = rng.choices(apart + (mixing if may_mix else []), k=rng.randint(3, 7))
        self.layers = nn.ModuleList(make() for make in makers)
        # A layer that ran twice would read the batch's statistics from its own buffers.
        if stateless := [layer for layer in self.layers if not list(layer.buffers())]:
            self.layers.append(rng.choice(stateless))
        self.sources = [rng.randint(0, index) for index in range(len(self.layers))]
        if rng.random() < 0.5:
            self.head.weight = self.embed.weight
        for parameter in self.parameters():
            parameter.requires_grad = parameter is self.head.weight or rng.random() < 0.8
        self.penalty = rng.choice([0, 0.01])

    def batch(self, step):
        ids, labels = torch.randint(VOCABULARY, (2, self.rows, self.length))
        return {"ids": ids, "labels": labels.where(torch.rand(labels.shape) < 0.7, IGNORED)}

    def forward(self, ids, labels):
        activations = [self.embed(ids)]
        for layer, source in zip(self.layers, self.sources, strict=True):
            activations.append(layer(activations[-1], activations[source]))
        loss = F.cross_entropy(self.head(activations[-1]).flatten(0, 1), labels.flatten())
        if self.penalty:
            loss = loss + self.penalty * sum(w.square().mean() for w in self.parameters())
        return loss


def draw_pins(rng, model):
    """Any parameter may be pinned along any of its dimensions."""
    pins = []
    for name, parameter in model.named_parameters():
        if rng.random() < 0.3:
            state = rng.choice(["replicate", *(f"shard({dim})" for dim in range(parameter.ndim))])
            pins.append(f"--place {name}=tp:{state}")
    return pins


def draw_case(seed):
    """A model, and hp-opt's flags from the mesh on."""
    rng = random.Random(seed)
    sizes = rng.choice([[2], [3], [4], [2, 2], [2, 2], [2, 2]])
    mesh = dict(zip(rng.sample(["dp", "fsdp", "cp", "tp"], len(sizes)), sizes, strict=True))
    microbatches = rng.choice([1, 1, 2, 3])
    rows = mesh.get("dp", 1) * mesh.get("fsdp", 1) * microbatches * rng.randint(1, 2)
    model = partial(Composed, rng.getrandbits(32), rows, may_mix=microbatches == 1)
    flags = [",".join(f"{axis}={size}" for axis, size in mesh.items())]
    flags += ["--microbatches", str(microbatches)]
    flags += rng.choice([[], ["--keep-gathered"], ["--bucket-size=1"]])
    if "tp" in mesh and rng.random() < 0.5:
        flags += draw_pins(rng, model())
    return model, " ".join(flags)


def draw_pipeline(seed):
    """Likewise, with a pipeline."""
    rng = random.Random(seed)
    other = rng.choice([None, None, "dp", "fsdp", "cp", "tp"])
    mesh = [f"pp={rng.choice([2, 2, 3])}", f"{other}=2"] if other else [f"pp={rng.randint(2, 4)}"]
    rng.shuffle(mesh)
    microbatches = rng.choice([1, 2, 3, 5])
    model = partial(Composed, rng.getrandbits(32), 2 * microbatches, may_mix=microbatches == 1)
    schedule = rng.choice(["gpipe", "1f1b", "interleaved", "zb-h1", "zbv", "auto"])
    flags = f"{','.join(mesh)} --microbatches {microbatches} --schedule {schedule}"
    if block := rng.choice([None, None, "inputs", "embed", "embed,layers.0"]):
        flags += f" --transpose {block} --transpose-share {rng.choice(['all', 'first'])}"
        flags += f" --transpose-backward {rng.choice(['recompute', 'owner'])}"
    return model, flags
