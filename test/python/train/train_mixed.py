"""Models for mixed precision. Run as a program, this is one of two ranks of PyTorch's FSDP2."""

import os
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

LOWEST = torch.finfo(torch.float32).min


class GatedLayer(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.gate, self.up = nn.Linear(width, 48), nn.Linear(width, 48, bias=False)
        self.down = nn.Linear(48, width)

    def forward(self, x):
        return x + self.down(F.silu(self.gate(x)) * self.up(x))


class Gated(nn.Module):
    """No kernel of it is fused, so it should round just where PyTorch does."""

    def __init__(self):
        super().__init__()
        self.first, self.head = nn.Linear(6, 32), nn.Linear(32, 11)
        self.layers = nn.Sequential(GatedLayer(32), GatedLayer(32))

    def batch(self, step):
        return {"x": torch.randn(16, 6), "labels": torch.randint(11, (16,))}

    def forward(self, x, labels):
        return F.cross_entropy(self.head(self.layers(self.first(x))).float(), labels)


class RotaryLayer(GatedLayer):
    def __init__(self, width):
        super().__init__(width)
        self.norms = nn.ModuleList(nn.RMSNorm(width, eps=1e-6) for _ in range(2))
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x, cos, sin):
        def turned(heads):
            left, right = heads.chunk(2, -1)
            return torch.cat([left * cos - right * sin, right * cos + left * sin], -1)

        parts = self.qkv(self.norms[0](x)).chunk(3, -1)
        q, k, v = (part.unflatten(-1, (4, -1)).transpose(1, 2) for part in parts)
        mixed = F.scaled_dot_product_attention(turned(q), turned(k), v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        unit = self.norms[1](x)
        return x + self.down(F.silu(self.gate(unit)) * self.up(unit))


class Rotary(nn.Module):
    """A decoder whose positions lie so far out that bfloat16 could not tell them apart."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(32, 32), nn.Linear(32, 32, bias=False)
        self.layers = nn.ModuleList(RotaryLayer(32) for _ in range(2))

    def batch(self, step):
        return {name: torch.randint(32, (4, 16)) for name in ("ids", "labels")}

    def forward(self, ids, labels):
        x = self.embed(ids)
        angles = torch.arange(5000.0, 5016.0)[:, None] @ torch.logspace(0, -2, 4)[None]
        cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        for layer in self.layers:
            x = layer(x, cos, sin)
        return F.cross_entropy(self.head(x).flatten(0, 1).float(), labels.flatten())


class WeightedAngles(nn.Module):
    """Its frequencies are a frozen weight, and its positions as far out as Rotary's."""

    def __init__(self):
        super().__init__()
        self.first, self.head = nn.Linear(8, 4), nn.Linear(4, 4)
        self.frequencies = nn.Parameter(torch.logspace(-0.1, -2, 4), requires_grad=False)

    def batch(self, step):
        return {"x": torch.randn(4, 4, 8)}

    def forward(self, x):
        angles = torch.arange(5000.0, 5004.0)[:, None] @ self.frequencies[None]
        return self.head(self.first(x) * angles.cos()).square().mean()


class Averaged(nn.Module):
    """A buffer moves by less than bfloat16 can tell, and is then used in a product."""

    def __init__(self):
        super().__init__()
        self.student = nn.Linear(8, 8, bias=False)
        nn.init.constant_(self.student.weight, 2)
        self.register_buffer("teacher", torch.ones(8, 8))

    def batch(self, step):
        return {"x": torch.randn(4, 8)}

    def forward(self, x):
        with torch.no_grad():
            self.teacher.mul_(0.999).add_(self.student.weight * 0.001)
        return F.mse_loss(self.student(x), F.linear(x, self.teacher))


class HiddenRows(nn.Module):
    """Three ways to mask by the lowest float32, each with rows that see no key at all."""

    def __init__(self):
        super().__init__()
        self.keys, self.head = nn.Linear(8, 8), nn.Linear(8, 1)

    def batch(self, step):
        hidden = (torch.rand(4, 6, 6) < 0.3) | (torch.rand(4, 6, 1) < 0.3)
        return {"x": torch.randn(4, 6, 8), "hidden": hidden, "mask": hidden * LOWEST}

    def forward(self, x, hidden, mask):
        keys = self.keys(x)
        scores = keys @ x.mT / 4
        lowest = torch.finfo(x.dtype).min
        masked = [
            torch.baddbmm(mask.clamp(min=lowest), keys, x.mT, alpha=0.25),
            scores.masked_fill(hidden, lowest),
            torch.where(hidden, lowest, scores),
        ]
        return self.head(sum(each.softmax(-1) @ keys for each in masked)).square().mean()


class Counting(nn.Module):
    """Two tokens, in different samples and positions, give the weight gradients of 256 and 1."""

    jitter = False

    def __init__(self):
        super().__init__()
        self.first, self.last = (nn.Linear(1, 1, bias=False) for _ in range(2))
        for layer in (self.first, self.last):
            nn.init.ones_(layer.weight)

    def batch(self, step):
        return {"x": torch.tensor([[16.0, 0], [0, 1]])[..., None]}

    def forward(self, x):
        return self.last(self.first(x)).square().sum() / 2


class CountingTied(Counting):
    """One weight gets 1 from its first use, and 256 from its last."""

    def __init__(self):
        super().__init__()
        self.last.weight = self.first.weight

    def batch(self, step):
        return {"x": torch.ones(1, 1)}

    def forward(self, x):
        return self.last(self.first(x) + 255).sum()


def train_in_fsdp2(model, batches, clip, adamw):
    """Each rank takes its half of each batch. Gives the fields of a Training."""
    from torch import distributed
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    mesh = distributed.init_device_mesh("cpu", (2,))
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    for module in (*model.layers, model):
        fully_shard(module, mesh=mesh, mp_policy=policy)
    optimizer = torch.optim.AdamW(model.parameters(), **adamw)
    losses, norms, gradients = [], [], {}
    for batch in batches:
        loss = model(**{name: rows.chunk(2)[mesh.get_rank()] for name, rows in batch.items()})
        loss.backward()
        if not gradients:
            gradients = {name: p.grad.full_tensor() for name, p in model.named_parameters()}
        distributed.all_reduce(total := loss.detach().clone())
        losses.append(total.item() / 2)
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), clip).full_tensor().item())
        optimizer.step()
        optimizer.zero_grad()
    state = {name: p.detach().full_tensor() for name, p in model.named_parameters()}
    return losses, norms, gradients, state


def main(folder, rank):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    store = torch.distributed.FileStore(str(folder / "store"), 2)
    torch.distributed.init_process_group("gloo", store=store, rank=rank, world_size=2)
    results = [train_in_fsdp2(*job) for job in torch.load(folder / "jobs", weights_only=False)]
    torch.save(results, folder / f"results{rank}")
    torch.distributed.destroy_process_group()
    # Gloo's threads at times abort the process while the interpreter shuts down.
    os._exit(0)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
