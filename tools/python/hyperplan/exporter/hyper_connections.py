"""Traces transformers' DeepSeek-V4 hyper-connection as one op each way, in place of hundreds.

It is known by its `forward`, so a subclass that computes something else is traced as it is.
"""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from hyperplan.mhc import mhc_collapse

_DEFINED_IN = "transformers.models.deepseek_v4.modeling_deepseek_v4"


@contextmanager
def fused_hyper_connections(root: nn.Module) -> Iterator[None]:
    # A model that has the module has imported it. Others need not wait for that.
    library = sys.modules.get(_DEFINED_IN)
    with ExitStack() as stack:
        for module in root.modules() if library else ():
            if _is_unmodified(module, library):
                forward = partial(_forward, module)
                stack.enter_context(mock.patch.object(module, "forward", forward))
        yield


def _runs(module: nn.Module, module_class: type[nn.Module]) -> bool:
    return getattr(module.forward, "__func__", None) is module_class.forward


def _is_unmodified(module: Any, library: Any) -> bool:
    if not _runs(module, library.DeepseekV4HyperConnection):
        return False
    norm = module.input_norm
    hooks = norm._forward_pre_hooks, norm._forward_hooks, norm._backward_pre_hooks
    is_plain = _runs(norm, library.DeepseekV4UnweightedRMSNorm)
    return is_plain and not any(hooks) and not norm._backward_hooks


def _forward(module: Any, hidden_streams: Tensor) -> Any:
    weights = module.fn, module.scale, module.base
    fits = (
        hidden_streams.dim() == 4
        and hidden_streams.shape[2] == module.hc_mult == 4
        and all(t.dtype in (torch.float32, torch.bfloat16) for t in (hidden_streams, *weights))
        and not torch.is_autocast_enabled("cpu")
    )
    if not fits:
        return type(module).forward(module, hidden_streams)
    phi, alpha, bias = (weight.float() for weight in weights)
    hc_eps, norm_eps = float(module.hc_eps), float(module.input_norm.eps)
    rounds = max(module.hc_sinkhorn_iters, 1)
    return mhc_collapse(hidden_streams, phi, alpha, bias, hc_eps, norm_eps, rounds)
