"""Finds the shapes, dtypes and strides of an op's results, or says why a plan cannot hold them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch._subclasses import fake_tensor

from hyperplan.errors import HyperPlanError, summarize
from hyperplan.exporter.graph import Arguments, leaves, name_arguments

aten = torch.ops.aten


def infer(op: OpOverload, args: Sequence[Any], kwargs: Arguments) -> Any:
    """Runs a pure op on fake tensors."""
    if op is aten._grouped_mm.default:
        return _infer_grouped_mm(**name_arguments(op, args, kwargs))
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


def _infer_grouped_mm(
    self: Tensor, mat2: Tensor, offs: Tensor | None, bias: object, out_dtype: torch.dtype | None
) -> Tensor:
    """PyTorch's own shape function takes only bfloat16, though its CPU kernel takes any float."""
    groups = [(self if offs is None else offs).shape[0]] if self.dim() == mat2.dim() else []
    return self.new_empty([*groups, self.shape[-2], mat2.shape[-1]], dtype=out_dtype)
