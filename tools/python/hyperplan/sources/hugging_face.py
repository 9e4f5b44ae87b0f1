"""The source that is a Hugging Face name or folder. Code that comes with a model is never run."""

import difflib
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from hyperplan.errors import HyperPlanError, summarize
from hyperplan.json_file import is_inside_name, read_json
from hyperplan.sources.tasks import Task

_TOKENIZER_FILES = ("tokenizer.json", "vocab.json", "vocab.txt", "tokenizer.model", "spiece.model")


@contextmanager
def _refusing(cause: str, remedy: str) -> Iterator[None]:
    """transformers reports bad files and settings through exceptions of every type."""
    try:
        yield
    except HyperPlanError:
        raise
    except Exception as error:
        raise HyperPlanError(f"{cause}: {summarize(error)}", remedy) from error


def load_config(source: str, settings: Mapping[str, object]) -> Any:
    """`settings` replace entries of the config; a key such as `text_config.x` reaches inside."""
    _check_path(source)
    with _refusing(
        f"cannot load a config from '{source}'",
        "give a Hugging Face name that you can reach, a folder with a config.json, "
        "or file.py:function",
    ):
        config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
        if not settings:
            return config
        # Start again from the file, so that what the class derives follows the settings.
        entries, _ = transformers.PreTrainedConfig.get_config_dict(source)
    for key, value in settings.items():
        _apply_setting(config, entries, key.split("."), value)
    with _refusing(f"the config of '{source}' rejects {', '.join(settings)}", "correct the --set"):
        return type(config).from_dict(entries, name_or_path=source)


def _check_path(source: str) -> None:
    path = Path(source)
    if path.is_dir():
        if not (path / "config.json").is_file():
            raise HyperPlanError(
                f"the folder '{source}' has no config.json",
                "give a folder that save_pretrained has written, or file.py:function",
            )
    elif path.exists() or source.startswith((".", "/", "~")) or len(path.parts) > 2:
        raise HyperPlanError(
            f"there is no folder '{source}'",
            "give a Hugging Face name or folder, or file.py:function",
        )


def _apply_setting(config: Any, entries: dict[str, Any], path: list[str], value: object) -> None:
    key = config.attribute_map.get(path[0], path[0])
    if key in ("dtype", "torch_dtype") and value != "float32":
        raise HyperPlanError(
            f"--set {key}={value} has no effect: a Hugging Face model is exported in float32",
            "drop it, and choose the precision with hp-opt --param-dtype",
        )
    known = {*config.to_dict(), *entries, "attn_implementation", "num_labels"}
    if key not in known:
        close = difflib.get_close_matches(key, sorted(known | set(config.attribute_map)))
        raise HyperPlanError(
            f"the config of {config.model_type} has no key '{path[0]}'",
            f"did you mean {' or '.join(close)}?" if close else "its config.json lists the keys",
        )
    if len(path) > 1:
        inner = getattr(config, key, None)
        if not isinstance(inner, transformers.PreTrainedConfig):
            raise HyperPlanError(
                f"'{key}' is not a nested config", f"set all of it, with --set {key}=JSON"
            )
        _apply_setting(inner, entries.setdefault(key, inner.to_dict()), path[1:], value)
        return
    entries[key] = value
    if key == "num_labels":
        entries.pop("id2label", None)
        entries.pop("label2id", None)


def load_model(source: str, config: Any, task: Task, pretrained: bool) -> nn.Module:
    """In float32 and in training mode."""
    if not pretrained:
        return _build(source, config, task).train()
    _check_index(Path(source))
    try:
        with _refusing(
            f"cannot load the weights of '{source}'",
            "give --random-weights to train from scratch, or --no-weights for the config alone",
        ):
            model, report = getattr(transformers, task.value).from_pretrained(
                source,
                config=config,
                dtype=torch.float32,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
            )
    except HyperPlanError:
        # Loading builds the model too. If that is what fails, the weights are not to blame.
        with torch.device("meta"):
            _build(source, config, task)
        raise
    if mismatched := sorted(report["mismatched_keys"]):
        name, stored, wanted = mismatched[0]
        raise HyperPlanError(
            f"'{name}' has shape {list(stored)} in '{source}', but the config needs {list(wanted)}",
            "drop the --set that changes sizes, or give --random-weights",
        )
    if missing := sorted(report["missing_keys"]):
        warnings.warn(
            f"'{source}' lacks {len(missing)} tensors, such as '{missing[0]}'; "
            "they keep their initial values",
            stacklevel=1,
        )
    loaded: nn.Module = model.train()
    return loaded


def _check_index(folder: Path) -> None:
    """transformers would open any path that an index names."""
    index = folder / "model.safetensors.index.json"
    if not index.exists() or (folder / "model.safetensors").exists():
        return
    try:
        entries = read_json(index)
        files = entries.get("weight_map") if isinstance(entries, dict) else None
        if not isinstance(files, dict) or not files:
            raise ValueError('it has no "weight_map" of tensors to files')
        for tensor, file in files.items():
            if not isinstance(file, str) or not is_inside_name(file):
                raise ValueError(f"it places '{tensor}' in {file!r}, outside its own folder")
    except (OSError, ValueError) as error:
        raise HyperPlanError(
            f"'{index}' is not a valid index: {error}", "copy or save the weights again"
        ) from error


def _build(source: str, config: Any, task: Task) -> nn.Module:
    builder = getattr(transformers, task.value)
    with _refusing(f"cannot build '{source}'", "check its config.json, and each --set"):
        model: nn.Module = builder.from_config(config, dtype=torch.float32)
    return model


def load_tokenizer(source: str) -> Any:
    """None if there is none: from a config alone, AutoTokenizer would make up an empty one."""
    if not any(_has_file(source, name) for name in _TOKENIZER_FILES):
        return None
    with _refusing(f"cannot load the tokenizer of '{source}'", "check its tokenizer files"):
        return transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False)


def _has_file(source: str, name: str) -> bool:
    if Path(source).is_dir():
        return (Path(source) / name).is_file()
    try:
        return transformers.utils.hub.cached_file(source, name) is not None
    except (OSError, ValueError):
        return False
