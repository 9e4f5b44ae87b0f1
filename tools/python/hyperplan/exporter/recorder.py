"""Records the ATen ops that a model runs on fake tensors, below autograd, as a pure graph."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from hyperplan.errors import HyperPlanError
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
from hyperplan.exporter.per_sample import PerSample
from hyperplan.exporter.portable import respelling
from hyperplan.exporter.randomness import RandomOps
from hyperplan.exporter.shapes import infer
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

    def __init__(self, locator: Locator, batch: Mapping[str, Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.graph = Graph()
        self.fake_mode = FakeTensorMode()
        self.statics = StaticValues()
        self.per_sample = PerSample(self.value_of, self.statics, batch)
        self._locator = locator
        self._depth = 0
        # Both are keyed by id(), and hold the tensor so that its id is not used again.
        self._aliases: dict[int, tuple[Tensor, Storage | View]] = {}
        self._stand_ins: dict[int, tuple[Tensor, Tensor]] = {}
        self._state_storages: set[int] = set()
        seed = self.graph.declare(Kind.SEED, TensorType((2,), torch.int64))
        self.random = RandomOps(self.tensor_for(seed))

    def tensor_for(self, value: Value, read_only: tuple[str, str] | None = None) -> Tensor:
        """A new fake tensor that holds `value`."""
        with untraced():
            empty = torch.empty(value.shape, dtype=value.dtype, device="meta")
            tensor = FakeTensor(self.fake_mode, empty, torch.device("cpu"))
        self._bind(tensor, Storage(value, read_only))
        return tensor

    def substitute(self, real: Tensor, fake: Tensor) -> None:
        """Lets `fake` take the place of a parameter or a buffer."""
        self._stand_ins[id(real)] = real, fake
        self._state_storages.add(_storage(real))

    def renew(self, tensor: Tensor, declared: Value) -> Value:
        """Gives a tensor, and its views, a value like `declared` that is no part of the graph."""
        node = declared.node
        kind = Kind.CONSTANT if node.static else node.kind
        value = Graph().declare(kind, declared.type, node.names, node.data)
        if isinstance(storage := self._alias(tensor), Storage):
            storage.reset(value)
        return value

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
        result = infer(op, args, kwargs)
        tensors = list(leaves(result))
        if not any(isinstance(tensor, Tensor) for tensor in tensors):
            return result
        if torch.Tag.nondeterministic_seeded in op.tags:
            shape = tensors[0].shape
            self._adopt(tensors, self._traced(lambda: self.random.decompose(op, arguments, shape)))
        elif op in DECOMPOSITIONS:
            self._adopt(tensors, self._traced(lambda: DECOMPOSITIONS[op](*arguments.values())))
        elif respelled := self.per_sample.indexing(op, arguments) or respelling(op, arguments):
            self._adopt(tensors, self._traced(respelled))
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
            if tensor.fake_mode is not self.fake_mode:
                raise HyperPlanError(
                    "the model uses a tensor without values, left behind by an earlier trace",
                    "clear the cache that holds it, or use functools.cache, which an export clears",
                )
            return tensor
        if id(tensor) not in self._stand_ins:
            if tensor.grad_fn is not None or _storage(tensor) in self._state_storages:
                raise HyperPlanError(
                    "the model uses a tensor that was made from a parameter or a buffer before the "
                    "step, so it would keep its present value throughout training",
                    "compute it in forward, or store a detached clone if it is meant to stay fixed",
                )
            fake = self.tensor_for(self._declare_constant(tensor), HIDDEN_STATE)
            self._stand_ins[id(tensor)] = tensor, fake
        return self.stand_in(tensor)

    def _declare_constant(self, tensor: Tensor) -> Value:
        return self.graph.declare(Kind.CONSTANT, TensorType.of(tensor), data=tensor)


def _storage(tensor: Tensor) -> int:
    """Equal for the tensors that share memory."""
    return int(tensor.untyped_storage()._cdata)


@cache
def _is_composite(op: OpOverload) -> bool:
    """Autograd usually expands such an op before it gets here."""
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    return (
        torch._C._dispatch_has_kernel(op.name())
        and has_kernel(op.name(), _COMPOSITE)
        and not has_kernel(op.name(), torch._C.DispatchKey.CPU)
    )


def _in_place_of_as_strided(source: Tensor, result: Tensor | None) -> OpOverload:
    """Values have no strides, so only a call that leaves every element in place has a meaning."""

    def layout(tensor: Tensor) -> object:
        steps = zip(tensor.shape, tensor.stride(), strict=True)
        return tensor.storage_offset(), [(size, stride) for size, stride in steps if size != 1]

    if result is None or _storage(source) != _storage(result) or layout(source) != layout(result):
        raise HyperPlanError(
            "'aten.as_strided' depends on how a tensor lies in memory, which a plan may change",
            "use reshape, permute, slices or unfold",
        )
    op: OpOverload = aten.view.default
    return op
