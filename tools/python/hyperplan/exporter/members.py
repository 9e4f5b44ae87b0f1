"""A module's parameters and buffers: their names, and which of them share memory."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor, nn

from hyperplan.errors import HyperPlanError, summarize


@dataclass(eq=False)
class Member:
    """One distinct parameter or buffer."""

    tensor: Tensor
    # The module and the attribute that hold it, by each path that leads to it.
    holders: dict[str, tuple[nn.Module, str]] = field(default_factory=dict)
    # Its keys in the state dict.
    saved_names: list[str] = field(default_factory=list)

    @property
    def names(self) -> list[str]:
        return self.saved_names or list(self.holders)


def members(root: nn.Module) -> tuple[list[Member], list[Member]]:
    """The parameters and the buffers, in the module's order."""
    parameters: dict[int, Member] = {}
    buffers: dict[int, Member] = {}
    for path, module in root.named_modules(remove_duplicate=False):
        for found, held in ((parameters, module._parameters), (buffers, module._buffers)):
            for attribute, tensor in held.items():
                if tensor is not None:
                    member = found.setdefault(id(tensor), Member(tensor))
                    member.holders[join(path, attribute)] = module, attribute
    # Hooks may rename the keys, as checkpoint_wrapper's do.
    keys: dict[int, list[str]] = {}
    for key, item in _state_dict(root).items():
        keys.setdefault(id(item), []).append(key)
    for member in (*parameters.values(), *buffers.values()):
        member.saved_names = keys.get(id(member.tensor)) or [
            path
            for path, (module, attribute) in member.holders.items()
            if attribute not in module._non_persistent_buffers_set
        ]
    return list(parameters.values()), list(buffers.values())


def _state_dict(root: nn.Module) -> dict[str, object]:
    try:
        return root.state_dict(keep_vars=True)
    except Exception as error:
        raise HyperPlanError(
            f"state_dict(keep_vars=True) fails: {summarize(error)}",
            "check that it runs in plain PyTorch: it gives the weights their names",
        ) from error


def join(path: str, attribute: str) -> str:
    return f"{path}.{attribute}" if path else attribute


def module_paths(root: nn.Module) -> dict[int, list[str]]:
    """By each module's id. They leave out the wrappers that the state dict's keys leave out."""
    wrappers: set[str] = set()
    parameters, buffers = members(root)
    for member in parameters + buffers:
        path, key = next(iter(member.holders)).split("."), member.names[0].split(".")
        if [step for step in path if step in key] == key:
            wrappers.update(set(path) - set(key))
    paths: dict[int, list[str]] = {}
    for name, module in root.named_modules(remove_duplicate=False):
        steps = (step for step in name.split(".") if step not in wrappers)
        paths.setdefault(id(module), []).append(".".join(steps))
    return paths


class _Span(NamedTuple):
    """The bytes from a tensor's first element to its last."""

    space: str
    start: int
    end: int
    member: Member


def overlapping(candidates: Sequence[Member]) -> Iterator[tuple[Member, Member]]:
    """The pairs that have an element in common. Columns of one matrix have none."""
    spans = [_span(member) for member in candidates if member.tensor.numel()]
    reaching: list[_Span] = []
    for span in sorted(spans, key=lambda span: span[:2]):
        reaching = [low for low in reaching if low.space == span.space and low.end > span.start]
        for low in reaching:
            used = torch.zeros(max(low.end, span.end) - low.start, dtype=torch.bool)
            _bytes_of(low, used, low.start).fill_(True)
            if _bytes_of(span, used, low.start).any():
                yield low.member, span.member
        reaching.append(span)


def _span(member: Member) -> _Span:
    tensor, storage = member.tensor, member.tensor.untyped_storage()
    # Every storage on the meta device has the address 0.
    space, base = (
        (f"{storage._cdata}", 0) if tensor.is_meta else (f"{tensor.device}", storage.data_ptr())
    )
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    start = base + int(tensor.storage_offset()) * tensor.itemsize
    return _Span(space, start, start + (last + 1) * tensor.itemsize, member)


def _bytes_of(span: _Span, memory: Tensor, address: int) -> Tensor:
    """The tensor's bytes within `memory`, which starts at `address`."""
    tensor = span.member.tensor
    strides = [step * tensor.itemsize for step in tensor.stride()]
    return memory.as_strided((*tensor.shape, tensor.itemsize), (*strides, 1), span.start - address)
