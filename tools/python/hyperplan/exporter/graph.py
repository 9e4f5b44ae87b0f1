"""The traced step: a list of pure ops on values that have a shape and a dtype, but no strides."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._ops import OpOverload

from hyperplan.errors import Location

type Arguments = dict[str, Any]


class TensorType(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype

    @staticmethod
    def of(tensor: Tensor) -> TensorType:
        return TensorType(tuple(tensor.shape), tensor.dtype)


class Vocabulary(NamedTuple):
    """In each row, the elements from `first` up to `end` lie in [0, size), or equal `ignored`."""

    first: int
    end: int
    size: int
    ignored: int


class InputFacts(NamedTuple):
    # A name from the Role of runtime/plan/Plan.fbs.
    role: str
    vocabularies: list[Vocabulary]


class Kind(Enum):
    """The ops of the dialect that an export holds, by their names there."""

    PARAMETER = "parameter"
    BUFFER = "buffer"
    CONSTANT = "constant"
    INPUT = "input"
    SEED = "seed"
    ATEN = "aten"
    LOSS = "loss"
    GRADIENT = "gradient"
    ASSIGN = "assign"


@dataclass(eq=False, repr=False)
class Value:
    node: Node
    type: TensorType

    @property
    def shape(self) -> tuple[int, ...]:
        return self.type.shape

    @property
    def dtype(self) -> torch.dtype:
        return self.type.dtype


@dataclass(eq=False, repr=False)
class Node:
    kind: Kind
    op: OpOverload | None = None
    arguments: Arguments = field(default_factory=dict)
    # None stands for a result that the op leaves undefined.
    results: list[Value | None] = field(default_factory=list)
    names: Sequence[str] = ()
    data: Tensor | None = None
    location: Location | None = None
    # Whether the results follow from constants alone, and so are known while tracing.
    static: bool = False

    @property
    def operands(self) -> list[Value]:
        return [leaf for leaf in leaves(list(self.arguments.values())) if isinstance(leaf, Value)]


def leaves(nested: Any) -> Iterator[Any]:
    """The items of lists and tuples, however deep."""
    if isinstance(nested, list | tuple):
        for item in nested:
            yield from leaves(item)
    else:
        yield nested


def replace[T](nested: Any, kind: type[T], function: Callable[[T], object]) -> Any:
    """A copy of plain lists, tuples and dicts with `function` applied to each item of `kind`."""
    if isinstance(nested, kind):
        return function(nested)
    if type(nested) in (list, tuple):
        return type(nested)(replace(item, kind, function) for item in nested)
    if type(nested) is dict:
        return {key: replace(item, kind, function) for key, item in nested.items()}
    return nested


def name_arguments(op: OpOverload, args: Sequence[Any], kwargs: Arguments) -> Arguments:
    """A call's arguments under the schema's names and in its order, with defaults filled in."""
    return {
        formal.name: args[at] if at < len(args) else kwargs.get(formal.name, formal.default_value)
        for at, formal in enumerate(op._schema.arguments)
    }


def call_by_name(op: OpOverload, arguments: Arguments) -> Any:
    formals = [formal for formal in op._schema.arguments if formal.name in arguments]
    return op(
        *(arguments[formal.name] for formal in formals if not formal.kwarg_only),
        **{formal.name: arguments[formal.name] for formal in formals if formal.kwarg_only},
    )


class Graph:
    def __init__(self) -> None:
        self.declarations: list[Node] = []
        self.body: list[Node] = []
        # Where the ops that are added next come from.
        self.location: Location | None = None
        # By the names of the inputs of which something is known.
        self.facts: dict[str, InputFacts] = {}

    def inputs(self) -> dict[str, Value]:
        nodes = (node for node in self.declarations if node.kind is Kind.INPUT)
        return {node.names[0]: value for node in nodes for value in node.results if value}

    def declare(
        self, kind: Kind, type_: TensorType, names: Sequence[str] = (), data: Tensor | None = None
    ) -> Value:
        node = Node(kind, names=names, data=data, static=kind is Kind.CONSTANT)
        value = Value(node, type_)
        node.results.append(value)
        self.declarations.append(node)
        return value

    def call(
        self, op: OpOverload, arguments: Arguments, types: Sequence[TensorType | None]
    ) -> list[Value | None]:
        node = Node(Kind.ATEN, op, arguments, location=self.location)
        node.results = [Value(node, type_) if type_ else None for type_ in types]
        node.static = all(operand.node.static for operand in node.operands)
        self.body.append(node)
        return node.results

    def emit(self, op: OpOverload, type_: TensorType, /, *args: Any, **kwargs: Any) -> Value:
        """Adds an op that has one result."""
        [result] = self.call(op, name_arguments(op, args, kwargs), [type_])
        assert result is not None
        return result

    def mark_loss(self, loss: Value) -> None:
        self.body.append(Node(Kind.LOSS, arguments={"loss": loss}, location=loss.node.location))

    def mark_assignment(self, buffer: Value, value: Value) -> None:
        arguments = {"buffer": buffer, "value": value}
        self.body.append(Node(Kind.ASSIGN, arguments=arguments, location=value.node.location))

    def mark_gradients(self, gradients: dict[Value, Value]) -> None:
        """Puts each parameter's mark at the first point of the backward that has its gradient."""
        start = next(at for at, node in enumerate(self.body) if node.kind is Kind.LOSS)
        marks: dict[Node, list[Node]] = {node: [] for node in self.body[start:]}
        for parameter, gradient in gradients.items():
            after = gradient.node if gradient.node in marks else self.body[start]
            arguments = {"parameter": parameter, "gradient": gradient}
            marks[after].append(Node(Kind.GRADIENT, arguments=arguments, location=after.location))
        self.body[start:] = [item for node, added in marks.items() for item in (node, *added)]

    def remove_dead_nodes(self) -> None:
        """Keeps the marks and what they need, and the declarations of state and inputs."""
        live: set[Node] = set()
        for node in reversed(self.body):
            if node in live or node.kind is not Kind.ATEN:
                live.add(node)
                live.update(operand.node for operand in node.operands)
        self.body = [node for node in self.body if node in live]
        self.declarations = [
            node
            for node in self.declarations
            if node in live or node.kind not in (Kind.CONSTANT, Kind.SEED)
        ]
