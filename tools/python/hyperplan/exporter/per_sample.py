"""Respells calls that span the batch, although each sample only ever meets its own data.

As written they would have to gather the batch, and could not run in micro-batches.
"""

import math
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor
from torch._ops import OpOverload

from hyperplan import ops
from hyperplan.exporter.graph import Arguments, Value
from hyperplan.exporter.static import StaticValues, compact, evaluate_on, untraced

aten = torch.ops.aten


class PerSample:
    """Each method gives None for a call that is not of its kind."""

    def __init__(
        self,
        value_of: Callable[[Tensor], Value],
        statics: StaticValues,
        batch: Mapping[str, Tensor],
    ) -> None:
        self._value_of, self._statics, self._batch = value_of, statics, batch
        self._samples = len(next(iter(batch.values())))

    def masked_scatter(self, input: Tensor, mask: Tensor, source: Tensor) -> Tensor | None:
        """Each sample's placeholders take that sample's features. It runs above autograd."""
        if mask.dtype != torch.bool or source.dtype != input.dtype or not input.numel():
            return None
        if not input.dim() == mask.dim() > 1 or not len(input) == len(mask) == self._samples:
            return None
        if torch.broadcast_shapes(input.shape, mask.shape) != input.shape:
            return None
        # A row is made of the last dimensions, along which the mask does not change.
        lead = mask.dim()
        while lead > 2 and (mask.shape[lead - 1] == 1 or mask.stride(lead - 1) == 0):
            lead -= 1
        length, width = math.prod(input.shape[1:lead]), math.prod(input.shape[lead:])
        rows, rest = divmod(source.numel(), self._samples * width)
        if rest or not 0 < rows < length or math.prod(mask.shape[1:]) == 1:
            return None
        marks = compact(mask).expand(*input.shape[:lead], *[1] * (input.dim() - lead))
        marks = marks.reshape(-1, length)
        if not self._marks_evenly(marks, rows):
            return None
        tokens, features = input.reshape(-1, length, width), source.reshape(-1, rows, width)
        merged: Tensor = ops.scatter_rows(tokens, marks, features, self._samples)
        return merged.reshape(input.shape)

    def _marks_evenly(self, marks: Tensor, rows: int) -> bool:
        """Whether to expect `rows` marks in each sample. The op checks that in every step."""
        value = self._value_of(marks)
        with untraced():
            example = evaluate_on(value, self._batch)
            if example is None:
                return False
            # An example without any placeholder only gives the shapes.
            return example.is_meta or not example.any() or bool((example.sum(1) == rows).all())

    def indexing(self, op: OpOverload, arguments: Arguments) -> Callable[[], Tensor] | None:
        """What computes `x[arange(n), index]`, or a write to it, by a gather or a scatter.

        It runs below autograd, where the backward of each of the two is the other.
        """
        if op not in (aten.index.Tensor, aten.index_put.default):
            return None
        x, indices = arguments["self"], arguments["indices"]
        used = [dim for dim, index in enumerate(indices) if index is not None]
        if len(used) != 2 or used[0] != 0 or not x.numel():
            return None
        rows, index = indices[0], indices[used[1]]
        if any(item.dtype not in (torch.int64, torch.int32) for item in (rows, index)):
            return None
        picked = torch.broadcast_shapes(rows.shape, index.shape)
        if not picked or picked[0] != len(x) or not self._counts_rows(rows, picked):
            return None
        if op is aten.index.Tensor:
            return lambda: _gather(x, used[1], index, picked)
        values, accumulate = arguments["values"], arguments["accumulate"]
        return lambda: _scatter(x, used[1], index, picked, values, accumulate)

    def _counts_rows(self, rows: Tensor, picked: Sequence[int]) -> bool:
        value = self._value_of(rows)
        if not value.node.static or rows.dim() != len(picked) or 0 in picked:
            return False
        with untraced():
            counting = torch.arange(picked[0]).reshape(-1, *[1] * (len(picked) - 1))
            return bool((compact(self._statics.evaluate(value)) == counting).all())


def _positions(x: Tensor, index: Tensor, picked: Sequence[int]) -> Tensor:
    """`index` as gather and scatter take it, for dimension 1 of `x`."""
    index = index.long()
    index = torch.where(index < 0, index + x.shape[1], index)
    rest = x.shape[2:]
    return index.expand(picked).reshape(len(x), -1, *[1] * len(rest)).expand(-1, -1, *rest)


def _gather(x: Tensor, dim: int, index: Tensor, picked: Sequence[int]) -> Tensor:
    x = x.movedim(dim, 1)
    return x.gather(1, _positions(x, index, picked)).reshape(*picked, *x.shape[2:])


def _scatter(
    x: Tensor, dim: int, index: Tensor, picked: Sequence[int], values: Tensor, accumulate: bool
) -> Tensor:
    x = x.movedim(dim, 1)
    positions = _positions(x, index, picked)
    source = values.to(x.dtype).expand(*picked, *x.shape[2:]).reshape(positions.shape)
    return (x.scatter_add if accumulate else x.scatter)(1, positions, source).movedim(1, dim)
