"""Reads from an export which tensors its training data must hold."""

import re
from dataclasses import dataclass
from pathlib import Path

from hyperplan.errors import HyperPlanError
from hyperplan.manifest import Labels, Manifest

_INPUT = re.compile(r'= hp\.input "([^"]*)" : tensor<([^>]*)>')
_TOKENS = re.compile(r"(\d+)x(\d+)xi64")
_NEEDED, _OPTIONAL = {"input_ids", "labels"}, {"attention_mask"}


@dataclass(frozen=True)
class TextInputs:
    names: list[str]
    batch: int
    length: int
    labels: Labels


def read_inputs(folder: Path, length: int | None, labels: Labels | None) -> TextInputs:
    """`length` and `labels` are what the user asks for, if anything."""
    try:
        with (folder / "model.mlir").open(encoding="utf-8", errors="replace") as lines:
            types = {found[1]: found[2] for line in lines if (found := _INPUT.search(line))}
    except OSError as error:
        raise HyperPlanError(
            f"cannot read '{folder / 'model.mlir'}': {error.strerror}",
            "give the folder that hp-export has written, and then the text files",
        ) from error
    shape = _TOKENS.fullmatch(types.get("input_ids", ""))
    if not shape or set(types) - _OPTIONAL != _NEEDED or len(set(types.values())) > 1:
        found_inputs = ", ".join(f"{name} ({type_})" for name, type_ in types.items()) or "nothing"
        raise HyperPlanError(
            f"the model in '{folder}' takes {found_inputs}, but text gives only input_ids, labels "
            "and attention_mask, as int64 of one shape",
            "write its data with safetensors.torch.save_file, one tensor for each input",
        )
    batch, exported = int(shape[1]), int(shape[2])
    if length not in (None, exported):
        raise HyperPlanError(
            f"--seq-len is {length}, but the model in '{folder}' was exported for {exported}",
            f"drop --seq-len, or export again with --seq-len {length}",
        )
    labels = labels or Manifest.read(folder).labels
    if labels is None:
        raise HyperPlanError(
            f"the export in '{folder}' does not show which labels its model expects",
            "give --labels " + ", or ".join(f"{kind} ({kind.meaning})" for kind in Labels),
        )
    return TextInputs(list(types), batch, exported, labels)
