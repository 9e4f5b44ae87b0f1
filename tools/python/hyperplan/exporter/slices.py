"""Respells slices that together tile a dimension as one split, and their gradients as one cat.

    x[:2], x[2:]                                          ->    split_with_sizes(x, [2, 4])
    slice_backward(a, 0, 2) + slice_backward(b, 2, 6)     ->    cat([a, b])

Only then does the compiler see a fused weight's parts, and can give each rank a share of each.
It runs on the finished graph, since a slice does not know of its later siblings. Only ops of one
module are joined, so that nothing lives much longer than it did.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable

import torch

from hyperplan.exporter.graph import Graph, Kind, Node, Value, name_arguments, replace

aten = torch.ops.aten

type _Bounds = tuple[int, int]


def join_slices(graph: Graph) -> None:
    """The graph must hold no dead nodes. This leaves some."""
    siblings, body = _siblings(graph.body), graph.body
    readers = Counter(operand for node in body for operand in node.operands)
    successors: dict[Value, Value] = {}
    sums = _Sums(graph, readers)
    graph.body = []
    for node in body:
        node.arguments = replace(node.arguments, Value, lambda old: successors.get(old, old))
        graph.location = node.location
        if node in siblings:
            successors.update(_split(graph, siblings[node]))
        elif node.op is aten.add.Tensor and (total := sums.join(node)):
            successors[_result(node)] = total
            readers[total] += readers[_result(node)]
        graph.body.append(node)


def _result(node: Node) -> Value:
    [result] = node.results
    assert result is not None
    return result


def _module(node: Node) -> str | None:
    return node.location.module if node.location else None


def _bounds(node: Node) -> _Bounds:
    return node.arguments["start"], node.arguments["end"]


def _tile(bounds: Iterable[_Bounds], size: int) -> bool:
    starts, ends = zip(*sorted(bounds), strict=True)
    return (*starts, size) == (0, *ends)


def _siblings(body: list[Node]) -> dict[Node, list[Node]]:
    """The slices that tile a dimension, under the first of them."""
    groups: dict[tuple[Value, int, str | None, bool], list[Node]] = defaultdict(list)
    in_backward = False
    for node in body:
        in_backward |= node.kind is Kind.LOSS
        if node.op is aten.slice.Tensor and node.arguments["step"] == 1 and not node.static:
            whole, dim = node.arguments["self"], node.arguments["dim"]
            if _result(node).shape[dim]:
                groups[whole, dim, _module(node), in_backward].append(node)
    return {
        nodes[0]: nodes
        for (whole, dim, *_), nodes in groups.items()
        if _tile(set(map(_bounds, nodes)), whole.shape[dim])
    }


def _split(graph: Graph, slices: list[Node]) -> dict[Value, Value]:
    """Gives the part that takes each slice's place."""
    types = dict(sorted((_bounds(node), _result(node).type) for node in slices))
    op, first = aten.split_with_sizes.default, slices[0].arguments
    sizes = [end - start for start, end in types]
    arguments = name_arguments(op, (first["self"], sizes, first["dim"]), {})
    parts = dict(zip(types, graph.call(op, arguments, list(types.values())), strict=True))
    return {_result(node): part for node in slices if (part := parts[_bounds(node)])}


def _is_padded(value: Value) -> bool:
    return value.node.op is aten.slice_backward.default and value.node.arguments["step"] == 1


class _Sums:
    """Follows the additions by which autograd collects a gradient."""

    def __init__(self, graph: Graph, readers: Counter[Value]) -> None:
        self._graph, self._readers = graph, readers
        # The terms of each sum that has a slice's gradient among them.
        self._terms: dict[Value, list[Value]] = {}

    def join(self, add: Node) -> Value | None:
        """What takes the place of an addition, if it completes a tiling."""
        total, operands = _result(add), add.operands
        if add.arguments["alpha"] != 1 or [item.type for item in operands] != [total.type] * 2:
            return None
        for one, other in (operands, operands[::-1]):
            if _is_padded(one) and 0 in one.node.arguments["grad_output"].shape:
                return other
        terms = [term for item in operands for term in self._terms_of(item, add)]
        padded = [term for term in terms if _is_padded(term) and _module(term.node) == _module(add)]
        for dim, size in enumerate(total.shape):
            tiles = [term for term in padded if term.node.arguments["dim"] == dim]
            if tiles and _tile((_bounds(term.node) for term in tiles), size):
                return self._add_up(tiles, dim, [term for term in terms if term not in tiles])
        if padded:
            self._terms[total] = terms
        return None

    def _terms_of(self, value: Value, add: Node) -> list[Value]:
        is_private = self._readers[value] == 1 and _module(value.node) == _module(add)
        return self._terms.get(value, [value]) if is_private else [value]

    def _add_up(self, tiles: list[Value], dim: int, others: list[Value]) -> Value:
        nodes = sorted((tile.node for tile in tiles), key=_bounds)
        parts = [node.arguments["grad_output"] for node in nodes]
        total = self._graph.emit(aten.cat.default, tiles[0].type, parts, dim)
        for other in others:
            total = self._graph.emit(aten.add.Tensor, total.type, total, other)
        return total
