"""Builds models whose parameters take no memory."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook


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

    with register_module_parameter_registration_hook(move):
        yield
