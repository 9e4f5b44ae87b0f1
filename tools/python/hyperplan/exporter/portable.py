"""Respells the ops that would tie an export to the CPU that it was traced on.

On CUDA, some of them give results of other shapes or dtypes. The others read a tensor on the host,
which would make it wait for the GPU in the middle of a step.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from hyperplan.exporter.decompose import widen
from hyperplan.exporter.graph import Arguments, replace

aten = torch.ops.aten


def norm_in_float32(
    norm: Callable[..., Tensor], input: Tensor, *args: Any, **kwargs: Any
) -> Tensor | None:
    """The dtype of a 16-bit norm's statistics depends on the device. It runs above autograd."""
    if input.dtype not in (torch.float16, torch.bfloat16):
        return None
    args, kwargs = replace((args, kwargs), Tensor, widen)
    return norm(widen(input), *args, **kwargs).to(input.dtype)


def respelling(op: OpOverload, arguments: Arguments) -> Callable[[], object] | None:
    """What computes the op alike on every device, if it needs that. It runs below autograd."""
    if op is aten.index_put.default:
        return _put_under_mask(*arguments.values())
    function = _RESPELLINGS.get(op)
    return partial(function, *arguments.values()) if function else None


def _put_under_mask(
    x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool
) -> Callable[[], Tensor] | None:
    """`x[:, mask] = values`, where every position that the mask marks gets the same values."""
    used = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    if len(used) != 1 or used[0][1].dtype != torch.bool:
        return None
    [(before, mask)] = used
    after = x.dim() - before - mask.dim()
    # As the values are broadcast to the selection, which has one dimension for the whole mask.
    shape = ([1] * (before + 1 + after) + list(values.shape))[-(before + 1 + after) :]
    if shape[before] != 1:
        return None

    def put() -> Tensor:
        spread = values.reshape([*shape[:before], *[1] * mask.dim(), *shape[before + 1 :]])
        marks = mask.reshape([*mask.shape, *[1] * after])
        return torch.where(marks, x + spread if accumulate else spread, x)

    return put


def _masked_fill(x: Tensor, mask: Tensor, value: Tensor) -> Tensor:
    return torch.where(mask, value.to(x.dtype), x)


def _masked_scatter_backward(grad: Tensor, mask: Tensor, sizes: Sequence[int]) -> Tensor:
    """Unmarked elements all go to one spare slot at the end."""
    count, marks = math.prod(sizes), mask.expand(grad.shape).flatten()
    slots = (marks.cumsum(0) - 1).masked_fill(~marks, count)
    return grad.new_zeros(count + 1).scatter(0, slots, grad.flatten())[:count].reshape(sizes)


def _log_sigmoid(x: Tensor) -> tuple[Tensor, None]:
    """The second result is scratch memory, which is empty on CUDA."""
    x = widen(x)
    return x.clamp(max=0) - (-x.abs()).exp().log1p(), None


def _log_sigmoid_backward(grad: Tensor, x: Tensor, buffer: Tensor) -> Tensor:
    return grad * (-widen(x)).sigmoid()


_RESPELLINGS: dict[OpOverload, Callable[..., object]] = {
    aten.masked_fill.Tensor: _masked_fill,
    aten.masked_scatter_backward.default: _masked_scatter_backward,
    aten.log_sigmoid_forward.default: _log_sigmoid,
    aten.log_sigmoid_backward.default: _log_sigmoid_backward,
}
