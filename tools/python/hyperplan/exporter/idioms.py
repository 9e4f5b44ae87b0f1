"""Recognises formulas that models write out by hand, and for which there is one op.

Matching happens above autograd, on the calls that made a tensor. The model goes on with the fused
op's result, so the written-out chain is never differentiated, and is removed as dead code.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hyperplan import ops
from hyperplan.exporter.graph import Arguments

# The calls worth remembering, by what they compute.
_CALLS: dict[Callable[..., Any], str] = {
    getattr(owner, spelling): name
    for name, spellings in {
        "add": ["add", "__add__", "__radd__"],
        "mul": ["mul", "__mul__", "__rmul__"],
        "pow": ["pow", "__pow__"],
        "square": ["square"],
        "tanh": ["tanh"],
        "rsqrt": ["rsqrt"],
        "mean": ["mean"],
        "expand": ["expand"],
        "reshape": ["reshape", "flatten"],
        "repeat_interleave": ["repeat_interleave"],
    }.items()
    for spelling in spellings
    for owner in (torch, Tensor)
    if hasattr(owner, spelling)
}

# A pattern is a call as (name, operand, ...), a number, or a variable's name.
type _Pattern = tuple[Any, ...] | float | str
type _Variables = dict[str, Any]

_CUBIC = ("add", "x", ("mul", 0.044715, ("pow", "x", 3)))
_GATE = ("add", 1, ("tanh", ("mul", math.sqrt(2 / math.pi), _CUBIC)))
_TANH_GELU = ("mul", ("mul", 0.5, "x"), _GATE)
_MEAN_SQUARE = ("mean", ("pow", "x", 2), "dim", "keepdim")
_RMS_NORM = ("mul", "weight", ("mul", "x", ("rsqrt", ("add", _MEAN_SQUARE, "eps"))))


@dataclass
class _Call:
    name: str
    operands: tuple[Any, ...]
    result: Tensor
    versions: list[int]
    grad_enabled: bool

    def current_versions(self) -> list[int]:
        tensors = (item for item in (self.result, *self.operands) if isinstance(item, Tensor))
        return [tensor._version for tensor in tensors]


class History:
    """How the tensors of a forward were made."""

    def __init__(self) -> None:
        self._calls: dict[int, _Call] = {}

    def note(
        self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: Arguments, result: Any
    ) -> Any:
        """Remembers a call. Gives its result, or that of one op which computes the same."""
        name = _CALLS.get(function)
        if name is None or not isinstance(result, Tensor) or torch.is_inference_mode_enabled():
            return result
        keywords = [keyword for keyword in ("dim", "keepdim") if keyword in kwargs]
        if len(keywords) != len(kwargs):
            return result
        operands = (*args, *(kwargs[keyword] for keyword in keywords))
        if name == "square":
            name, operands = "pow", (*operands, 2)
        call = _Call(name, operands, result, [], torch.is_grad_enabled())
        call.versions = call.current_versions()
        self._calls[id(result)] = call
        return self._fuse(result) if name == "mul" else result

    def before_repeating_heads(self, x: Tensor) -> Tensor:
        """The keys or values [B,Hkv,T,D] whose heads were repeated to make x, or else x."""
        for found in self._match(("repeat_interleave", "heads", "times", "dim"), x, {}):
            if isinstance(found["times"], int) and found["dim"] in (1, -3):
                heads: Tensor = found["heads"]
                return heads
        reshape = self._call_of(x, "reshape")
        expand = self._call_of(reshape.operands[0], "expand") if reshape else None
        if expand and expand.result.dim() == 5:
            batch, own, times, length, width = expand.result.shape
            source: Tensor = expand.operands[0]
            repeated = (batch, own * times, length, width)
            if source.shape == (batch, own, 1, length, width) and x.shape == repeated:
                return source.squeeze(2)
        return x

    def _fuse(self, result: Tensor) -> Tensor:
        for found in self._match(_TANH_GELU, result, {}):
            if found["x"].dtype == result.dtype:
                return F.gelu(found["x"], approximate="tanh")
        for found in self._match(_RMS_NORM, result, {}):
            x, weight, eps = found["x"], found["weight"], found["eps"]
            by_rows = found["dim"] in (-1, x.dim() - 1) and found["keepdim"] is True
            if by_rows and isinstance(eps, float) and fits_rms_norm(x, weight):
                fused: Tensor = ops.rms_norm(x, weight, eps)[0]
                return fused
        return result

    def _call_of(self, tensor: object, name: str) -> _Call | None:
        """The call that made a tensor, if making it again now would mean the same."""
        call = self._calls.get(id(tensor))
        if call is None or call.name != name or call.grad_enabled != torch.is_grad_enabled():
            return None
        unchanged = call.versions == call.current_versions() and not call.result._backward_hooks
        return call if unchanged else None

    def _match(self, pattern: _Pattern, item: object, found: _Variables) -> Iterator[_Variables]:
        if isinstance(pattern, str):
            if found.get(pattern, item) is item:
                yield found | {pattern: item}
        elif not isinstance(pattern, tuple):
            if isinstance(item, int | float) and math.isclose(item, pattern, rel_tol=1e-9):
                yield found
        elif (call := self._call_of(item, pattern[0])) and len(call.operands) == len(pattern) - 1:
            yield from self._match_all(pattern[1:], call.operands, found)
            if call.name in ("add", "mul"):
                yield from self._match_all(pattern[1:], call.operands[::-1], found)

    def _match_all(
        self, patterns: tuple[_Pattern, ...], items: tuple[object, ...], found: _Variables
    ) -> Iterator[_Variables]:
        if not patterns:
            yield found
            return
        for more in self._match(patterns[0], items[0], found):
            yield from self._match_all(patterns[1:], items[1:], more)


def fits_rms_norm(x: Tensor, weight: object) -> bool:
    return (
        isinstance(weight, Tensor)
        and weight.dim() == 1
        and weight.shape == x.shape[-1:]
        and weight.dtype == x.dtype
        and x.is_floating_point()
    )
