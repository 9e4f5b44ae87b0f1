"""Computes, while tracing, the values that depend on no input, weight or random number.

A model may branch on such a value, and an attention mask may turn out to be the causal one.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from hyperplan.exporter.graph import Kind, Node, Value, call_by_name, leaves, replace


@contextmanager
def untraced() -> Iterator[None]:
    """Lets ops run on real tensors in the middle of a trace."""
    with _disable_current_modes(), torch._C.DisableTorchFunction(), torch.no_grad():
        yield


def compact(tensor: Tensor) -> Tensor:
    """The smallest tensor that expands to this one, going by its strides."""
    return tensor[tuple(slice(None) if stride else slice(1) for stride in tensor.stride())]


def _collapse(tensor: Tensor) -> Tensor:
    """Gives stride 0 to the dimensions along which a mask or an index does not change.

    A mask for a large batch then takes the memory of one sample's.
    """
    if tensor.is_floating_point() or tensor.is_complex():
        return tensor
    small = compact(tensor)
    for dim, size in enumerate(small.shape):
        if size > 1 and torch.equal(small, small.narrow(dim, 0, 1).expand_as(small)):
            small = small.narrow(dim, 0, 1).clone()
    return small.expand(tensor.shape)


def _run(node: Node, known: dict[Value, Tensor]) -> list[Tensor | None]:
    if node.op is None:
        return [node.data]
    arguments = replace(node.arguments, Value, known.__getitem__)
    if torch.Tag.pointwise in node.op.tags:
        arguments = replace(arguments, Tensor, compact)
    return list(leaves(call_by_name(node.op, arguments)))


def _compute(node: Node, known: dict[Value, Tensor]) -> None:
    for result, tensor in zip(node.results, _run(node, known), strict=True):
        if result is not None and tensor is not None:
            known[result] = _collapse(tensor.expand(result.shape))


def _needed_for(value: Value) -> list[Node]:
    """The nodes that a value comes from, each after those that it reads."""
    ordered: dict[Node, None] = {}
    pending = [value.node]
    while pending:
        if missing := [item.node for item in pending[-1].operands if item.node not in ordered]:
            pending += missing
        else:
            ordered[pending.pop()] = None
    return list(ordered)


def is_fixed(value: Value) -> bool:
    """Whether it is static, and does not come from a buffer that the step writes."""
    return value.node.static and all(node.kind is not Kind.BUFFER for node in _needed_for(value))


class StaticValues:
    def __init__(self) -> None:
        # The constants that have steered the trace. The step must not change them.
        self.consulted: set[Node] = set()

    def evaluate(self, value: Value) -> Tensor:
        """The contents of a static value. Call it, and use the result, under `untraced`."""
        known: dict[Value, Tensor] = {}
        for node in _needed_for(value):
            self.consulted.add(node)
            _compute(node, known)
        return known[value]


def evaluate_on(value: Value, batch: Mapping[str, Tensor]) -> Tensor | None:
    """A value's contents for that batch, unless it needs state or random numbers too.

    Call it, and use the result, under `untraced`.
    """
    nodes = _needed_for(value)
    if any(node.kind not in (Kind.INPUT, Kind.ATEN) and not node.static for node in nodes):
        return None
    inputs = (node for node in nodes if node.kind is Kind.INPUT)
    known = {result: batch[node.names[0]] for node in inputs for result in node.results if result}
    if any(tensor.is_meta for tensor in known.values()):
        return torch.empty(value.shape, dtype=value.dtype, device="meta")
    known = {input_: tensor.cpu() for input_, tensor in known.items()}
    for node in nodes:
        if node.kind is not Kind.INPUT:
            _compute(node, known)
    return known[value]
