"""Rewrites random ops as functions of the seed, the step, the op and the element's index."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch._ops import OpOverload

from hyperplan import ops
from hyperplan.errors import HyperPlanError
from hyperplan.exporter.graph import Arguments

aten = torch.ops.aten
_OWN_SEED = "a plan draws all random numbers from hp-run's --seed and the step"
_RESEEDS = (
    f"the model seeds or restores PyTorch's random generator, but {_OWN_SEED}",
    "drop manual_seed, fork_rng or set_rng_state; to use numbers twice, keep them in a tensor",
)
# A seed that no model sets.
_UNTOUCHED_SEED = 0x5EED_7AC3_D00D


class _ReadOnlyGenerator:
    def __getattr__(self, name: str) -> Any:
        if name in ("manual_seed", "seed", "set_state"):
            raise HyperPlanError(*_RESEEDS)
        return getattr(torch.default_generator, name)


@contextmanager
def refusing_seeds() -> Iterator[None]:
    """Tracing draws nothing from PyTorch's generator, so steering it would have no effect."""
    generator = torch.default_generator
    before = generator.get_state()
    generator.manual_seed(_UNTOUCHED_SEED)
    try:
        # PyTorch's functions go through this name, however the model has imported them.
        with mock.patch.object(torch.random, "default_generator", _ReadOnlyGenerator()):
            yield
        if generator.initial_seed() != _UNTOUCHED_SEED:
            raise HyperPlanError(*_RESEEDS)
    finally:
        generator.set_state(before)


class RandomOps:
    """Gives each random op of a model its own stream."""

    def __init__(self, seed: Tensor) -> None:
        self._seed, self._streams = seed, 0

    def restart(self) -> Tensor:
        """For tracing another step. Gives the seed."""
        self._streams = 0
        return self._seed

    def dropout(self, x: Tensor, p: float) -> Tensor:
        if p == 0:
            return x
        if p == 1:
            return x * 0
        positions, shape = _positions(x.shape), list(x.shape)
        result: Tensor = ops.dropout(x, positions, shape, float(p), self._seed, self._new_stream())
        return result

    def decompose(self, op: OpOverload, arguments: Arguments, shape: Sequence[int]) -> object:
        """The results of a random ATen op, before they are cast to its dtype."""
        draw = _DRAWS.get(op._opname)
        if draw is None:
            raise HyperPlanError(
                f"'{op}' draws random numbers in a way that cannot be made equal on every mesh",
                "derive them from torch.rand, randn or bernoulli, or pass them in with the batch",
            )
        generator = arguments.get("generator")
        if generator is not None and generator.initial_seed() != _UNTOUCHED_SEED:
            raise HyperPlanError(
                f"'{op}' draws from a generator of the model's own, but {_OWN_SEED}",
                "drop generator=; keep numbers that must stay fixed in a buffer",
            )
        return draw(lambda: self._uniform(shape), arguments)

    def _uniform(self, shape: Sequence[int]) -> Tensor:
        result: Tensor = ops.uniform(_positions(shape), list(shape), self._seed, self._new_stream())
        return result

    def _new_stream(self) -> int:
        self._streams += 1
        return self._streams - 1


def _positions(shape: Sequence[int]) -> list[Tensor]:
    return [torch.arange(size) for size in shape]


type _Uniform = Callable[[], Tensor]


def _rand(uniform: _Uniform, arguments: Arguments) -> Tensor:
    low, high = arguments.get("from", 0), arguments.get("to", 1)
    drawn, dtype = (
        uniform(),
        arguments.get("dtype") or getattr(arguments.get("self"), "dtype", None),
    )
    if dtype in (torch.float16, torch.bfloat16):
        # Rounding to the nearest narrow number could give 1.
        drawn = drawn.clamp(max=1 - torch.finfo(dtype).eps / 2)
    result: Tensor = drawn * (high - low) + low
    return result


def _normal(uniform: _Uniform, arguments: Arguments) -> Tensor:
    # Box and Muller's transform. 1 - u is never 0, so the logarithm is finite.
    standard = ((-uniform()).log1p() * -2).sqrt() * (uniform() * math.tau).cos()
    result: Tensor = standard * arguments.get("std", 1) + arguments.get("mean", 0)
    return result


def _exponential(uniform: _Uniform, arguments: Arguments) -> Tensor:
    # The result is never 0, even in float16: Gumbel noise takes its logarithm.
    result: Tensor = (-uniform().clamp(min=2**-24)).log1p() / -arguments["lambd"]
    return result


def _bernoulli(uniform: _Uniform, arguments: Arguments) -> Tensor:
    result: Tensor = uniform() < arguments["p" if "p" in arguments else "self"]
    return result


def _native_dropout(uniform: _Uniform, arguments: Arguments) -> tuple[Tensor, Tensor]:
    x, p = arguments["input"], 0 if arguments["train"] is False else arguments["p"]
    kept = uniform() >= p
    return x * kept * (1 / (1 - p) if p < 1 else 0), kept


_DRAWS: dict[str, Callable[[_Uniform, Arguments], object]] = {
    "rand": _rand,
    "rand_like": _rand,
    "uniform": _rand,
    "randn": _normal,
    "randn_like": _normal,
    "normal": _normal,
    "normal_functional": _normal,
    "exponential": _exponential,
    "bernoulli": _bernoulli,
    "native_dropout": _native_dropout,
}
