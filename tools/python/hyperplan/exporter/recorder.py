"""Records the ATen ops that a model runs on fake tensors, below autograd, as a pure graph."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch._subclasses import fake_tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from hyperplan.errors import HyperPlanError, summarize
from hyperplan.exporter import normalize
from hyperplan.exporter.aliasing import Storage, View, pure_variant
from hyperplan.exporter.decompose import DECOMPOSITIONS
from hyperplan.exporter.graph import (
    Arguments,
    Graph,
    Kind,
    TensorType,
    Value,
    call_by_name,
    leaves,
    name_arguments,
    replace,
)
from hyperplan.exporter.locations import Locator
from hyperplan.exporter.randomness import RandomOps
from hyperplan.exporter.static import StaticValues, untraced

aten = torch.ops.aten
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_READS_VALUES = (aten._local_scalar_dense.default, aten.equal.default, aten.allclose.default)
HIDDEN_STATE = (
    "the model changes a tensor that outlives the step, but is neither a parameter nor a buffer",
    "register it with register_buffer",
)


class Recorder(TorchDispatchMode):
    """Enter it inside its `fake_mode`, which supplies shapes, dtypes and strides."""

    def __init__(self, locator: Locator) -> None:
        super().__init__()
        self.graph = Graph()
        self.fake_mode = FakeTensorMode()
        self.statics = StaticValues()
        self._locator = locator
        self._depth = 0
        # Both are keyed by id(), and hold the tensor so that its id is not used again.
        self._aliases: dict[int, tuple[Tensor, Storage | View]] = {}
        self._stand_ins: dict[int, tuple[Tensor, Tensor]] = {}
        seed = self.graph.declare(Kind.SEED, TensorType((2,), torch.int64))
        self.random = RandomOps(self.tensor_for(seed))

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # Tracing never compiles, and the guard against it would import the compiler.
        return False

    def tensor_for(self, value: Value, read_only: tuple[str, str] | None = None) -> Tensor:
        """A new fake tensor that holds `value`."""
        with untraced():
            empty = torch.empty(value.shape, dtype=value.dtype, device="meta")
            tensor = FakeTensor(self.fake_mode, empty, torch.device("cpu"))
        self._bind(tensor, Storage(value, read_only))
        return tensor

    def substitute(self, real: Tensor, fake: Tensor) -> None:
        self._stand_ins[id(real)] = real, fake

    def stand_in(self, tensor: Tensor) -> Tensor:
        """The fake tensor that has taken this one's place, or else the tensor itself."""
        return self._stand_ins.get(id(tensor), (tensor, tensor))[1]

    def value_of(self, tensor: Tensor) -> Value:
        return self._alias(self._as_fake(tensor)).read(self.graph)

    def contents_of(self, tensor: Tensor) -> Tensor:
        """The real numbers, for a model that wants them in Python."""
        value = self.value_of(tensor)
        if not value.node.static:
            raise HyperPlanError(
                "the model reads a tensor's value in Python, but that value depends on the batch, "
                "the weights or random numbers, and one graph must serve every step",
                "keep the value in a tensor: replace `if` by torch.where, "
                "and drop .item(), .tolist(), int() or float()",
            )
        with untraced():
            return self.statics.evaluate(value)

    def __torch_dispatch__(
        self,
        func: OpOverload,
        types: object,
        args: Sequence[Any] = (),
        kwargs: Arguments | None = None,
    ) -> Any:
        if func.namespace in ("prim", "profiler"):
            return func(*args, **kwargs or {})
        if self._depth == 0:
            self.graph.location = self._locator.of_current_op()
        self._depth += 1
        try:
            with torch._C.DisableTorchFunction():
                return self._record(func, args, kwargs or {})
        except HyperPlanError as error:
            error.location = error.location or self.graph.location
            raise
        finally:
            self._depth -= 1

    def _record(self, op: OpOverload, args: Sequence[Any], kwargs: Arguments) -> Any:
        if op is aten.lift_fresh.default and not isinstance(args[0], FakeTensor):
            return self.tensor_for(self._declare_constant(args[0]))
        if op in _READS_VALUES:
            real = replace(args, Tensor, self.contents_of)
            with untraced():
                return op(*real, **kwargs)
        args, kwargs = replace((args, kwargs), Tensor, self._as_fake)
        if _is_composite(op):
            return self._traced(lambda: op._op_dk(_COMPOSITE, *args, **kwargs))
        if op.namespace not in ("aten", "hyperplan"):
            raise HyperPlanError(
                f"'{op}' is a custom op, and hp-run has only PyTorch's own kernels",
                "compute it with PyTorch's ops",
            )
        arguments = name_arguments(op, args, kwargs)
        if op._schema.is_mutable:
            return self._record_write(op, arguments)
        result = _infer(op, args, kwargs)
        tensors = list(leaves(result))
        if not any(isinstance(tensor, Tensor) for tensor in tensors):
            return result
        if torch.Tag.nondeterministic_seeded in op.tags:
            shape = tensors[0].shape
            self._adopt(tensors, self._traced(lambda: self.random.decompose(op, arguments, shape)))
        elif op in DECOMPOSITIONS:
            self._adopt(tensors, self._traced(lambda: DECOMPOSITIONS[op](*arguments.values())))
        else:
            self._add(op, arguments, tensors)
        return result

    def _traced(self, function: Callable[[], Any]) -> Any:
        """Records the ops of `function` in place of the one being dispatched."""
        with self:
            return function()

    def _add(self, op: OpOverload, arguments: Arguments, tensors: list[Tensor | None]) -> None:
        if op._opname.startswith("as_strided"):
            op = _in_place_of_as_strided(arguments["self"], tensors[0])
        types = [None if tensor is None else TensorType.of(tensor) for tensor in tensors]
        if wanted := arguments.get("output_mask"):
            types = [type_ if keep else None for type_, keep in zip(types, wanted, strict=True)]
        operands = replace(arguments, Tensor, self.value_of)
        values = normalize.add_normalized(self.graph, op, operands, types)
        parent = self._alias(arguments["self"]) if op.is_view and "self" in arguments else None
        for index, (tensor, value) in enumerate(zip(tensors, values, strict=True)):
            if tensor is None or value is None:
                continue
            if parent is None:
                self._bind(tensor, Storage(value))
            else:
                view = View(parent, op, operands, types, index, operands["self"], value)
                self._bind(tensor, view)

    def _adopt(self, tensors: list[Tensor | None], computed: object) -> None:
        """Gives an op's own results, with the strides that the model expects, their values."""
        for tensor, source in zip(tensors, leaves(computed), strict=True):
            if tensor is None:
                continue
            if source is None:
                value = normalize.full(self.graph, TensorType.of(tensor), 0)
            else:
                value = normalize.cast(self.graph, self.value_of(source), tensor.dtype)
            self._bind(tensor, Storage(normalize.expand(self.graph, value, tensor.shape)))

    def _record_write(self, op: OpOverload, arguments: Arguments) -> Any:
        formals = op._schema.arguments
        outs = {formal.name for formal in formals if formal.is_out}
        pure = pure_variant(op)
        inputs = (item for name, item in arguments.items() if name not in outs)
        renamed = dict(zip((formal.name for formal in pure._schema.arguments), inputs, strict=True))
        computed = self._traced(lambda: call_by_name(pure, renamed))
        result = call_by_name(op, arguments)
        written = [arguments[f.name] for f in formals if f.alias_info and f.alias_info.is_write]
        for target, source in zip(leaves(written), leaves(computed), strict=True):
            if torch.Tag.inplace_view in op.tags:
                self._bind(target, self._alias(source))
                continue
            value = normalize.cast(self.graph, self.value_of(source), target.dtype)
            if self.value_of(target).shape == value.shape:
                self._alias(target).write(self.graph, value)
            else:
                self._bind(target, Storage(value))  # `out=` resizes an empty tensor.
        return result

    def _bind(self, tensor: Tensor, alias: Storage | View) -> None:
        self._aliases[id(tensor)] = tensor, alias

    def _alias(self, tensor: Tensor) -> Storage | View:
        if id(tensor) not in self._aliases:
            raise HyperPlanError(
                "the model uses a tensor that no traced op has made, such as a new nn.Parameter",
                "create parameters in __init__, and other tensors with PyTorch's functions",
            )
        return self._aliases[id(tensor)][1]

    def _as_fake(self, tensor: Tensor) -> Tensor:
        """Real tensors that the model holds outside its state become constants."""
        if isinstance(tensor, FakeTensor):
            return tensor
        if tensor.requires_grad and (tensor.is_leaf and id(tensor) in self._stand_ins):
            fake = self.stand_in(tensor)
            if fake.requires_grad:
                raise HyperPlanError(
                    "a parameter reaches an autograd.Function through a stored reference, "
                    "so its gradient would be lost",
                    "pass it as an attribute of the module that owns it",
                )
        if id(tensor) not in self._stand_ins:
            self.substitute(tensor, self.tensor_for(self._declare_constant(tensor), HIDDEN_STATE))
        return self.stand_in(tensor)

    def _declare_constant(self, tensor: Tensor) -> Value:
        return self.graph.declare(Kind.CONSTANT, TensorType.of(tensor), data=tensor)


@cache
def _is_composite(op: OpOverload) -> bool:
    """Autograd usually expands such an op before it gets here."""
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    return (
        torch._C._dispatch_has_kernel(op.name())
        and has_kernel(op.name(), _COMPOSITE)
        and not has_kernel(op.name(), torch._C.DispatchKey.CPU)
    )


def _infer(op: OpOverload, args: Sequence[Any], kwargs: Arguments) -> Any:
    """Runs a pure op on fake tensors."""
    try:
        result = op(*args, **kwargs)
    except (
        fake_tensor.DynamicOutputShapeException,
        fake_tensor.DataDependentOutputException,
    ) as error:
        raise HyperPlanError(
            f"the shape of the result of '{op}' depends on the data, and a plan's shapes are fixed",
            "keep every element and mask the unwanted ones, with torch.where or ignore_index",
        ) from error
    except Exception as error:
        shapes = [list(item.shape) for item in leaves(args) if isinstance(item, Tensor)]
        raise HyperPlanError(
            f"'{op}' fails on tensors of shapes {shapes}: {summarize(error)}",
            "check that module(**batch) and its backward run in plain PyTorch",
        ) from error
    if any(isinstance(item, Tensor) and item.layout != torch.strided for item in leaves(result)):
        raise HyperPlanError(
            f"'{op}' makes a sparse tensor, and a plan holds only dense ones",
            "use dense tensors; for an embedding, pass sparse=False",
        )
    return result


def _in_place_of_as_strided(source: Tensor, result: Tensor | None) -> OpOverload:
    """Values have no strides, so only a call that keeps every element in its place has a meaning."""

    def layout(tensor: Tensor) -> object:
        steps = zip(tensor.shape, tensor.stride(), strict=True)
        return tensor.storage_offset(), [(size, stride) for size, stride in steps if size != 1]

    if (
        result is None
        or not torch._C._is_alias_of(source, result)
        or layout(source) != layout(result)
    ):
        raise HyperPlanError(
            "'aten.as_strided' depends on how a tensor lies in memory, which a plan is free to change",
            "use reshape, permute, slices or unfold",
        )
    op: OpOverload = aten.view.default
    return op
