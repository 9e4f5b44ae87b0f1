"""Output that appears whole or not at all."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from safetensors import SafetensorError

from hyperplan.errors import HyperPlanError


@contextmanager
def staged_folder(folder: Path) -> Iterator[Path]:
    """Gives a scratch folder. If the block succeeds, its files move into `folder`."""
    created = [path for path in (folder, *folder.parents) if not os.path.lexists(path)]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".staging-", dir=folder) as name:
            staging = Path(name)
            yield staging
            # Some writers make their files private. The user's umask should decide that.
            (probe := staging / ".mode").touch()
            mode = probe.stat().st_mode
            probe.unlink()
            for file in sorted(path for path in staging.rglob("*") if path.is_file()):
                target = folder / file.relative_to(staging)
                target.parent.mkdir(parents=True, exist_ok=True)
                file.chmod(mode)
                file.replace(target)
        created.clear()
    except (OSError, SafetensorError) as error:
        reason = "it is a file" if folder.is_file() else getattr(error, "strerror", None) or error
        raise HyperPlanError(
            f"cannot write to the folder '{folder}': {reason}",
            "choose another output path, or check this one's permissions and free space",
        ) from error
    finally:
        for path in created:
            with suppress(OSError):
                path.rmdir()
