"""JSON files that list other files, and may be corrupt."""

import json
from pathlib import Path, PurePath
from typing import Any

_MOST_MIB = 64


def read_json(file: Path) -> Any:
    """Raises OSError, or ValueError with a clause about the file."""
    if not file.is_file():
        raise ValueError("it is not a regular file")
    if (size := file.stat().st_size) > _MOST_MIB << 20:
        raise ValueError(f"it has {size} bytes, and the limit is {_MOST_MIB} MiB")
    try:
        return json.loads(file.read_bytes())
    except RecursionError:
        raise ValueError("it nests too deeply") from None
    except ValueError as error:
        raise ValueError(f"it is not JSON: {error}") from error


def is_inside_name(name: str) -> bool:
    """Whether a path within a folder stays there."""
    path = PurePath(name)
    return bool(path.parts) and not (path.is_absolute() or ".." in path.parts or "\0" in name)
