"""Reads UTF-8 text of any size in pieces that can be tokenized one by one.

A byte-order mark is dropped, and every line ending becomes a newline.
"""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Self, TextIO

from hyperplan.errors import HyperPlanError

_BLOCK = 1 << 18
_LONGEST_LINE = 1 << 26
# Tokenizers start a new token at a lone space before a word, so a cut there changes no token.
_UP_TO_LAST_WORD = re.compile(r".*\S(?= \w)", re.DOTALL)
# Decoding turns a byte that is not UTF-8 into a surrogate. UTF-16 shows by its zero bytes.
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")
_SURROGATE = re.compile("[\ud800-\udfff]")
_ONE_OBJECT = "give one JSON object on each line, or --format text"


@dataclass(frozen=True)
class Source:
    file: Path
    # Of JSON Lines. None for plain text, which is one document.
    field: str | None

    @classmethod
    def of(cls, file: Path, format_: str | None, field: str | None) -> Self:
        """`format_` and `field` are what the user asks for, if anything."""
        seems_json = field is not None or file.suffix.lower() in (".jsonl", ".ndjson", ".json")
        is_json = format_ == "jsonl" if format_ else seems_json
        return cls(file, (field or "text") if is_json else None)

    def documents(self) -> Iterable[Iterator[str]]:
        return read_records(self.file, self.field) if self.field else [read_pieces(self.file)]


def read_pieces(file: Path, block: int = _BLOCK) -> Iterator[str]:
    """A file of plain text, in pieces of about `block` characters."""

    def blocks(stream: TextIO) -> Iterator[str]:
        line = 1
        while text := stream.read(block):
            _check_text(text, line, file)
            line += text.count("\n")
            yield text

    with _opened(file) as stream:
        yield from _cut(blocks(stream), block)


def read_records(file: Path, field: str) -> Iterator[Iterator[str]]:
    """The pieces of each document of a JSON Lines file. One line at a time is in memory."""
    with _opened(file) as stream:
        lines = iter(partial(stream.readline, _LONGEST_LINE + 1), "")
        for number, line in enumerate(lines, 1):
            _check_text(line, number, file)
            where = f"line {number} of '{file}'"
            if len(line) > _LONGEST_LINE:
                raise HyperPlanError(f"{where} has over {_LONGEST_LINE:,} characters", _ONE_OBJECT)
            # Files that were joined with cat keep their byte-order marks.
            if (record := line.removeprefix("\ufeff").rstrip()) != "":
                text = _text_in(record, field, where)
                yield _cut((text[at : at + _BLOCK] for at in range(0, len(text), _BLOCK)), _BLOCK)


def _text_in(line: str, field: str, where: str) -> str:
    try:
        record = json.loads(line)
    except json.JSONDecodeError as error:
        cause = f"{where} is not JSON at column {error.colno}: {error.msg.removesuffix(' at')}"
        raise HyperPlanError(cause, _ONE_OBJECT) from error
    except (RecursionError, ValueError) as error:
        cause = f"{where} nests too deeply, or has a number of too many digits"
        raise HyperPlanError(cause, "remove that line") from error
    if not isinstance(record, dict):
        raise HyperPlanError(f"{where} is JSON, but no object", _ONE_OBJECT)
    if field not in record:
        fields = ", ".join(map(repr, list(record)[:8])) or "none"
        raise HyperPlanError(
            f"{where} has no field '{field}'; it has {fields}", "name the text's field with --field"
        )
    text = record[field]
    if not isinstance(text, str):
        raise HyperPlanError(
            f"'{field}' in {where} is {json.dumps(text)[:40]}, which is no string",
            "correct that line, or name another field with --field",
        )
    if half := _SURROGATE.search(text):
        raise HyperPlanError(
            f"{where} has \\u{ord(half[0]):x}, which is half of a character",
            "correct or remove that line",
        )
    return text


@contextmanager
def _opened(file: Path) -> Iterator[TextIO]:
    try:
        with file.open(encoding="utf-8-sig", errors="surrogateescape") as stream:
            yield stream
    except OSError as error:
        raise HyperPlanError(
            f"cannot read '{file}': {error.strerror}", "give the paths of UTF-8 text files"
        ) from error


def _check_text(text: str, first_line: int, file: Path) -> None:
    if found := _NOT_TEXT.search(text):
        line = first_line + text.count("\n", 0, found.start())
        byte = ord(found[0]) & 255
        raise HyperPlanError(
            f"line {line} of '{file}' is not UTF-8 text: it has the byte 0x{byte:02X}",
            "unpack the file, or convert it, for example with iconv -f UTF-16 -t UTF-8",
        )


def _cut(blocks: Iterable[str], size: int) -> Iterator[str]:
    held = ""
    for block in blocks:
        held += block
        if len(held) < size:
            continue
        if match := _UP_TO_LAST_WORD.match(held):
            cut = match.end()
        elif len(held) > 4 * size:  # A script without spaces.
            cut = held.rfind("\n") + 1 or len(held)
        else:
            continue
        yield held[:cut]
        held = held[cut:]
    if held:
        yield held
