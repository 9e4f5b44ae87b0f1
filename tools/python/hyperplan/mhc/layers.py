"""What a model needs around `mhc_boundary`: a layer, and the ways into and out of the streams.

state = enter_streams(embedding(tokens))
for layer in layers:  # each a HyperConnection around an attention or an MLP
    state = layer(state)
logits = head(norm(leave_streams(state)))
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hyperplan.mhc.boundary import mhc_boundary

_STREAMS = 4
_MAPPINGS = _STREAMS * (2 + _STREAMS)


class StreamState(NamedTuple):
    """What one layer hands to the next: the first five operands of its boundary."""

    y: Tensor
    x: Tensor
    pre: Tensor
    post: Tensor
    mix: Tensor


def _coefficient_dtype(streams: Tensor) -> torch.dtype:
    return torch.promote_types(streams.dtype, torch.float32)


def enter_streams(embedding: Tensor) -> StreamState:
    """Copies an embedding [..., H] to all four streams, with nothing yet to mix into them."""
    *tokens, width = embedding.shape
    identity = torch.eye(_STREAMS, dtype=_coefficient_dtype(embedding), device=embedding.device)
    return StreamState(
        y=torch.zeros_like(embedding),
        x=embedding.unsqueeze(-2).expand(*tokens, _STREAMS, width),
        pre=identity[0].expand(*tokens, _STREAMS),
        post=identity.new_zeros(*tokens, _STREAMS),
        mix=identity.expand(*tokens, _STREAMS, _STREAMS),
    )


def leave_streams(state: StreamState) -> Tensor:
    """Mixes in the last block's output, and sums the streams to [..., H] for the final norm."""
    y, x, pre, post, mix = state
    # Combining the coefficients first spares making the mixed streams.
    of_streams, of_output = (mix * pre.unsqueeze(-2)).sum(-1), (post * pre).sum(-1)
    total = (of_streams.unsqueeze(-1) * x).sum(-2) + of_output.unsqueeze(-1) * y
    return total.to(x.dtype)


class HyperConnection(nn.Module):
    """Takes the place of `x + block(rms_norm(x))`, and starts out computing nearly that."""

    def __init__(
        self, block: nn.Module, width: int, hc_eps: float = 1e-6, norm_eps: float = 1e-6
    ) -> None:
        super().__init__()
        self.block, self.hc_eps, self.norm_eps = block, hc_eps, norm_eps
        self.phi = nn.Parameter(torch.empty(_MAPPINGS, _STREAMS * width))
        self.alpha = nn.Parameter(torch.empty(3))
        self.bias = nn.Parameter(torch.empty(_MAPPINGS))
        self.gain = nn.Parameter(torch.empty(width))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        # Only phi tells the streams apart: from zeros they would stay four copies for ever.
        nn.init.normal_(self.phi, std=self.phi.shape[1] ** -0.5)
        nn.init.constant_(self.alpha, 0.01)
        nn.init.zeros_(self.bias)
        nn.init.ones_(self.gain)

    def forward(self, state: StreamState, *args: Any, **kwargs: Any) -> StreamState:
        """Further arguments go to the block."""
        dtype = _coefficient_dtype(state.x)
        phi, alpha, bias, gain = (p.to(dtype) for p in (self.phi, self.alpha, self.bias, self.gain))
        x, pre, post, mix, block_input = mhc_boundary(
            *state, phi, alpha, bias, gain, self.hc_eps, self.norm_eps
        )
        # Under autocast the block's output is narrower than the streams.
        return StreamState(self.block(block_input, *args, **kwargs).to(x.dtype), x, pre, post, mix)

    def extra_repr(self) -> str:
        return f"width={len(self.gain)}, hc_eps={self.hc_eps}, norm_eps={self.norm_eps}"
