"""What an export says about itself: its files, and the labels that its model expects."""

import hashlib
import json
from dataclasses import asdict, dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Self

from hyperplan.json_file import is_inside_name, read_json

MANIFEST_FILE = "hyperplan.json"


class Labels(StrEnum):
    """What a language model's `labels` hold, by the names that hp-tokenize takes."""

    SAME = "same"
    NEXT = "next"
    MASKED = "masked"
    CONTINUATION = "continuation"

    @property
    def meaning(self) -> str:
        return {
            Labels.SAME: "equal to input_ids, for a model that shifts them itself",
            Labels.NEXT: "each position's next token",
            Labels.MASKED: "the tokens that are masked in input_ids",
            Labels.CONTINUATION: "the text that follows input_ids",
        }[self]


@dataclass(frozen=True)
class Manifest:
    # The SHA-256 of each file, by its path within the folder.
    files: dict[str, str] = field(default_factory=dict)
    labels: Labels | None = None

    @classmethod
    def describe(cls, folder: Path, labels: Labels | None) -> Self:
        files = sorted(path for path in folder.rglob("*") if path.is_file())
        return cls({file.relative_to(folder).as_posix(): _digest(file) for file in files}, labels)

    @classmethod
    def read(cls, folder: Path) -> Self:
        """A missing or damaged manifest vouches for nothing."""
        try:
            entries = read_json(folder / MANIFEST_FILE)
            files = {name: sha for name, sha in entries["files"].items() if is_inside_name(name)}
            labels = entries["labels"]
            return cls(files, None if labels is None else Labels(labels))
        except (OSError, ValueError, KeyError, TypeError, AttributeError):
            return cls()

    def write(self, folder: Path) -> None:
        (folder / MANIFEST_FILE).write_text(json.dumps(asdict(self), indent=2) + "\n")

    def has_written(self, folder: Path, name: str) -> bool:
        """Whether the file is still just as the export wrote it."""
        file = folder.resolve() / name
        is_inside = file.resolve() == file and file.is_relative_to(folder.resolve())
        return is_inside and name in self.files and _digest(file) == self.files[name]


def _digest(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
