"""Makes inputs and labels from a stream of tokens, as each kind of language model wants them."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hyperplan.errors import HyperPlanError

type Tokens = NDArray[np.int64]

_IGNORED = -100
_MASKED_SHARE = 0.15


@dataclass(frozen=True)
class Objective:
    # A row is made from `window` tokens, and the next row starts `stride` tokens later.
    window: int
    stride: int
    # From windows [rows, window] to input_ids and labels.
    split: Callable[[Tokens], tuple[Tokens, Tokens]]

    def rows(self, stream: Iterable[Tokens]) -> Iterator[tuple[Tokens, Tokens]]:
        """Blocks of rows. Tokens at the end that do not fill a row are left out."""
        held = np.empty(0, np.int64)
        for tokens in stream:
            held = np.concatenate([held, tokens])
            if len(held) >= self.window:
                windows = np.lib.stride_tricks.sliding_window_view(held, self.window)[
                    :: self.stride
                ]
                yield self.split(windows)
                held = held[len(windows) * self.stride :]


def same_tokens(length: int) -> Objective:
    """For a causal model that shifts its labels itself."""
    return Objective(length, length, lambda windows: (windows, windows))


def next_tokens(length: int) -> Objective:
    """For a model that compares each position's prediction with that position's label."""
    return Objective(length + 1, length, lambda windows: (windows[:, :-1], windows[:, 1:]))


def continuation(length: int) -> Objective:
    """For an encoder and a decoder: the labels are the text that follows the inputs."""
    return Objective(2 * length, length, lambda windows: (windows[:, :length], windows[:, length:]))


def masked_tokens(length: int, tokenizer: Any) -> Objective:
    """For an encoder: the same share of every row is hidden, and only that has labels."""
    if tokenizer.mask_token_id is None:
        raise HyperPlanError(
            "the model predicts masked tokens, but its tokenizer has no mask token",
            "export it with a --tokenizer that has one",
        )
    first, last = tokenizer.cls_token_id, tokenizer.sep_token_id
    framed = first is not None and last is not None and length > 2
    window = length - 2 * framed
    hidden_count = max(1, round(window * _MASKED_SHARE))
    generator = np.random.default_rng(0)

    def split(windows: Tokens) -> tuple[Tokens, Tokens]:
        hidden = generator.random(windows.shape).argsort(axis=1) < hidden_count
        inputs = np.where(hidden, tokenizer.mask_token_id, windows)
        labels = np.where(hidden, windows, _IGNORED)
        if framed:
            inputs = np.pad(inputs, ((0, 0), (1, 1)), constant_values=(first, last))
            labels = np.pad(labels, ((0, 0), (1, 1)), constant_values=_IGNORED)
        return inputs, labels

    return Objective(window, window, split)
