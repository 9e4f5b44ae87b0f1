"""Builds models whose parameters take no memory."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode

from hyperplan.exporter.graph import leaves

# No buffer of this many elements could travel inside the IR.
_SURELY_A_PARAMETER = 1 << 28


class _HugeTensorsOnMeta(TorchFunctionMode):
    """The system refuses to reserve more memory than it has, even if no page is ever touched."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if func is torch.empty and math.prod(leaves(args)) >= _SURELY_A_PARAMETER:
            kwargs = kwargs | {"device": "meta"}
        return func(*args, **kwargs)


@contextmanager
def parameters_on_meta() -> Iterator[None]:
    """Moves each parameter to the meta device as its module registers it.

    Unlike under `torch.device("meta")`, buffers keep their values: the IR needs those that are not
    in the state dict. A layer registers its weight before it fills it, so no page is touched.
    """

    def move(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        if parameter.is_meta or nn.parameter.is_lazy(parameter):
            return
        # Swapping the contents keeps the object, and with it any tie to another module.
        empty = torch.empty_like(parameter, device="meta")
        torch.utils.swap_tensors(parameter, nn.Parameter(empty, parameter.requires_grad))

    with register_module_parameter_registration_hook(move), _HugeTensorsOnMeta():
        yield
