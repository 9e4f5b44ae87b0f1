"""The fused mHC ops, with their shapes and derivatives. docs/mhc.md has the mathematics.

Each backward is an op too, so that it is traced as one node. The kernels are those of hp-run. They
are loaded at the first call with real tensors, so exporting a model does not need them.
"""

from typing import Any

import torch
from torch import Tensor
from torch._library.custom_ops import CustomOpDef

from hyperplan.mhc.library import kernels
from hyperplan.mhc.operands import Operands

Tensors = tuple[Tensor, ...]
Gradients = tuple[Tensor | None, ...]


def _define(name: str, arguments: str, results: str) -> CustomOpDef:
    """An op that runs the library's kernel of that name."""
    returns = ", ".join(f"Tensor {result}" for result in results.split())
    names = [argument.split()[1] for argument in arguments.split(",")]

    def run(*values: Any) -> Any:
        return getattr(kernels(), name).default(*values)

    def fake(*values: Any) -> Tensors:
        given = dict(zip(names, values, strict=True))
        operands = Operands(name, given["x"])
        for key, value in given.items():
            if isinstance(value, Tensor):
                operands.check(key, value)

        def empty(result: str) -> Tensor:
            if result.startswith("grad_"):
                model: Tensor = given[result.removeprefix("grad_")]
                return model.new_empty(model.shape)
            return operands.empty(result)

        return tuple(map(empty, results.split()))

    op = torch.library.custom_op(
        f"hyperplan::{name}", run, mutates_args=(), schema=f"({arguments}) -> ({returns})"
    )
    op.register_fake(fake)
    return op


_MAPPING = "Tensor phi, Tensor alpha, Tensor bias"
_INPUTS = f"Tensor y, Tensor x, Tensor pre, Tensor post, Tensor mix, {_MAPPING}, Tensor gain"

_boundary = _define(
    "mhc_boundary",
    f"{_INPUTS}, float hc_eps, float norm_eps",
    "new_x next_pre next_post next_mix block_input projection inv_rms rstd",
)
_boundary_backward = _define(
    "mhc_boundary_backward",
    "Tensor? grad_new_x, Tensor? grad_next_pre, Tensor? grad_next_post, Tensor? grad_next_mix, "
    f"Tensor? grad_block_input, {_INPUTS}, Tensor new_x, Tensor block_input, Tensor projection, "
    "Tensor inv_rms, Tensor rstd, float hc_eps",
    "grad_y grad_x grad_pre grad_post grad_mix grad_phi grad_alpha grad_bias grad_gain",
)
_collapse = _define(
    "mhc_collapse",
    f"Tensor x, {_MAPPING}, float hc_eps, float norm_eps, int rounds",
    "post mix collapsed projection inv_rms",
)
_collapse_backward = _define(
    "mhc_collapse_backward",
    f"Tensor? grad_post, Tensor? grad_mix, Tensor? grad_collapsed, Tensor x, {_MAPPING}, "
    "Tensor projection, Tensor inv_rms, float hc_eps, int rounds",
    "grad_x grad_phi grad_alpha grad_bias",
)


def _save_boundary(ctx: Any, inputs: tuple[Any, ...], output: Tensors) -> None:
    *operands, ctx.hc_eps, _ = inputs
    new_x, _, _, _, block_input, *cache = output
    ctx.save_for_backward(*operands, new_x, block_input, *cache)
    ctx.mark_non_differentiable(*cache)
    ctx.set_materialize_grads(False)


def _boundary_gradients(ctx: Any, *grads: Tensor | None) -> Gradients:
    return *_boundary_backward(*grads[:5], *ctx.saved_tensors, ctx.hc_eps), None, None


def _save_collapse(ctx: Any, inputs: tuple[Any, ...], output: Tensors) -> None:
    *operands, ctx.hc_eps, _, ctx.rounds = inputs
    cache = output[3:]
    ctx.save_for_backward(*operands, *cache)
    ctx.mark_non_differentiable(*cache)
    ctx.set_materialize_grads(False)


def _collapse_gradients(ctx: Any, *grads: Tensor | None) -> Gradients:
    gradients = _collapse_backward(*grads[:3], *ctx.saved_tensors, ctx.hc_eps, ctx.rounds)
    return *gradients, None, None, None


_boundary.register_autograd(_boundary_gradients, setup_context=_save_boundary)
_collapse.register_autograd(_collapse_gradients, setup_context=_save_collapse)


def mhc_boundary(
    y: Tensor,
    x: Tensor,
    pre: Tensor,
    post: Tensor,
    mix: Tensor,
    phi: Tensor,
    alpha: Tensor,
    bias: Tensor,
    gain: Tensor,
    hc_eps: float = 1e-6,
    norm_eps: float = 1e-6,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Mixes a block's output `y` into the four streams `x`, and prepares the next block's input.

    `y` is [..., H] and `x` is [..., 4, H], in bfloat16 or float32. `pre` and `post` [..., 4], `mix`
    [..., 4, 4], `phi` [24, 4H], `alpha` [3] and `bias` [24] are float32. `gain` [H] is either.
    Returns the new streams, the next `pre`, `post` and `mix`, and the block's normalised input.
    """
    new_x, next_pre, next_post, next_mix, block_input, *_ = _boundary(
        y, x, pre, post, mix, phi, alpha, bias, gain, hc_eps, norm_eps
    )
    return new_x, next_pre, next_post, next_mix, block_input


def mhc_collapse(
    x: Tensor,
    phi: Tensor,
    alpha: Tensor,
    bias: Tensor,
    hc_eps: float = 1e-6,
    norm_eps: float = 1e-6,
    rounds: int = 20,
) -> tuple[Tensor, Tensor, Tensor]:
    """The classic form: `post` and `mix` of the streams `x`, and their sum by their own `pre`."""
    post, mix, collapsed, *_ = _collapse(x, phi, alpha, bias, hc_eps, norm_eps, rounds)
    return post, mix, collapsed
