"""Checks that a model's second step computes what its first does: a plan repeats the first.

Values get numbers, equal ones if the same op makes them from operands with equal numbers.
"""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from hyperplan.errors import Location
from hyperplan.exporter.graph import Kind, Node, TensorType, Value, replace
from hyperplan.exporter.static import StaticValues, compact, untraced


class Traced(NamedTuple):
    """One step."""

    # Its own ops are those from `start` on. It may use what the step before it has kept.
    body: list[Node]
    start: int
    # What it reads in place of the inputs, the seed and the state that the graph declares.
    sources: Mapping[Value, Value]
    # The loss, the gradients and the buffers' new values, by their names.
    results: Mapping[object, Value]


class Difference(NamedTuple):
    location: Location | None


def find_difference(first: Traced, second: Traced) -> Difference | None:
    """Points to the earliest op that only one of the steps has."""
    table = _Table()
    steps = [_Numbering(step, table) for step in (second, first)]
    if steps[0].results == steps[1].results:
        return None
    for step, other in (steps, steps[::-1]):
        shared = set(other.calls.values())
        for node in step.own:
            if step.calls[node] not in shared:
                return Difference(node.location)
    return Difference(None)


class _Table:
    def __init__(self) -> None:
        self._numbers: dict[object, int] = {}
        self._contents: dict[TensorType, list[tuple[Value, Tensor]]] = defaultdict(list)

    def number(self, key: object) -> int:
        return self._numbers.setdefault(key, len(self._numbers))

    def number_by_contents(self, value: Value) -> int:
        """The first step may compute a table that the second finds ready."""
        with untraced():
            contents = compact(StaticValues().evaluate(value))
            for earlier, known in self._contents[value.type]:
                if earlier is value or torch.allclose(contents, known, 0, 0, equal_nan=True):
                    return self.number(earlier)
        self._contents[value.type].append((value, contents))
        return self.number(value)


class _Numbering:
    def __init__(self, step: Traced, table: _Table) -> None:
        self._step, self._table = step, table
        self._declared = {own: declared for declared, own in step.sources.items()}
        self.calls: dict[Node, int] = {}
        live = {value.node for value in step.results.values()}
        for node in reversed(step.body):
            if node in live:
                live.update(operand.node for operand in node.operands)
        for node in step.body:
            if node in live and node.kind is Kind.ATEN and not node.static:
                # As text, so that NaN equals NaN.
                arguments = repr(replace(node.arguments, Value, lambda item: {self._of(item)}))
                self.calls[node] = table.number((node.op, arguments))
        self.own = [node for node in step.body[step.start :] if node in self.calls]
        self.results = {name: self._of(value) for name, value in step.results.items()}

    def _of(self, value: Value) -> int:
        node = value.node
        if node.static:
            return self._table.number_by_contents(value)
        if node in self.calls:
            return self._table.number((self.calls[node], node.results.index(value)))
        if value in self._declared:
            return self._table.number(self._declared[value])
        return self._table.number(("outdated", value) if value in self._step.sources else value)
