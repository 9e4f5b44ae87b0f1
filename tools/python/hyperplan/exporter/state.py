"""Puts fake tensors in the place of a module's parameters and buffers, and later puts all back."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor, nn

from hyperplan.errors import HyperPlanError, Location
from hyperplan.exporter.graph import Kind, TensorType, Value
from hyperplan.exporter.members import Member, members, overlapping
from hyperplan.exporter.python_state import PythonState, clear_traced_caches
from hyperplan.exporter.recorder import Recorder
from hyperplan.exporter.static import is_fixed


class FakeState:
    def __init__(self, root: nn.Module, recorder: Recorder) -> None:
        self._root, self._recorder = root, recorder
        self._parameters, self._buffers = members(root)
        self._declared: dict[Member, Value] = {}
        # The tensors through which autograd may reach each parameter that needs a gradient: the
        # fake one, and the real one, if a stored reference to it is given to an autograd.Function.
        self.trainable: list[tuple[Value, Tensor]] = []
        for member in self._parameters:
            read_only = (
                f"the model changes parameter '{member.names[0]}' in its forward",
                "only the optimizer may do that: compute a changed copy, or make it a buffer",
            )
            value, fake = self._declare(member, Kind.PARAMETER, read_only)
            vars(fake)["_is_param"] = True  # What isinstance(fake, nn.Parameter) looks at.
            if member.tensor.requires_grad:
                self.trainable += [(value, fake.requires_grad_()), (value, member.tensor)]
                for hook in (member.tensor._backward_hooks or {}).values():
                    fake.register_hook(hook)
        for member in self._buffers:
            # One outside the state dict is a constant, unless the step turns out to write it.
            self._declare(member, Kind.BUFFER if member.saved_names else Kind.CONSTANT)

    def _declare(
        self, member: Member, kind: Kind, read_only: tuple[str, str] | None = None
    ) -> tuple[Value, Tensor]:
        names = member.names
        if nn.parameter.is_lazy(member.tensor):
            raise HyperPlanError(
                f"'{names[0]}' belongs to a lazy module, and has no shape yet",
                "run the module on the batch once before exporting it",
            )
        data = member.tensor if kind is Kind.CONSTANT else None
        value = self._recorder.graph.declare(kind, TensorType.of(member.tensor), names, data)
        fake = self._recorder.tensor_for(value, read_only)
        self._recorder.substitute(member.tensor, fake)
        self._declared[member] = value
        return value, fake

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Also undoes what the forward does to Python's objects."""
        before = PythonState(self._root)
        try:
            for module in self._root.modules():
                for held in (module._parameters, module._buffers):
                    for name, tensor in held.items():
                        if tensor is not None:
                            held[name] = self._recorder.stand_in(tensor)  # type: ignore[assignment]
            yield
        finally:
            before.restore()
            clear_traced_caches()

    def check_hooks(self) -> None:
        """Call it after the forward, which may have added some."""
        for member in self._parameters:
            for tensor in (member.tensor, self._recorder.stand_in(member.tensor)):
                for hook in (tensor._post_accumulate_grad_hooks or {}).values():
                    code = getattr(inspect.unwrap(hook), "__code__", None)
                    raise HyperPlanError(
                        f"parameter '{member.names[0]}' has a post-accumulate hook, which works "
                        "on .grad, and a plan has no .grad",
                        "use register_hook, and return the changed gradient",
                        Location("", code.co_filename, code.co_firstlineno) if code else None,
                    )

    def assignments(self) -> dict[Value, Value]:
        """The buffers that the step has written in place, or bound to another tensor."""
        assigned = {}
        for member in self._buffers:
            declared = self._declared[member]
            held = (module._buffers.get(name) for module, name in member.holders.values())
            values = (self._recorder.value_of(tensor) for tensor in held if tensor is not None)
            value = next((new for new in values if new is not declared), None)
            if value is None:
                continue
            # The model may rebuild a table to fit the batch.
            if value.type == declared.type or not (declared.node.static and value.node.static):
                assigned[declared] = value
        return assigned

    def renew(self, assignments: dict[Value, Value]) -> dict[Value, Value]:
        """Gives what training changes new values, for a second step. Returns them by the old."""
        renewed = {}
        for member, old in self._declared.items():
            is_buffer = old.node.kind is Kind.BUFFER
            if not is_buffer and not member.tensor.requires_grad:
                continue
            if old in assignments and is_fixed(assignments[old]):
                continue  # A table, which the second step may find ready.
            fake = self._recorder.stand_in(member.tensor)
            renewed[old] = self._declared[member] = self._recorder.renew(fake, old)
            for module, name in member.holders.values() if is_buffer else ():
                module._buffers[name] = fake
        return renewed

    def check_memory(self, changing: set[str]) -> None:
        """`changing` has the first names of the members that training changes."""
        for one, other in overlapping(self._parameters + self._buffers):
            if changing & {one.names[0], other.names[0]}:
                raise HyperPlanError(
                    f"'{one.names[0]}' and '{other.names[0]}' are distinct tensors that share "
                    "memory, but a plan would store and change them apart",
                    "to tie them, assign the same object to both, and transpose or slice it in "
                    "forward; otherwise clone one",
                )

    def mark_assignment(self, buffer: Value, value: Value) -> None:
        node, name = buffer.node, buffer.node.names[0]
        if value.type != buffer.type:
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
