"""hp-export."""

import argparse
import json
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from hyperplan.commands.command import Parser, positive, run
from hyperplan.errors import HyperPlanError
from hyperplan.manifest import Manifest

_DESCRIPTION = """\
Traces one training step of a PyTorch model, forward and backward, into DIR/model.mlir, and writes
its weights, config and tokenizer beside that. One export serves every mesh."""

_EXAMPLES = """\
  hp-export openai-community/gpt2 --batch 8 --seq-len 128 --set attn_pdrop=0 -o gpt2
  hp-export model.py:build -o out     # build() returns (module, one global batch)"""


def main(argv: list[str], version: str) -> int:
    parser = Parser("hp-export", version, _DESCRIPTION, _EXAMPLES)
    add = parser.add_argument
    add("source", metavar="SOURCE", help="file.py:function, or a Hugging Face name or folder")
    add("-o", "--output", metavar="DIR", type=Path, required=True, help="the folder to write")
    add("--tokenizer", metavar="NAME", help="a Hugging Face name or folder to take it from")
    add("--eval", action="store_true", help="also write DIR/eval.mlir, for the loss of a data set")
    weights = parser.add_mutually_exclusive_group().add_argument
    weights("--no-weights", action="store_true", help="write only how to initialise the weights")
    weights("--random-weights", action="store_true", help="initialise a Hugging Face model afresh")
    add = parser.add_argument_group("Hugging Face models").add_argument
    add("--batch", metavar="N", type=positive, help="samples in a global batch")
    add("--seq-len", metavar="N", type=positive, help="tokens in a sample")
    add(
        "--set",
        metavar="KEY=VALUE",
        type=_setting,
        action="append",
        default=[],
        dest="settings",
        help="changes the config; VALUE is JSON or plain text; repeatable",
    )
    return run(parser, _export, argv)


def _setting(text: str) -> tuple[str, object]:
    key, equals, value = (part.strip() for part in text.partition("="))
    if not (key and equals):
        raise argparse.ArgumentTypeError(f"'{text}' is not KEY=VALUE")
    try:
        return key, json.loads({"True": "true", "False": "false", "None": "null"}.get(value, value))
    except ValueError:
        return key, value


def _export(options: argparse.Namespace) -> str:
    source: str = options.source
    is_function = not Path(source).is_dir() and (":" in source or source.endswith(".py"))
    _check_options(options, is_function)

    import torch

    from hyperplan.exporter.evaluation import evaluation_ir, write_evaluation
    from hyperplan.exporter.folder import export
    from hyperplan.sources.weightless import parameters_on_meta

    torch.manual_seed(0)  # The same command then writes the same initial weights.
    with parameters_on_meta() if options.no_weights else nullcontext() as initialisation:
        module, batch = _from_function(source) if is_function else _from_hub(options)
    tokenizer = _tokenizer(options.tokenizer, module)
    evaluation = evaluation_ir(module, batch) if options.eval else None
    path = export(
        module,
        batch,
        options.output,
        weights=not options.no_weights,
        tokenizer=tokenizer,
        initialisation=initialisation,
    )
    written = f"{path} and {write_evaluation(evaluation, path.parent)}" if evaluation else path
    sizes = [(parameter.numel(), parameter.requires_grad) for parameter in module.parameters()]
    inputs = ", ".join(f"{name} {list(tensor.shape)}" for name, tensor in batch.items())
    labels = Manifest.read(options.output).labels
    return (
        f"wrote {written}: {sum(size for size, _ in sizes):,} parameters "
        f"({sum(size for size, trained in sizes if trained):,} trainable); inputs {inputs}"
    ) + (f"\nlabels: {labels} ({labels.meaning})" if labels else "")


def _check_options(options: argparse.Namespace, is_function: bool) -> None:
    if is_function:
        for flag, given in (
            ("--batch", options.batch),
            ("--seq-len", options.seq_len),
            ("--set", options.settings),
            ("--random-weights", options.random_weights),
        ):
            if given:
                raise HyperPlanError(
                    f"{flag} is for Hugging Face models, and '{options.source}' is a function",
                    f"drop {flag}: the function decides the model and the batch",
                )
    elif options.output.resolve() == Path(options.source).resolve() and options.output.is_dir():
        raise HyperPlanError(
            f"the export would overwrite its own source, '{options.source}'",
            "give -o another folder",
        )


def _from_function(source: str) -> tuple[Any, Any]:
    from hyperplan.sources.function import call_function

    file, _, name = source.rpartition(":") if ":" in source else (source, "", "")
    return call_function(Path(file), name)


def _from_hub(options: argparse.Namespace) -> tuple[Any, Any]:
    from hyperplan.sources import hugging_face, tasks

    config = hugging_face.load_config(options.source, dict(options.settings))
    task = tasks.task_of(config)
    batch = tasks.example_batch(task, config, options.batch, options.seq_len)
    pretrained = not (options.no_weights or options.random_weights)
    return hugging_face.load_model(options.source, config, task, pretrained), batch


def _tokenizer(name: str | None, module: object) -> Any:
    """The one that the user names, or else the one that came with a transformers model."""
    origin = getattr(module, "name_or_path", None)
    if not (name or origin):
        return None
    from hyperplan.sources.hugging_face import load_tokenizer

    tokenizer = load_tokenizer(name or str(origin))
    if name and tokenizer is None:
        raise HyperPlanError(
            f"there is no tokenizer at '{name}'",
            "give --tokenizer a Hugging Face name, or a folder with a tokenizer.json",
        )
    return tokenizer
