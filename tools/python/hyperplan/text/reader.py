"""Reads UTF-8 text of any size in pieces that can be tokenized one by one."""

import codecs
import io
import re
from collections.abc import Iterator
from pathlib import Path

from hyperplan.errors import HyperPlanError

# Tokenizers start a new token at a lone space before a word, so a cut there changes no token.
_UP_TO_LAST_WORD = re.compile(r".*\S(?= \w)", re.DOTALL)


def read_pieces(file: Path, block_bytes: int = 1 << 18) -> Iterator[str]:
    """The file's text without a byte-order mark, and with every line ending as a newline."""
    held = ""
    for block in _decode(file, block_bytes):
        held += block
        if match := _UP_TO_LAST_WORD.match(held):
            cut = match.end()
        elif len(held) > 4 * block_bytes:  # A script without spaces.
            cut = held.rfind("\n") + 1 or len(held)
        else:
            continue
        yield held[:cut]
        held = held[cut:]
    if held:
        yield held


def _decode(file: Path, block_bytes: int) -> Iterator[str]:
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder("utf-8")(), translate=True)
    line, at_start = 1, True
    try:
        with file.open("rb") as stream:
            while block := stream.read(block_bytes):
                text = decoder.decode(block)
                yield text.removeprefix("\ufeff") if at_start else text
                line, at_start = line + block.count(b"\n"), at_start and not text
            yield decoder.decode(b"", final=True)
    except OSError as error:
        raise HyperPlanError(
            f"cannot read '{file}': {error.strerror}", "give the paths of UTF-8 text files"
        ) from error
    except UnicodeDecodeError as error:
        line += error.object[: error.start].count(b"\n")
        byte = error.object[error.start]
        raise HyperPlanError(
            f"line {line} of '{file}' is not UTF-8: it has the byte 0x{byte:02X}",
            "convert the file, for example with iconv -t UTF-8",
        ) from error
