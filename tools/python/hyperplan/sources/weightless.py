"""Builds models whose parameters take no memory, and notes how they would be initialised."""

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode

from hyperplan.exporter.graph import leaves
from hyperplan.initial.observer import Observer

# No buffer of this many elements could travel inside the IR.
_SURELY_A_PARAMETER = 1 << 28
_FACTORIES = (torch.empty, torch.zeros, torch.ones, torch.rand, torch.randn)
_PROPERTIES: Any = Tensor
_IS_META, _SET_DATA = _PROPERTIES.is_meta.__get__, _PROPERTIES.data.__set__


class _Weightless(TorchFunctionMode):
    """Handles what never reaches the dispatcher, or would reach it too late."""

    def __init__(self, observer: Observer) -> None:
        super().__init__()
        self._observer = observer

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if func in _FACTORIES and math.prod(leaves(args)) >= _SURELY_A_PARAMETER:
            # The system refuses to reserve more memory than it has, even if it is never touched.
            kwargs = kwargs | {"device": "meta"}
        elif func == _SET_DATA and args[0].is_meta:
            args = args[0], args[1].to("meta")
        elif func in (Tensor.numpy, Tensor.__array__):
            self._observer.lose_track(args[0], "NumPy")
        elif func == _IS_META and args[0].is_meta:
            # The initialisers that ask do nothing for a tensor without values.
            asker = sys._getframe(1).f_code
            if asker.co_filename == nn.init.__file__:
                self._observer.lose_track(args[0], f"torch.nn.init.{asker.co_name}")
        return func(*args, **kwargs)


def _truncated_normal(
    tensor: Tensor,
    mean: float,
    std: float,
    a: float,
    b: float,
    generator: torch.Generator | None = None,
) -> Tensor:
    """By inverting the distribution function. PyTorch's own rejects samples, so it needs values."""
    scale = std * math.sqrt(2)
    low, high = (math.erf((bound - mean) / scale) for bound in (a, b))
    with torch.no_grad():
        tensor.uniform_(low, high, generator=generator).erfinv_()
        return tensor.mul_(scale).add_(mean).clamp_(a, b)


@contextmanager
def _observable_truncated_normal() -> Iterator[None]:
    # Callers may have imported trunc_normal_ itself, but it looks this up on every call.
    original = nn.init._no_grad_trunc_normal_
    nn.init._no_grad_trunc_normal_ = _truncated_normal
    try:
        yield
    finally:
        nn.init._no_grad_trunc_normal_ = original


@contextmanager
def parameters_on_meta() -> Iterator[Observer]:
    """Moves each parameter to the meta device as its module registers it.

    Unlike under `torch.device("meta")`, buffers keep their values: the IR needs those that are not
    in the state dict. A layer registers its weight before it fills it, so no page is touched.

    What it gives is for `export`'s `initialisation`, and knows what happens within the block.
    """
    observer = Observer()

    def move(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        if nn.parameter.is_lazy(parameter):
            return
        if not parameter.is_meta:
            # Swapping the contents keeps the object, and with it any tie to another module.
            moved = nn.Parameter(parameter.data.to("meta"), parameter.requires_grad)
            torch.utils.swap_tensors(parameter, moved)
        elif torch.get_default_device().type == "meta":
            observer.doubt = (
                'the model is built under torch.device("meta"), as by from_pretrained, '
                "where libraries skip its initialisation"
            )

    with (
        register_module_parameter_registration_hook(move),
        _observable_truncated_normal(),
        _Weightless(observer),
        observer,
    ):
        yield observer
