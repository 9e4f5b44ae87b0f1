"""Gives each meaning one spelling, so that the compiler has few ops to know.

Ops are normalised as they are added. `view(t(t(x)), [-1])` becomes `reshape(x, [12])`, and an op
that changes nothing is not added at all. Ops that this leaves unused are removed at the end.
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch._ops import OpOverload, OpOverloadPacket

from hyperplan.exporter.graph import Arguments, Graph, TensorType, Value, name_arguments
from hyperplan.exporter.pieces import whole_of

aten = torch.ops.aten

# A rule gets an op's arguments and result types. None leaves the op as it is.
type _Result = Value | Sequence[Value | None] | None
type _Rule = Callable[..., _Result]
_RULES: dict[OpOverload | OpOverloadPacket, _Rule] = {}

# These say where and how a tensor is stored, which is the plan's business.
_STORAGE_ARGUMENTS = frozenset(
    ["device", "layout", "memory_format", "pin_memory", "non_blocking", "generator"]
)

_TENSOR_OVERLOADS = {
    aten.add.Scalar: aten.add.Tensor,
    aten.sub.Scalar: aten.sub.Tensor,
    aten.mul.Scalar: aten.mul.Tensor,
    aten.div.Scalar: aten.div.Tensor,
    aten.div.Scalar_mode: aten.div.Tensor_mode,
}


def add_normalized(
    graph: Graph, op: OpOverload, arguments: Arguments, types: Sequence[TensorType | None]
) -> Sequence[Value | None]:
    """Adds a pure op to the graph in normal form, and gives its results."""
    op = _TENSOR_OVERLOADS.get(op) or _without_copy(op)
    rule = _RULES.get(op) or _RULES.get(op.overloadpacket)
    if rule and (result := rule(graph, arguments, *types)) is not None:
        return [result] if isinstance(result, Value) else result
    kept = {name: value for name, value in arguments.items() if name not in _STORAGE_ARGUMENTS}
    if "dtype" in arguments and "device" in arguments and types[0]:
        kept["dtype"] = types[0].dtype  # The runtime need not share our default dtype.
    return graph.call(op, kept, types)


def _without_copy(op: OpOverload) -> OpOverload:
    """Values have no aliases, so `slice_copy` is `slice`."""
    if torch.Tag.view_copy not in op.tags:
        return op
    view: OpOverload = getattr(getattr(aten, op._opname.removesuffix("_copy")), op._overloadname)
    return view


def reshape(graph: Graph, value: Value, shape: Sequence[int]) -> Value:
    if value.node.op is aten.reshape.default:
        value = value.node.arguments["self"]
    if value.shape == tuple(shape):
        return value
    type_ = TensorType(tuple(shape), value.dtype)
    return graph.emit(aten.reshape.default, type_, value, list(shape))


def permute(graph: Graph, value: Value, dims: Sequence[int]) -> Value:
    if value.node.op is aten.permute.default:
        earlier = value.node.arguments
        value, dims = earlier["self"], [earlier["dims"][dim] for dim in dims]
    if list(dims) == sorted(dims):
        return value
    type_ = TensorType(tuple(value.shape[dim] for dim in dims), value.dtype)
    return graph.emit(aten.permute.default, type_, value, list(dims))


def expand(graph: Graph, value: Value, shape: Sequence[int]) -> Value:
    if math.prod(shape) == math.prod(value.shape):
        return reshape(graph, value, shape)
    type_ = TensorType(tuple(shape), value.dtype)
    return graph.emit(aten.expand.default, type_, value, list(shape))


def cast(graph: Graph, value: Value, dtype: torch.dtype) -> Value:
    if value.dtype == dtype:
        return value
    type_ = TensorType(value.shape, dtype)
    [result] = graph.call(aten._to_copy.default, {"self": value, "dtype": dtype}, [type_])
    assert result is not None
    return result


def full(graph: Graph, type_: TensorType, fill: complex) -> Value:
    arguments = {"size": list(type_.shape), "fill_value": fill, "dtype": type_.dtype}
    [result] = graph.call(aten.full.default, arguments, [type_])
    assert result is not None
    return result


def permutation_of(op: OpOverload, arguments: Arguments) -> list[int]:
    """The order of dimensions after a `t`, `transpose` or `permute`."""
    rank = len(arguments["self"].shape)
    if op is aten.permute.default:
        return [dim % rank for dim in arguments["dims"]]
    dims = list(range(rank))
    if rank > 1:
        first, second = arguments.get("dim0", 0), arguments.get("dim1", 1)
        dims[first], dims[second] = dims[second], dims[first]
    return dims


def _rule(*ops: OpOverload | OpOverloadPacket) -> Callable[[_Rule], _Rule]:
    def register(rule: _Rule) -> _Rule:
        _RULES.update(dict.fromkeys(ops, rule))
        return rule

    return register


COPIES = (aten.clone.default, aten.detach.default, aten.alias.default, aten.lift_fresh.default)
PERMUTES = (aten.t.default, aten.transpose.int, aten.permute.default)
RESHAPES = (
    aten.view.default,
    aten._unsafe_view.default,
    aten._reshape_alias.default,
    aten.unsqueeze.default,
    aten.squeeze.default,
    aten.squeeze.dim,
    aten.squeeze.dims,
)
SPLITS = (
    aten.split.Tensor,
    aten.split_with_sizes.default,
    aten.unsafe_split.Tensor,
    aten.unsafe_split_with_sizes.default,
)


@_rule(*COPIES, *RESHAPES)
def _reshape(graph: Graph, arguments: Arguments, result: TensorType) -> _Result:
    value: Value = arguments["self"]
    return value if value.type == result else reshape(graph, value, result.shape)


def _permute(op: OpOverload) -> _Rule:
    return lambda graph, named, _: permute(graph, named["self"], permutation_of(op, named))


_RULES.update({op: _permute(op) for op in PERMUTES})


@_rule(aten.expand.default)
def _expand(graph: Graph, arguments: Arguments, result: TensorType) -> _Result:
    return expand(graph, arguments["self"], result.shape)


@_rule(aten._to_copy.default)
def _cast(graph: Graph, arguments: Arguments, result: TensorType) -> _Result:
    return cast(graph, arguments["self"], result.dtype)


@_rule(aten.copy.default, aten.fill.Tensor)
def _overwrite(graph: Graph, arguments: Arguments, result: TensorType) -> _Result:
    source = arguments["src"] if "src" in arguments else arguments["value"]
    if not isinstance(source, Value):
        return full(graph, result, source)
    return expand(graph, cast(graph, source, result.dtype), result.shape)


@_rule(aten._conj.default)
def _conjugate(graph: Graph, arguments: Arguments, result: TensorType) -> _Result:
    return graph.emit(aten._conj_physical.default, result, arguments["self"])


@_rule(aten._neg_view.default)
def _negate(graph: Graph, arguments: Arguments, result: TensorType) -> _Result:
    return graph.emit(aten.neg.default, result, arguments["self"])


@_rule(aten.zeros, aten.zeros_like, aten.new_zeros, aten.zero, aten._efficientzerotensor)
@_rule(aten.empty, aten.empty_like, aten.new_empty, aten.empty_strided, aten.new_empty_strided)
def _zeros(graph: Graph, arguments: Arguments, result: TensorType) -> _Result:
    return full(graph, result, 0)


@_rule(aten.ones, aten.ones_like, aten.new_ones)
def _ones(graph: Graph, arguments: Arguments, result: TensorType) -> _Result:
    return full(graph, result, 1)


@_rule(aten.full, aten.full_like, aten.new_full, aten.scalar_tensor, aten.fill.Scalar)
def _filled(graph: Graph, arguments: Arguments, result: TensorType) -> _Result:
    [fill] = (arguments[name] for name in ("fill_value", "s", "value") if name in arguments)
    return full(graph, result, fill)


def _slice_bounds(arguments: Arguments, shape: Sequence[int]) -> tuple[int, int, int, int]:
    dim, step = arguments["dim"] % len(shape), arguments["step"]
    start, end, _ = slice(arguments["start"], arguments["end"]).indices(shape[dim])
    return dim, start, max(start, end), step


@_rule(aten.slice.Tensor)
def _slice(graph: Graph, arguments: Arguments, result: TensorType) -> _Result:
    value: Value = arguments["self"]
    if value.type == result:
        return value
    return graph.emit(aten.slice.Tensor, result, value, *_slice_bounds(arguments, value.shape))


@_rule(aten.slice_backward.default)
def _slice_backward(graph: Graph, arguments: Arguments, result: TensorType) -> _Result:
    grad: Value = arguments["grad_output"]
    if grad.type == result:
        return grad
    bounds = _slice_bounds(arguments, result.shape)
    return graph.emit(aten.slice_backward.default, result, grad, list(result.shape), *bounds)


@_rule(aten.slice_scatter.default)
def _slice_scatter(graph: Graph, arguments: Arguments, result: TensorType) -> _Result:
    source: Value = arguments["src"]
    if source.type == result:
        return source
    bounds = _slice_bounds(arguments, result.shape)
    return graph.emit(aten.slice_scatter.default, result, arguments["self"], source, *bounds)


def _select(op: OpOverload) -> _Rule:
    def rule(graph: Graph, arguments: Arguments, result: TensorType) -> _Result:
        shape = arguments["self"].shape if op is aten.select.int else result.shape
        dim = arguments["dim"] % len(shape)
        position = {"dim": dim, "index": arguments["index"] % shape[dim]}
        return graph.call(op, arguments | position, [result])

    return rule


for _op in (aten.select.int, aten.select_backward.default, aten.select_scatter.default):
    _RULES[_op] = _select(_op)


@_rule(*SPLITS)
def _split(graph: Graph, arguments: Arguments, *parts: TensorType) -> _Result:
    value: Value = arguments["self"]
    if len(parts) == 1:
        return value
    op, dim = aten.split_with_sizes.default, arguments["dim"] % len(value.shape)
    sizes = [part.shape[dim] for part in parts]
    return graph.call(op, name_arguments(op, (value, sizes, dim), {}), parts)


@_rule(aten.unbind.int)
def _unbind(graph: Graph, arguments: Arguments, *parts: TensorType) -> _Result:
    value: Value = arguments["self"]
    dim = arguments["dim"] % len(value.shape)
    thin = TensorType((*value.shape[:dim], 1, *value.shape[dim + 1 :]), value.dtype)
    pieces = _split(graph, arguments, *[thin] * len(parts))
    pieces = [pieces] if isinstance(pieces, Value) else pieces or []
    return [piece and reshape(graph, piece, parts[0].shape) for piece in pieces]


@_rule(aten.cat.default)
def _cat(graph: Graph, arguments: Arguments, result: TensorType) -> _Result:
    # An empty key-value cache joins its first entry as a tensor of shape [0].
    parts = [cast(graph, part, result.dtype) for part in arguments["tensors"] if all(part.shape)]
    if len(parts) < 2:
        return parts or full(graph, result, 0)
    dim = arguments["dim"] % len(result.shape)
    return _rejoin(graph, parts, dim, result) or graph.emit(aten.cat.default, result, parts, dim)


def _rejoin(graph: Graph, parts: list[Value], dim: int, result: TensorType) -> Value | None:
    """Joining all pieces of a tensor only rearranges it, and needs none of its dimensions whole."""
    if (found := whole_of(parts)) is None:
        return None
    whole, cut = found
    outer = math.prod(whole.shape[:cut])
    if outer == math.prod(result.shape[:dim]):
        return reshape(graph, whole, result.shape)
    shape, count = parts[0].shape, len(parts)
    if any(part.shape != shape for part in parts):
        return None
    apart = reshape(graph, whole, (outer, count, math.prod(shape) // outer))
    stacked = reshape(graph, permute(graph, apart, (1, 0, 2)), (count, *shape))
    order = [*range(1, dim + 1), 0, *range(dim + 1, len(shape) + 1)]
    return reshape(graph, permute(graph, stacked, order), result.shape)


@_rule(aten.stack.default)
def _stack(graph: Graph, arguments: Arguments, result: TensorType) -> _Result:
    shape = list(result.shape)
    shape[arguments["dim"]] = 1
    parts = [reshape(graph, part, shape) for part in arguments["tensors"]]
    return _cat(graph, arguments | {"tensors": parts}, result)


def _neutral(name: str, element: int) -> _Rule:
    def rule(graph: Graph, arguments: Arguments, result: TensorType) -> _Result:
        value = arguments["self"]
        same = isinstance(value, Value) and value.type == result
        return value if same and arguments[name] == element else None

    return rule


_RULES[aten.add.Tensor] = _RULES[aten.sub.Tensor] = _neutral("other", 0)
_RULES[aten.mul.Tensor] = _RULES[aten.div.Tensor] = _neutral("other", 1)
_RULES[aten.pow.Tensor_Scalar] = _neutral("exponent", 1)


@_rule(aten.lt.Scalar)
def _never_drawn(graph: Graph, arguments: Arguments, result: TensorType) -> _Result:
    """Models skip a layer `if rand([]) < rate`. At rate 0 that is no longer a random branch."""
    drawn = arguments["self"].node.op is torch.ops.hyperplan.uniform.default
    return full(graph, result, False) if drawn and arguments["other"] <= 0 else None
