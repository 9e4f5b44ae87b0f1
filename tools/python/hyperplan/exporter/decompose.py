"""Spells out the ops that hide a sum over samples, or a division by their number.

Once a dimension is split, `mean` on each rank divides by the wrong count. `sum(x) / n`, with the
global n as a plain number, stays exact. These functions run on fake tensors, below autograd, so an
op and its backward each have an entry. Their arguments are the schema's, in order.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

aten = torch.ops.aten

type _Function = Callable[..., Any]
type _Dims = Sequence[int] | None

DECOMPOSITIONS: dict[OpOverload, _Function] = {}

# ATen's codes for the `reduction` of a loss.
NO_REDUCTION, MEAN, SUM = range(3)


def _decomposes[F: _Function](*ops: OpOverload) -> Callable[[F], F]:
    def register(function: F) -> F:
        DECOMPOSITIONS.update(dict.fromkeys(ops, function))
        return function

    return register


def widen(x: Tensor) -> Tensor:
    """Sums of half-precision numbers are kept in float32 until they have been divided."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _axes(x: Tensor, dims: _Dims) -> list[int]:
    return sorted(dim % x.dim() for dim in dims) if dims and x.dim() else list(range(x.dim()))


def _count(x: Tensor, dims: _Dims) -> int:
    return math.prod(x.shape[dim] for dim in _axes(x, dims))


def _sum(x: Tensor, dims: _Dims = None, keepdim: bool = False) -> Tensor:
    return x.sum(_axes(x, dims), keepdim) if x.dim() else x


@_decomposes(aten.mean.dim)
def _mean(
    x: Tensor, dims: _Dims, keepdim: bool = False, dtype: torch.dtype | None = None
) -> Tensor:
    return _sum(widen(x.to(dtype or x.dtype)), dims, keepdim) / _count(x, dims)


@_decomposes(aten.mean.default)
def _mean_of_all(x: Tensor, dtype: torch.dtype | None) -> Tensor:
    return _mean(x, None, False, dtype)


@_decomposes(aten.var_mean.correction)
def _var_mean(
    x: Tensor, dims: _Dims, correction: float | None, keepdim: bool
) -> tuple[Tensor, Tensor]:
    mean = _mean(x, dims, keepdim=True)
    freedom = max(_count(x, dims) - (1 if correction is None else correction), 0)
    variance = _sum(_squared_magnitude(x - mean), dims, keepdim) / freedom
    return variance, mean.reshape(variance.shape)


@_decomposes(aten.std_mean.correction)
def _std_mean(*arguments: Any) -> tuple[Tensor, Tensor]:
    variance, mean = _var_mean(*arguments)
    return variance.sqrt(), mean


DECOMPOSITIONS[aten.var.correction] = lambda *arguments: _var_mean(*arguments)[0]
DECOMPOSITIONS[aten.std.correction] = lambda *arguments: _std_mean(*arguments)[0]


def _squared_magnitude(x: Tensor) -> Tensor:
    x = x.abs() if x.is_complex() else x
    return x * x


@_decomposes(aten.linalg_vector_norm.default, aten.norm.ScalarOpt_dim, aten.norm.Scalar)
def _vector_norm(
    x: Tensor,
    order: float | None,
    dims: _Dims = None,
    keepdim: bool = False,
    dtype: torch.dtype | None = None,
) -> Tensor:
    x = widen(x.to(dtype or x.dtype))
    if order is None or order == 2:
        return _sum(_squared_magnitude(x), dims, keepdim).sqrt()
    if order == 0:
        return _sum(x != 0, dims, keepdim)
    if math.isinf(order):
        return (torch.amax if order > 0 else torch.amin)(x.abs(), _axes(x, dims), keepdim)
    return _sum(x.abs().pow(order), dims, keepdim).pow(1 / order)


def _differences(x1: Tensor, x2: Tensor) -> Tensor:
    """Of each row of x1 from each row of x2."""
    return x1.unsqueeze(-2) - x2.unsqueeze(-3)


@_decomposes(aten._cdist_forward.default)
def _cdist(x1: Tensor, x2: Tensor, order: float, compute_mode: int | None) -> Tensor:
    return _vector_norm(_differences(x1, x2), order, [-1])


@_decomposes(aten._cdist_backward.default)
def _cdist_backward(
    grad: Tensor, x1: Tensor, x2: Tensor, order: float, distances: Tensor
) -> Tensor | None:
    if order == 0:
        return None
    differences, distances = _differences(x1, x2), distances.unsqueeze(-1)
    if math.isinf(order):
        sizes = differences.abs() == distances
    else:
        sizes = torch.where(differences == 0, 0, (differences.abs() / distances).pow(order - 1))
    slopes = torch.where(distances == 0, 0, differences.sign() * sizes)
    return _sum(grad.unsqueeze(-1) * slopes, [-2])


@_decomposes(aten._euclidean_dist.default)
def _euclidean_distances(x1: Tensor, x2: Tensor) -> Tensor:
    """What cdist calls for many rows."""
    squares = _sum(x1 * x1, [-1], keepdim=True) + _sum(x2 * x2, [-1], keepdim=True).mT
    return (squares - 2 * (x1 @ x2.mT)).clamp(min=0).sqrt()


def _per_channel(vector: Tensor, x: Tensor) -> Tensor:
    return vector.reshape(-1, *[1] * (x.dim() - 2))


def _all_but_channels(x: Tensor) -> list[int]:
    return [0, *range(2, x.dim())]


@_decomposes(aten.native_batch_norm.default)
def _batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The schema does not admit that the op writes its running statistics. Here it shows."""
    dims = _all_but_channels(x)
    if training:
        mean = _mean(x, dims)
        centred = x - _per_channel(mean, x)
        variance = _mean(centred * centred, dims)
        if running_mean is not None and running_var is not None:
            unbiased = variance * (_count(x, dims) / (_count(x, dims) - 1))
            running_mean.copy_(running_mean * (1 - momentum) + mean * momentum)
            running_var.copy_(running_var * (1 - momentum) + unbiased * momentum)
    else:
        assert running_mean is not None
        assert running_var is not None
        centred, variance = x - _per_channel(widen(running_mean), x), widen(running_var)
    rstd = (variance + eps).rsqrt()
    output = centred * _per_channel(rstd if weight is None else rstd * weight, x)
    if bias is not None:
        output = output + _per_channel(bias, x)
    return (output, mean, rstd) if training else (output, None, None)


@_decomposes(aten.native_batch_norm_backward.default)
def _batch_norm_backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor | None,
    running_mean: Tensor,
    running_var: Tensor,
    mean: Tensor,
    rstd: Tensor,
    training: bool,
    eps: float,
    output_mask: Sequence[bool],
) -> tuple[Tensor, Tensor, Tensor]:
    if not training:
        mean, rstd = running_mean, (widen(running_var) + eps).rsqrt()
    dims, grad = _all_but_channels(x), widen(grad)
    unit = (widen(x) - _per_channel(mean, x)) * _per_channel(rstd, x)
    grad_weight, grad_bias = _sum(grad * unit, dims), _sum(grad, dims)
    if training:
        count = _count(x, dims)
        grad = grad - _per_channel(grad_bias / count, x)
        grad = grad - unit * _per_channel(grad_weight / count, x)
    return grad * _per_channel(rstd if weight is None else rstd * weight, x), grad_weight, grad_bias


def _nll_terms(
    x: Tensor, target: Tensor, weight: Tensor | None, ignore_index: int
) -> tuple[int, Tensor, Tensor, Tensor]:
    """The class dimension; and each label as a valid index, whether it counts, and its weight."""
    counted = target != ignore_index
    index = target.masked_fill(~counted, 0).long()
    weights = counted.to(widen(x).dtype)
    return (
        min(1, x.dim() - 1),
        index,
        counted,
        weights if weight is None else weights * weight[index],
    )


@_decomposes(aten.nll_loss_forward.default, aten.nll_loss2d_forward.default)
def _nll_loss(
    x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignore_index: int
) -> tuple[Tensor, Tensor]:
    dim, index, counted, weights = _nll_terms(x, target, weight, ignore_index)
    chosen = x.gather(dim, index.unsqueeze(dim)).squeeze(dim)
    losses, total = (-chosen * weights).masked_fill(~counted, 0), _sum(weights)
    if reduction == NO_REDUCTION:
        return losses, total
    return _sum(losses) / total if reduction == MEAN else _sum(losses), total


@_decomposes(aten.nll_loss_backward.default, aten.nll_loss2d_backward.default)
def _nll_loss_backward(
    grad: Tensor,
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignore_index: int,
    total: Tensor,
) -> Tensor:
    dim, index, counted, weights = _nll_terms(x, target, weight, ignore_index)
    slopes = -(grad / total if reduction == MEAN else grad) * weights
    classes = torch.arange(x.shape[dim]).reshape(-1, *[1] * (x.dim() - dim - 1))
    chosen = (classes == index.unsqueeze(dim)) & counted.unsqueeze(dim)
    return torch.where(chosen, slopes.unsqueeze(dim), 0)


def _reduce(losses: Tensor, reduction: int, weight: Tensor | None = None) -> Tensor:
    losses = losses if weight is None else losses * weight
    if reduction == NO_REDUCTION:
        return losses
    return _mean(losses, None) if reduction == MEAN else _sum(losses)


def _spread(grad: Tensor, slopes: Tensor, reduction: int) -> Tensor:
    return slopes * (grad / slopes.numel() if reduction == MEAN else grad)


@_decomposes(aten.mse_loss.default)
def _mse(x: Tensor, target: Tensor, reduction: int) -> Tensor:
    return _reduce(_squared_magnitude(x - target), reduction)


@_decomposes(aten.mse_loss_backward.default)
def _mse_backward(grad: Tensor, x: Tensor, target: Tensor, reduction: int) -> Tensor:
    return _spread(grad * 2, x - target, reduction)


@_decomposes(aten.huber_loss.default)
def _huber(x: Tensor, target: Tensor, reduction: int, delta: float) -> Tensor:
    distance = (x - target).abs()
    near = distance.clamp(max=delta)
    return _reduce(near * (distance - near / 2), reduction)


@_decomposes(aten.huber_loss_backward.default)
def _huber_backward(
    grad: Tensor, x: Tensor, target: Tensor, reduction: int, delta: float
) -> Tensor:
    return _spread(grad, (x - target).clamp(-delta, delta), reduction)


@_decomposes(aten.smooth_l1_loss.default)
def _smooth_l1(x: Tensor, target: Tensor, reduction: int, beta: float) -> Tensor:
    if beta == 0:
        return _reduce((x - target).abs(), reduction)
    return _huber(x, target, reduction, beta) / beta


@_decomposes(aten.smooth_l1_loss_backward.default)
def _smooth_l1_backward(
    grad: Tensor, x: Tensor, target: Tensor, reduction: int, beta: float
) -> Tensor:
    if beta == 0:
        return _spread(grad, (x - target).sign(), reduction)
    return _spread(grad / beta, (x - target).clamp(-beta, beta), reduction)


@_decomposes(aten.soft_margin_loss.default)
def _soft_margin(x: Tensor, target: Tensor, reduction: int) -> Tensor:
    return _reduce((-x * target).exp().log1p(), reduction)


@_decomposes(aten.soft_margin_loss_backward.default)
def _soft_margin_backward(grad: Tensor, x: Tensor, target: Tensor, reduction: int) -> Tensor:
    return _spread(grad, -target * (-x * target).sigmoid(), reduction)


@_decomposes(aten.binary_cross_entropy.default)
def _bce(x: Tensor, target: Tensor, weight: Tensor | None, reduction: int) -> Tensor:
    # ATen bounds the logarithms, so that probabilities of 0 and 1 give a finite loss.
    log_yes, log_no = x.log().clamp(min=-100), (-x).log1p().clamp(min=-100)
    return _reduce((target - 1) * log_no - target * log_yes, reduction, weight)


@_decomposes(aten.binary_cross_entropy_backward.default)
def _bce_backward(
    grad: Tensor, x: Tensor, target: Tensor, weight: Tensor | None, reduction: int
) -> Tensor:
    slopes = (x - target) / (x * (1 - x)).clamp(min=1e-12)
    return _spread(grad, slopes if weight is None else slopes * weight, reduction)


@_decomposes(aten.binary_cross_entropy_with_logits.default)
def _bce_with_logits(
    x: Tensor, target: Tensor, weight: Tensor | None, pos_weight: Tensor | None, reduction: int
) -> Tensor:
    log_yes = x.clamp(max=0) - (-x.abs()).exp().log1p()
    if pos_weight is not None:
        log_yes = log_yes * ((pos_weight - 1) * target + 1)
    return _reduce((1 - target) * x - log_yes, reduction, weight)
