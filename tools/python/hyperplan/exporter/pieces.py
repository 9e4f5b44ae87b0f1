"""Finds out whether some values are just the pieces of one tensor, in their order."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from hyperplan.exporter.graph import Value

aten = torch.ops.aten


class _Piece(NamedTuple):
    whole: Value
    dim: int
    start: int
    end: int


def whole_of(parts: Sequence[Value]) -> tuple[Value, int] | None:
    """The tensor that was cut into `parts`, and along which dimension. Each may be reshaped."""
    first, covered = _as_piece(parts[0]), 0
    if first is None:
        return None
    for piece in map(_as_piece, parts):
        if piece is None or piece[:3] != (first.whole, first.dim, covered):
            return None
        covered = piece.end
    return (first.whole, first.dim) if covered == first.whole.shape[first.dim] else None


def _as_piece(value: Value) -> _Piece | None:
    if value.node.op is aten.reshape.default:
        value = value.node.arguments["self"]
    op, arguments = value.node.op, value.node.arguments
    if op is aten.split_with_sizes.default:
        start = sum(arguments["split_sizes"][: value.node.results.index(value)])
        end = start + value.shape[arguments["dim"]]
    elif op is aten.slice.Tensor and arguments["step"] == 1:
        start, end = arguments["start"], arguments["end"]
    elif op is aten.select.int:
        start, end = arguments["index"], arguments["index"] + 1
    else:
        return None
    return _Piece(arguments["self"], arguments["dim"], start, end)
