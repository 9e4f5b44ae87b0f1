"""The demo's model, which reads text a byte at a time and so needs no tokenizer.

hp-export byte_model.py:build -o DIR           exports it
python byte_model.py TEXT -o data.safetensors  makes its training data
"""

import argparse
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from decoder import Config, LanguageModel, next_token_batch

CONFIG = Config(vocabulary=256, context=64, layers=2, width=96, mlp_width=256, heads=4, key_heads=2)
BATCH_ROWS = 16


def build() -> tuple[nn.Module, dict[str, Tensor]]:
    """What hp-export asks for: the module, and one global batch that shows the inputs' shapes."""
    torch.manual_seed(0)
    rows = torch.randint(CONFIG.vocabulary, (BATCH_ROWS, CONFIG.context + 1))
    return LanguageModel(CONFIG), next_token_batch(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description="Turns a text file into training data.")
    parser.add_argument("text", type=Path)
    parser.add_argument("-o", "--output", type=Path, required=True)
    args = parser.parse_args()
    tokens = torch.tensor(list(args.text.read_bytes()))
    # Rows that overlap make more of a short text.
    rows = tokens.unfold(0, size=CONFIG.context + 1, step=3)
    save_file(next_token_batch(rows), args.output)


if __name__ == "__main__":
    main()
