"""Turns writes to tensors, and to views of them, into new values.

All views of a tensor share one Storage, which holds its current value. A write to a view is
scattered back into that value, and other views are taken again when they are next read:

    row = x[0]; row += 1; use(x)      ->      use(select_scatter(x, add(select(x, 0), 1), 0))
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import torch
from torch._ops import OpOverload

from hyperplan.errors import HyperPlanError
from hyperplan.exporter import normalize
from hyperplan.exporter.graph import Arguments, Graph, TensorType, Value

aten = torch.ops.aten

_SCATTERS = {
    aten.slice.Tensor: aten.slice_scatter.default,
    aten.select.int: aten.select_scatter.default,
    aten.diagonal.default: aten.diagonal_scatter.default,
}


class Storage:
    """A tensor that is no view."""

    def __init__(self, value: Value, read_only: tuple[str, str] | None = None) -> None:
        """`read_only` is the cause and the remedy with which to refuse a write."""
        self._value, self._read_only = value, read_only

    def read(self, graph: Graph) -> Value:
        return self._value

    def write(self, graph: Graph, value: Value) -> None:
        if self._read_only:
            raise HyperPlanError(*self._read_only)
        self._value = value

    def reset(self, value: Value) -> None:
        """A change from outside the step, such as the optimizer's."""
        self._value = value


@dataclass(eq=False)
class View:
    """Result `index` of `op(parent, **arguments)`."""

    parent: Storage | View
    op: OpOverload
    arguments: Arguments
    types: Sequence[TensorType | None]
    index: int
    # The parent's value when this view was last taken, and the view's value then.
    source: Value
    value: Value

    def read(self, graph: Graph) -> Value:
        source = self.parent.read(graph)
        if source is not self.source:
            arguments = self.arguments | {"self": source}
            value = normalize.add_normalized(graph, self.op, arguments, self.types)[self.index]
            assert value is not None
            self.source, self.value = source, value
        return self.value

    def write(self, graph: Graph, value: Value) -> None:
        self.parent.write(graph, self._scatter(graph, self.parent.read(graph), value))
        self.source, self.value = self.parent.read(graph), value

    def _scatter(self, graph: Graph, whole: Value, part: Value) -> Value:
        """The parent's value once this view holds `part`."""
        op, same_size = self.op, math.prod(whole.shape) == math.prod(part.shape)
        if op in (*normalize.COPIES, *normalize.RESHAPES, aten.expand.default) and same_size:
            return normalize.reshape(graph, part, whole.shape)
        if op in normalize.PERMUTES:
            dims = normalize.permutation_of(op, self.arguments)
            return normalize.permute(graph, part, [dims.index(dim) for dim in range(len(dims))])
        position = {name: item for name, item in self.arguments.items() if name != "self"}
        if op is aten.unbind.int:
            op, position = aten.select.int, position | {"index": self.index}
        elif op in normalize.SPLITS:
            dim = position["dim"]
            start = sum(type_.shape[dim] for type_ in self.types[: self.index] if type_)
            op = aten.slice.Tensor
            position = {"dim": dim, "start": start, "end": start + part.shape[dim], "step": 1}
        if op not in _SCATTERS:
            raise HyperPlanError(
                f"the model writes to a view made by '{op}', which cannot be traced",
                "clone the view before writing to it",
            )
        arguments = {"self": whole, "src": part} | position
        [result] = normalize.add_normalized(graph, _SCATTERS[op], arguments, [whole.type])
        assert result is not None
        return result


@cache
def pure_variant(op: OpOverload) -> OpOverload:
    """The op that returns what an in-place or `out=` op writes."""

    def inputs(candidate: OpOverload) -> list[str]:
        return [str(formal.type) for formal in candidate._schema.arguments if not formal.is_out]

    name = op._opname.removesuffix("_")
    for spelling in (name, f"{name}_functional"):
        packet = getattr(aten, spelling, None)
        for overload in packet.overloads() if packet else ():
            candidate: OpOverload = getattr(packet, overload)
            if not candidate._schema.is_mutable and inputs(candidate) == inputs(op):
                return candidate
    raise HyperPlanError(
        f"'{op}' changes its arguments, and has no variant that returns the result instead",
        "compute the result with ops that leave their arguments alone",
    )
