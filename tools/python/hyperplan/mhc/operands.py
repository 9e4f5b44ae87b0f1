"""The shapes and dtypes of the mHC ops' operands, for tracing, when no kernel is there to check."""

import torch
from torch import Tensor

STREAMS = 4
LOGITS = (2 + STREAMS) * STREAMS


class Operands:
    """What the streams `x` imply for each other tensor of a call, by its name in the schema."""

    def __init__(self, op: str, x: Tensor) -> None:
        self._op, self._x = f"hyperplan.{op}", x
        if x.dim() < 2 or x.shape[-2] != STREAMS or x.shape[-1] == 0:
            raise RuntimeError(
                f"{self._op}: 'x' has the shape {list(x.shape)}, but must be [..., {STREAMS}, H] "
                "with H at least 1"
            )
        if x.dtype not in (torch.bfloat16, torch.float32, torch.float64):
            raise RuntimeError(
                f"{self._op}: 'x' is {x.dtype}, but must be bfloat16, float32 or float64"
            )
        *tokens, _, width = x.shape
        real = torch.promote_types(x.dtype, torch.float32)
        kinds: dict[tuple[str, ...], tuple[list[int], list[torch.dtype]]] = {
            ("x", "new_x"): (list(x.shape), [x.dtype]),
            ("y", "block_input", "collapsed"): ([*tokens, width], [x.dtype]),
            ("pre", "post", "next_pre", "next_post"): ([*tokens, STREAMS], [real]),
            ("mix", "next_mix"): ([*tokens, STREAMS, STREAMS], [real]),
            ("phi",): ([LOGITS, STREAMS * width], [real]),
            ("alpha",): ([3], [real]),
            ("bias",): ([LOGITS], [real]),
            ("gain",): ([width], [x.dtype, real]),
            ("projection",): ([*tokens, LOGITS], [real]),
            ("inv_rms", "rstd"): (tokens, [real]),
        }
        self._kinds = {name: kind for names, kind in kinds.items() for name in names}

    def check(self, name: str, tensor: Tensor) -> None:
        x = self._x
        shape, dtypes = self._kinds[name.removeprefix("grad_")]
        if tensor.device != x.device:
            raise RuntimeError(
                f"{self._op}: '{name}' is on {tensor.device}, but 'x' is on {x.device}"
            )
        if list(tensor.shape) != shape or tensor.dtype not in dtypes:
            raise RuntimeError(
                f"{self._op}: '{name}' is {tensor.dtype}{list(tensor.shape)}, but must be "
                f"{dtypes[0]}{shape}, as 'x' is {x.dtype}{list(x.shape)}"
            )

    def empty(self, name: str) -> Tensor:
        shape, dtypes = self._kinds[name]
        return self._x.new_empty(shape, dtype=dtypes[0])
