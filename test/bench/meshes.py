"""The meshes that are timed, each with the way to get the same parallelism from PyTorch."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard


@dataclass(frozen=True)
class Mesh:
    ranks: int
    # For hp-opt, besides --mesh.
    flags: tuple[str, ...]
    # (model, global batch, rank, ranks) -> a function that runs this rank's forward and backward.
    # That returns a loss, whose mean over the ranks is the global one.
    parallelize: Callable


def layers_of(model):
    return next(module for module in model.modules() if isinstance(module, nn.ModuleList))


def fsdp2(model, batch, rank, ranks):
    devices = init_device_mesh("cpu", (ranks,))
    for layer in layers_of(model):
        fully_shard(layer, mesh=devices)
    fully_shard(model, mesh=devices)
    share = {name: rows.tensor_split(ranks)[rank] for name, rows in batch.items()}

    def forward_and_backward():
        output = model(**share)
        loss = getattr(output, "loss", output)
        loss.backward()
        return loss.item()

    return forward_and_backward


MESHES = {"fsdp=2": Mesh(ranks=2, flags=(), parallelize=fsdp2)}
