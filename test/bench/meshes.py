"""The meshes that are timed, each with the way to get the same parallelism from PyTorch."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module


@dataclass(frozen=True)
class Mesh:
    ranks: int
    # For hp-opt, besides --mesh.
    flags: tuple[str, ...]
    # (model, global batch, rank, ranks) -> a function that runs this rank's forward and backward.
    # That returns a loss, whose mean over the ranks is the global one.
    parallelize: Callable
    # Those that `parallelize` cannot handle.
    without_workloads: tuple[str, ...] = ()


def layers_of(model):
    return next(module for module in model.modules() if isinstance(module, nn.ModuleList))


def step_on(model, batch):
    def forward_and_backward():
        output = model(**batch)
        loss = getattr(output, "loss", output)
        loss.backward()
        return loss.item()

    return forward_and_backward


def fsdp2(model, batch, rank, ranks):
    devices = init_device_mesh("cpu", (ranks,))
    for layer in layers_of(model):
        fully_shard(layer, mesh=devices)
    fully_shard(model, mesh=devices)
    return step_on(model, {name: rows.tensor_split(ranks)[rank] for name, rows in batch.items()})


def tensor_parallel(model, batch, rank, ranks):
    """The annotations that PyTorch needs for the model of examples/decoder.py."""
    columns = ("attention.query", "attention.key", "attention.value", "gate", "up")
    styles = {f"layers.*.{name}": ColwiseParallel() for name in columns}
    styles |= {f"layers.*.{name}": RowwiseParallel() for name in ("attention.output", "down")}
    styles["head"] = ColwiseParallel(output_layouts=Replicate())
    parallelize_module(model, init_device_mesh("cpu", (ranks,)), styles)
    return step_on(model, batch)


MESHES = {
    "fsdp=2": Mesh(ranks=2, flags=(), parallelize=fsdp2),
    # PyTorch's styles do not cover GPT-2's fused Conv1D layers.
    "tp=2": Mesh(ranks=2, flags=(), parallelize=tensor_parallel, without_workloads=("gpt2",)),
}
