"""Tokenizes text files into one safetensors file, holding only a block of them at a time."""

import json
import shutil
import tempfile
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from hyperplan.errors import HyperPlanError
from hyperplan.manifest import Labels, Manifest
from hyperplan.sources import hugging_face
from hyperplan.staging import staged_folder
from hyperplan.text import objectives
from hyperplan.text.inputs import TextInputs
from hyperplan.text.objectives import Objective, Tokens
from hyperplan.text.reader import Source


def write_dataset(folder: Path, inputs: TextInputs, sources: Sequence[Source], output: Path) -> int:
    """Tokenizes for the export in `folder`, and gives the number of rows."""
    tokenizer = hugging_face.load_tokenizer(str(folder))
    if tokenizer is None:
        raise HyperPlanError(
            f"the folder '{folder}' has no tokenizer", "export again with --tokenizer NAME"
        )
    has_config = "config.json" in Manifest.read(folder).files
    config = hugging_face.load_config(str(folder), {}) if has_config else None
    objective = _objective(inputs.labels, tokenizer, inputs.length)
    stream = _TokenStream(
        tokenizer, config and getattr(config.get_text_config(), "vocab_size", None)
    )
    with staged_folder(output.parent) as staging:
        rows = _write(objective.rows(stream.read(sources)), inputs, staging / output.name)
        if rows == 0:
            raise HyperPlanError(
                f"the text has {stream.count} tokens, and one row needs {objective.window}",
                "give more text, or export with a smaller --seq-len",
            )
    if rows < inputs.batch:
        warnings.warn(
            f"the text fills only {rows} of a batch's {inputs.batch} rows, so they will repeat",
            stacklevel=1,
        )
    return rows


def _objective(labels: Labels, tokenizer: Any, length: int) -> Objective:
    match labels:
        case Labels.SAME:
            return objectives.same_tokens(length)
        case Labels.NEXT:
            return objectives.next_tokens(length)
        case Labels.MASKED:
            return objectives.masked_tokens(length, tokenizer)
        case Labels.CONTINUATION:
            return objectives.continuation(length)


class _TokenStream:
    def __init__(self, tokenizer: Any, vocabulary: int | None) -> None:
        self._tokenizer, self._vocabulary = tokenizer, vocabulary
        self.count = 0

    def read(self, sources: Sequence[Source]) -> Iterator[Tokens]:
        """The end-of-text token, if the tokenizer has one, separates documents that have text."""
        end = self._tokenizer.eos_token_id
        for source in sources:
            for document in source.documents():
                separator = [end] if self.count and end is not None else []
                for piece in document:
                    ids = self._tokenizer.encode(piece, add_special_tokens=False, verbose=False)
                    yield self._checked(separator + ids, source.file)
                    separator = []

    def _checked(self, ids: list[int], file: Path) -> Tokens:
        if self._vocabulary and max(ids, default=0) >= self._vocabulary:
            raise HyperPlanError(
                f"'{file}' has token {max(ids)}, but the model's vocabulary has {self._vocabulary}",
                "export with the model's own tokenizer, or with a larger vocab_size",
            )
        self.count += len(ids)
        return np.array(ids, dtype=np.int64)


def _write(blocks: Iterable[tuple[Tokens, Tokens]], inputs: TextInputs, file: Path) -> int:
    """Gives the number of rows. The header needs that, so each input is first gathered on disk.

    The safetensors library would want all of a tensor in memory.
    """
    with ExitStack() as stack:
        spools = {
            name: stack.enter_context(tempfile.TemporaryFile(dir=file.parent))
            for name in sorted(inputs.names)
        }
        rows = 0
        for ids, labels in blocks:
            block = {"input_ids": ids, "labels": labels, "attention_mask": np.ones_like(ids)}
            for name, spool in spools.items():
                spool.write(block[name].astype("<i8").tobytes())
            rows += len(ids)

        size = rows * inputs.length * 8
        entries = {
            name: {
                "dtype": "I64",
                "shape": [rows, inputs.length],
                "data_offsets": [index * size, (index + 1) * size],
            }
            for index, name in enumerate(spools)
        }
        header = json.dumps({"__metadata__": {"format": "pt"}, **entries}).encode()
        header += b" " * (-len(header) % 8)
        with file.open("wb") as stream:
            stream.write(len(header).to_bytes(8, "little") + header)
            for spool in spools.values():
                spool.seek(0)
                shutil.copyfileobj(spool, stream)
                spool.close()
        return rows
