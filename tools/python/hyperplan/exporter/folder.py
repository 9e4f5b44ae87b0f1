"""Writes an export's folder: the IR, the weights, and a transformers model's config."""

import copy
import os
import sys
import warnings
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from hyperplan.errors import HyperPlanError
from hyperplan.exporter.labels import expected_labels
from hyperplan.exporter.members import members
from hyperplan.exporter.printer import print_module
from hyperplan.exporter.reloading import misread_names
from hyperplan.exporter.trace import trace_step
from hyperplan.initial.file import RECIPES_FILE, write_recipes
from hyperplan.initial.observer import Observer
from hyperplan.manifest import Manifest
from hyperplan.staging import staged_folder

IR_FILE, WEIGHTS_FILE = "model.mlir", "model.safetensors"
# The other tools take these for the model's, whoever has written them.
_READ_BY_NAME = (
    WEIGHTS_FILE,
    f"{WEIGHTS_FILE}.index.json",
    RECIPES_FILE,
    "config.json",
    "tokenizer.json",
)


def export(
    module: nn.Module,
    batch: Mapping[str, Tensor],
    folder: str | os.PathLike[str],
    *,
    weights: bool = True,
    tokenizer: Any = None,
    initialisation: Observer | None = None,
) -> Path:
    """Traces one training step of `module`, writes it to `folder`, and returns the IR's path.

    `batch` is one global batch with samples along dimension 0; only its shapes and dtypes matter.
    `module(**batch)` must return the loss, or an object with `.loss`. The module is traced in the
    mode that it is in, and is left unchanged. With `weights=False` none are written, and the
    parameters may be on the meta device. A transformers `tokenizer` is saved along with the model.
    `initialisation` is what `parameters_on_meta` gave while the module was built; with it, hp-run
    can draw random weights.

    Raises HyperPlanError, and writes nothing, if the model cannot be exported.
    """
    graph, folder = trace_step(module, batch), Path(folder)
    text, earlier = print_module(graph), Manifest.read(folder)
    with staged_folder(folder) as staging:
        (staging / IR_FILE).write_text(text, encoding="ascii")
        if weights:
            save_file(_state(module), staging / WEIGHTS_FILE, metadata={"format": "pt"})
        refused = write_recipes(module, initialisation, staging) if initialisation else {}
        _save_config(module, staging)
        if tokenizer is not None:
            tokenizer.save_pretrained(staging)
        manifest = Manifest.describe(staging, expected_labels(module, graph))
        manifest.write(staging)
    _remove_leftovers(folder, earlier, manifest)
    if refused:
        (name, cause), *others = refused.items()
        more = f" and {len(others)} more" if others else ""
        warnings.warn(
            f"hp-run --random-weights will not be able to draw '{name}'{more}: {cause}",
            stacklevel=1,
        )
    return folder / IR_FILE


def _remove_leftovers(folder: Path, earlier: Manifest, current: Manifest) -> None:
    """An earlier export's weights, config or tokenizer would pass for this model's."""
    kept = []
    for name in sorted({*earlier.files, *_READ_BY_NAME} - current.files.keys()):
        with suppress(OSError):
            if earlier.has_written(folder, name):
                (folder / name).unlink()
        if (folder / name).exists():
            kept.append(name)
    if kept:
        warnings.warn(
            f"'{folder}' also holds {', '.join(kept)}, which this export has not written; "
            "remove what belongs to another model",
            stacklevel=1,
        )


def _state(module: nn.Module) -> dict[str, Tensor]:
    """Each tensor of the state dict once, under its first name."""
    state: dict[str, Tensor] = {}
    storages: set[int] = set()
    parameters, buffers = members(module)
    for member in parameters + buffers:
        if not member.saved_names:
            continue
        name = member.saved_names[0]
        if member.tensor.is_meta:
            raise HyperPlanError(
                f"'{name}' is on the meta device, so it has no values to write",
                "export with --no-weights, or weights=False in Python",
            )
        tensor = member.tensor.detach().cpu()
        storage = tensor.untyped_storage().data_ptr()
        # safetensors refuses tensors that share memory, or whose elements are not in order.
        if storage in storages or not tensor.is_contiguous():
            tensor = tensor.clone(memory_format=torch.contiguous_format)
        storages.add(storage)
        state[name] = tensor
    return state


def _save_config(module: nn.Module, folder: Path) -> None:
    """Writes what `from_pretrained` needs beside the weights."""
    # A model cannot come from transformers unless that is loaded, and loading it takes seconds.
    modeling = sys.modules.get("transformers.modeling_utils")
    if modeling is None or not isinstance(module, modeling.PreTrainedModel):
        return
    if misread := misread_names(module):
        warnings.warn(
            f"from_pretrained takes '{misread[0]}' for a name of the hub's, and will misread it in "
            "this folder and in those of --save; read them with load_state_dict instead",
            stacklevel=1,
        )
    config = copy.deepcopy(module.config)
    config.architectures, config.dtype = [type(module).__name__], module.dtype
    config.save_pretrained(folder)
    if (generation := getattr(module, "generation_config", None)) is not None:
        generation.to_json_file(folder / "generation_config.json")
