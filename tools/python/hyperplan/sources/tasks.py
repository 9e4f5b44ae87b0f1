"""What a Hugging Face model is trained to do, which decides its head and its inputs."""

from enum import Enum
from typing import Any

import torch
from torch import Tensor
from transformers.models.auto import modeling_auto

from hyperplan.errors import HyperPlanError


class Task(Enum):
    """By the class that builds the model. A model that names no head gets the first that fits."""

    SEQUENCE_TO_SEQUENCE = "AutoModelForSeq2SeqLM"
    MASKED_LM = "AutoModelForMaskedLM"
    CAUSAL_LM = "AutoModelForCausalLM"
    IMAGE_CLASSIFICATION = "AutoModelForImageClassification"


_CLASS_NAMES: dict[Task, Any] = {
    Task.SEQUENCE_TO_SEQUENCE: modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    Task.MASKED_LM: modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    Task.CAUSAL_LM: modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    Task.IMAGE_CLASSIFICATION: modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,
}


def task_of(config: Any) -> Task:
    heads = {
        task: names[config.model_type]
        for task, names in _CLASS_NAMES.items()
        if config.model_type in names
    }
    [architecture, *_] = config.architectures or [""]
    for task, classes in heads.items():
        if architecture in ([classes] if isinstance(classes, str) else classes):
            return task
    if heads and (not architecture or architecture.endswith(("Model", "ForPreTraining"))):
        decodes = getattr(config, "is_decoder", False) and Task.CAUSAL_LM in heads
        return Task.CAUSAL_LM if decodes else next(iter(heads))
    raise HyperPlanError(
        f"{architecture or config.model_type} is neither a language model nor an image classifier, "
        "so its inputs are not known",
        "write a function that returns (model, batch), and export it as file.py:function",
    )


def predicts_masked_tokens(model: Any) -> bool:
    head = _CLASS_NAMES[Task.MASKED_LM].get(model.config.model_type)
    # XLM has one class for both tasks.
    is_causal = getattr(model.config, "causal", False)
    return not is_causal and any(base.__name__ == head for base in type(model).__mro__)


def example_batch(
    task: Task, config: Any, rows: int | None, length: int | None
) -> dict[str, Tensor]:
    """Tracing reads only shapes and dtypes, so the tensors are on the meta device."""

    def tensor(*shape: int, dtype: torch.dtype = torch.int64) -> Tensor:
        return torch.empty(shape, dtype=dtype, device="meta")

    if rows is None:
        raise HyperPlanError("the global batch has no size", "give --batch N")
    if task is Task.IMAGE_CLASSIFICATION:
        if length is not None:
            raise HyperPlanError("an image classifier has no sequence length", "drop --seq-len")
        return {
            "pixel_values": tensor(rows, *_image_shape(config), dtype=torch.float32),
            "labels": tensor(rows),
        }
    if length is None:
        raise HyperPlanError("the samples have no length", "give --seq-len N")
    text = config.get_text_config()
    limit = getattr(text, "max_position_embeddings", None)
    # Rotary positions are computed, and go on past the limit. Learned ones are rows of a table.
    if limit and 0 < limit < length and not getattr(text, "rope_parameters", None):
        raise HyperPlanError(
            f"--seq-len is {length}, but the model has only {limit} positions",
            f"give --seq-len {limit} or less",
        )
    return {"input_ids": tensor(rows, length), "labels": tensor(rows, length)}


def _image_shape(config: Any) -> tuple[int, ...]:
    size = getattr(config, "image_size", None)
    if size is None:
        raise HyperPlanError(
            f"the config of this {config.model_type} has no image_size",
            "write a function that returns (model, batch), and export it as file.py:function",
        )
    return getattr(config, "num_channels", 3), *((size, size) if isinstance(size, int) else size)
