"""hp-tokenize."""

import argparse
from pathlib import Path

from hyperplan.commands.command import Parser, positive, run
from hyperplan.errors import HyperPlanError
from hyperplan.manifest import MANIFEST_FILE, Labels
from hyperplan.text.inputs import read_inputs
from hyperplan.text.reader import Source

_DESCRIPTION = """\
Turns UTF-8 text or JSON Lines into training data for an exported language model, with its
tokenizer: one tensor for each of the model's inputs, with a sample in each row."""

_EXAMPLES = """\
  hp-tokenize gpt2 book.txt notes.txt --seq-len 128 -o data.safetensors
  hp-tokenize gpt2 pages.jsonl --field content -o data.safetensors"""


def main(argv: list[str], version: str) -> int:
    parser = Parser("hp-tokenize", version, _DESCRIPTION, _EXAMPLES)
    add = parser.add_argument
    add("folder", metavar="DIR", type=Path, help="the folder that hp-export has written")
    add("files", metavar="TEXT", type=Path, nargs="+", help="text files, taken in order")
    add(
        "--format",
        choices=["text", "jsonl"],
        help="default: jsonl with --field, or for files named .jsonl, .ndjson or .json",
    )
    add("--field", metavar="NAME", help="the text's field in JSON Lines; default: text")
    add("--seq-len", metavar="N", type=positive, help="tokens in a row; default: the export's")
    meanings = "; ".join(f"{kind}: {kind.meaning}" for kind in Labels)
    choices = [kind.value for kind in Labels]
    add("--labels", choices=choices, help=f"{meanings}; default: what the export has found")
    add("-o", "--output", metavar="FILE", type=Path, required=True, help="the file to write")
    return run(parser, _tokenize, argv)


def _tokenize(options: argparse.Namespace) -> str:
    inputs = read_inputs(options.folder, options.seq_len, options.labels and Labels(options.labels))
    output: Path = options.output
    if output.is_dir():
        raise HyperPlanError(f"'{output}' is a folder", f"give -o {output / 'data.safetensors'}")
    precious = [*options.files, options.folder / MANIFEST_FILE]
    precious += [*options.folder.glob("model[.-]*"), *options.folder.glob("*.mlir")]
    if output.resolve() in [file.resolve() for file in precious]:
        raise HyperPlanError(f"the data would overwrite '{output}'", "give -o another name")

    from hyperplan.text.dataset import write_dataset

    sources = [Source.of(file, options.format, options.field) for file in options.files]
    rows = write_dataset(options.folder, inputs, sources, output)
    return (
        f"wrote {output}: {rows:,} rows of {inputs.length} tokens, "
        f"which is {rows // inputs.batch:,} batches of {inputs.batch}\n"
        f"labels: {inputs.labels} ({inputs.labels.meaning}); --labels changes that"
    )
