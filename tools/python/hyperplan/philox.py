"""Philox4x32-10, the counter-based generator behind every random value of a plan."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_WORD = 0xFFFFFFFF
_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
_ROUNDS = 10

# 32-bit words, held in uint64 so that their products fit.
type Words = NDArray[Any]


def philox(counter: list[Words], key: int) -> list[Words]:
    """Four random 32-bit words for each counter of four. The key has 64 bits."""
    a, b, c, d = counter
    low, high = key & _WORD, key >> 32 & _WORD
    for _ in range(_ROUNDS):
        first, second = a * _MULTIPLIERS[0], c * _MULTIPLIERS[1]
        a, b, c, d = second >> 32 ^ b ^ low, second & _WORD, first >> 32 ^ d ^ high, first & _WORD
        low, high = (low + _KEY_STEPS[0]) & _WORD, (high + _KEY_STEPS[1]) & _WORD
    return [a, b, c, d]


def philox_uniform(index: Tensor, seed: int, step: int, stream: int) -> Tensor:
    """A float32 in [0, 1) for each global index. Four neighbours share one counter."""
    flat = index.reshape(-1).numpy().astype(np.uint64)
    block = flat >> 2
    rest = [np.full_like(block, word & _WORD) for word in (step, stream)]
    words = np.choose((flat & 3).astype(np.intp), philox([block & _WORD, block >> 32, *rest], seed))
    return torch.from_numpy((words >> 8).astype(np.float32)).reshape(index.shape) / 2**24
