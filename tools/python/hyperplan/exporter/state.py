"""Puts fake tensors in the place of a module's parameters and buffers, and later puts all back."""

import copy
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from torch import Tensor, nn

from hyperplan.errors import HyperPlanError
from hyperplan.exporter.graph import Kind, TensorType, Value
from hyperplan.exporter.recorder import HIDDEN_STATE, Recorder


@dataclass
class Member:
    """One distinct parameter or buffer, and the modules that hold it under each of its names."""

    tensor: Tensor
    holders: dict[str, tuple[nn.Module, str]] = field(default_factory=dict)

    @property
    def saved_names(self) -> list[str]:
        """Its keys in the state dict."""
        return [
            name
            for name, (module, attribute) in self.holders.items()
            if attribute not in module._non_persistent_buffers_set
        ]


def members(root: nn.Module) -> tuple[list[Member], list[Member]]:
    """The parameters and the buffers, in the module's order."""
    parameters: dict[int, Member] = {}
    buffers: dict[int, Member] = {}
    for path, module in root.named_modules(remove_duplicate=False):
        for found, held in ((parameters, module._parameters), (buffers, module._buffers)):
            for attribute, tensor in held.items():
                if tensor is not None:
                    member = found.setdefault(id(tensor), Member(tensor))
                    member.holders[_join(path, attribute)] = module, attribute
    return list(parameters.values()), list(buffers.values())


def _join(path: str, attribute: str) -> str:
    return f"{path}.{attribute}" if path else attribute


class FakeState:
    def __init__(self, root: nn.Module, recorder: Recorder) -> None:
        self._root, self._recorder = root, recorder
        self._parameters, self._buffers = members(root)
        self._attributes = {module: dict(vars(module)) for module in root.modules()}
        self._declared: dict[int, Value] = {}
        # The tensors through which autograd may reach each parameter that needs a gradient: the
        # fake one, and the real one, if a stored reference to it is given to an autograd.Function.
        self.trainable: list[tuple[Value, Tensor]] = []
        for member in self._parameters:
            read_only = (
                f"the model changes parameter '{member.saved_names[0]}' in its forward",
                "only the optimizer may do that: compute a changed copy, or make it a buffer",
            )
            value, fake = self._declare(member, Kind.PARAMETER, read_only)
            vars(fake)["_is_param"] = True  # What isinstance(fake, nn.Parameter) looks at.
            if member.tensor.requires_grad:
                self.trainable += [(value, fake.requires_grad_()), (value, member.tensor)]
        for member in self._buffers:
            # One outside the state dict is a constant, unless the step turns out to write it.
            self._declare(member, Kind.BUFFER if member.saved_names else Kind.CONSTANT)

    def _declare(
        self, member: Member, kind: Kind, read_only: tuple[str, str] | None = None
    ) -> tuple[Value, Tensor]:
        names = member.saved_names or list(member.holders)
        if nn.parameter.is_lazy(member.tensor):
            raise HyperPlanError(
                f"'{names[0]}' belongs to a lazy module, and has no shape yet",
                "run the module on the batch once before exporting it",
            )
        data = member.tensor if kind is Kind.CONSTANT else None
        value = self._recorder.graph.declare(kind, TensorType.of(member.tensor), names, data)
        fake = self._recorder.tensor_for(value, read_only)
        self._recorder.substitute(member.tensor, fake)
        self._declared[id(member)] = value
        return value, fake

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Also undoes what the forward does to the modules' attributes, lists and dicts."""
        containers = [
            (held, copy.copy(held))
            for module in self._attributes
            for held in (vars(module), *vars(module).values())
            if isinstance(held, dict | list | set)
        ]
        try:
            for module in self._attributes:
                for held in (module._parameters, module._buffers):
                    for name, tensor in held.items():
                        if tensor is not None:
                            held[name] = self._recorder.stand_in(tensor)  # type: ignore[assignment]
            yield
        finally:
            for container, before in containers:
                container.clear()
                if isinstance(container, list):
                    container.extend(before)
                else:
                    container.update(before)

    def mark_assignments(self) -> None:
        """Records the buffers that the step has written in place, or bound to another tensor."""
        for member in self._buffers:
            declared = self._declared[id(member)]
            held = (module._buffers.get(name) for module, name in member.holders.values())
            values = (self._recorder.value_of(tensor) for tensor in held if tensor is not None)
            if (value := next((new for new in values if new is not declared), None)) is not None:
                self._assign(declared, value)
        self._check_attributes()

    def _assign(self, buffer: Value, value: Value) -> None:
        node, name = buffer.node, buffer.node.names[0]
        if value.type != buffer.type:
            if node.static and value.node.static:
                return  # A table that the model has rebuilt to fit the batch.
            raise HyperPlanError(
                f"buffer '{name}' changes from {buffer.dtype} {list(buffer.shape)} "
                f"to {value.dtype} {list(value.shape)}",
                "give it its final shape and dtype in __init__",
                value.node.location,
            )
        if node in self._recorder.statics.consulted:
            raise HyperPlanError(
                f"the model changes buffer '{name}' and also reads its value in Python, "
                "so its steps would differ, and one graph must serve them all",
                "keep the value in a tensor: replace `if` by torch.where",
                value.node.location,
            )
        node.kind = Kind.BUFFER
        self._recorder.graph.mark_assignment(buffer, value)

    def _check_attributes(self) -> None:
        """A plain attribute that carries something from step to step is lost in a plan."""
        for path, module in self._root.named_modules():
            for name, before in self._attributes.get(module, {}).items():
                after = vars(module).get(name, before)
                if after is before:
                    continue
                if isinstance(before, Tensor) and isinstance(after, Tensor):
                    value = self._recorder.value_of(after)
                    if self._recorder.stand_in(before) is not before:
                        cause, remedy = HIDDEN_STATE
                        cause += f": '{_join(path, name)}'"
                        raise HyperPlanError(cause, remedy, value.node.location)
                elif (
                    type(before) in (int, float) and type(after) is type(before) and after != before
                ):
                    warnings.warn(
                        f"the forward changes '{_join(path, name)}' from {before} to {after}, but "
                        "every step of a plan repeats the first; keep it in a buffer if it matters",
                        stacklevel=1,
                    )
