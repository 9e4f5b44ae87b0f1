"""The mHC boundary in plain PyTorch, and random operands for it on the GPU."""

import torch
import torch.nn.functional as F

INPUTS = ("y", "x", "pre", "post", "mix", "phi", "alpha", "bias", "gain")
OUTPUTS = ("new_x", "next_pre", "next_post", "next_mix", "block_input")


def mix_streams(y, x, post, mix):
    # torch.compile fuses these products, and would not fuse a batch of 4 x 4 matrix products.
    return (mix[..., None] * x[..., None, :]).sum(-3) + post[..., None] * y[..., None, :]


def read_streams(new_x, pre, phi, alpha, bias, gain, eps=1e-6):
    flat = new_x.flatten(-2)
    z = F.linear(flat, phi) * torch.rsqrt(flat.square().mean(-1, keepdim=True) + eps)
    pre_logits, post_logits, mix_logits = (
        scale * part + shift
        for scale, part, shift in zip(
            alpha, z.split([4, 4, 16], -1), bias.split([4, 4, 16]), strict=True
        )
    )
    mix = mix_logits.unflatten(-1, (4, 4)).softmax(-1) + eps
    for half_round in range(1, 40):
        mix = mix / (mix.sum(-2 if half_round % 2 else -1, keepdim=True) + eps)
    block_input = F.rms_norm((pre[..., None] * new_x).sum(-2), gain.shape, gain, eps)
    return pre_logits.sigmoid() + eps, 2 * post_logits.sigmoid(), mix, block_input


def plain_boundary(y, x, pre, post, mix, phi, alpha, bias, gain):
    new_x = mix_streams(y, x, post, mix).to(x.dtype)
    *coefficients, block_input = read_streams(new_x.float(), pre, phi, alpha, bias, gain.float())
    return new_x, *coefficients, block_input.to(x.dtype)


def random_problem(tokens, width, dtype):
    """The inputs, and gradients for the outputs."""
    torch.manual_seed(0)
    with torch.device("cuda"):
        inputs = [
            torch.randn(tokens, width, dtype=dtype),
            torch.randn(tokens, 4, width, dtype=dtype),
            torch.rand(tokens, 4),
            torch.rand(tokens, 4),
            torch.rand(tokens, 4, 4),
            torch.randn(24, 4 * width) / (4 * width) ** 0.5,
            torch.rand(3) + 0.5,
            torch.randn(24),
            torch.rand(width, dtype=dtype) + 0.5,
        ]
    upstream = [torch.randn_like(tensor) for tensor in (*inputs[1:5], inputs[0])]
    return inputs, upstream


def both_ways(boundary, inputs, upstream):
    """The outputs, and then the gradients. An output whose gradient is None is not used."""
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    outputs = boundary(*leaves)
    used = [pair for pair in zip(outputs, upstream, strict=True) if pair[1] is not None]
    ends, gradients = zip(*used, strict=True)
    return [*outputs, *torch.autograd.grad(ends, leaves, gradients, materialize_grads=True)]
