"""Runs clang-tidy in parallel, and skips the sources that it has passed before.

A source that passes leaves a receipt, named by a hash of all that the verdict depends on: the tool,
its configuration, the compile command, and the text of every file that the source includes. The
clone's folder is no part of the hash, so clones share their receipts.

Nearly all of the time goes into the headers of MLIR, ATen and GoogleTest. So a folder's sources
are checked together, as one translation unit. If their private names clash, they are checked again
one by one.
"""

import hashlib
import json
import os
import re
import subprocess
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cache
from itertools import batched
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / "build"
SETTINGS = ROOT / ".clang-tidy"
# The environment's g++ searches this folder by itself, so CMake may leave it out. Clang does not.
INCLUDE_FLAG = f"-isystem{sys.prefix}/include"
MOST_IN_A_BATCH = 16


@dataclass
class Unit:
    """A source file as the build compiles it."""

    source: Path
    command: str
    target: str
    # Empty if the source could not be scanned, in which case clang-tidy will say why.
    inputs: set[Path] = field(default_factory=set)


def build(*targets: str) -> None:
    result = subprocess.run(
        [ROOT / "dev", "build", *targets], stdout=subprocess.PIPE, text=True, check=False
    )
    if result.returncode:
        sys.exit(f"{result.stdout}error: clang-tidy needs the build's commands and generated files")


def load_units() -> dict[Path, Unit]:
    build("build.ninja")
    units = {}
    for entry in json.loads((BUILD / "compile_commands.json").read_text()):
        source = Path(entry["file"])
        target = re.findall(r"CMakeFiles/([^/]+)\.dir/", entry["output"])[0]
        units[source] = Unit(source, f"{entry['command']} {INCLUDE_FLAG}", target)
    return units


def write_database(units: list[Unit], folder: Path) -> Path:
    entries = [
        {"directory": str(BUILD), "file": str(unit.source), "command": unit.command}
        for unit in units
    ]
    database = folder / "compile_commands.json"
    database.write_text(json.dumps(entries))
    return database


def scan_inputs(units: list[Unit], database: Path, jobs: int) -> None:
    # CMake's name for what must exist before a target compiles: its generated headers.
    build(*{f"cmake_object_order_depends_target_{unit.target}" for unit in units})
    command = ["clang-scan-deps", f"-compilation-database={database}", "-format=experimental-full"]
    scan = subprocess.run([*command, "-j", str(jobs)], capture_output=True, check=False)
    by_source = {unit.source: unit for unit in units}
    for scanned in json.loads(scan.stdout)["translation-units"]:
        for job in scanned["commands"]:
            inputs = {Path(os.path.normpath(name)) for name in job["file-deps"]}
            by_source[Path(job["input-file"])].inputs = inputs


@cache
def digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def receipt_name(unit: Unit) -> str:
    tool = [Path(sys.prefix, "bin/clang-tidy"), Path(__file__).resolve(), SETTINGS]
    lines = [unit.command, *(f"{path} {digest(path)}" for path in [*tool, *unit.inputs])]
    portable = sorted(re.sub(rf"{re.escape(str(ROOT))}\b", "ROOT", line) for line in lines)
    return hashlib.sha256("\n".join(portable).encode()).hexdigest()


def flags_of(unit: Unit) -> str:
    return re.sub(r" -o \S+| -c \S+", "", unit.command)


def form_batches(units: list[Unit]) -> list[list[Unit]]:
    groups = defaultdict(list)
    for unit in sorted(units, key=lambda unit: unit.source):
        # Highway includes a source again for each instruction set. CUDA's have few headers.
        alone = unit.source.suffix == ".cu" or any(
            path.name == "foreach_target.h" for path in unit.inputs
        )
        groups[unit.source if alone else unit.source.parent, unit.target, flags_of(unit)].append(
            unit
        )
    return [list(batch) for group in groups.values() for batch in batched(group, MOST_IN_A_BATCH)]


def findings_in(batch: list[Unit]) -> str:
    with tempfile.TemporaryDirectory() as folder:
        source = batch[0].source
        if len(batch) > 1:
            # By this name, the static analyser knows to look into the included sources.
            source = Path(folder, "UnifiedSource.cpp")
            source.write_text("".join(f'#include "{unit.source}" // NOLINT\n' for unit in batch))
        write_database([Unit(source, f"{flags_of(batch[0])} -c {source}", "")], Path(folder))
        result = subprocess.run(
            ["clang-tidy", "--quiet", f"--config-file={SETTINGS}", f"-p={folder}", source],
            capture_output=True,
            text=True,
            check=False,
        )
    return f"{result.stdout}{result.stderr}\n" if result.returncode else ""


def check_batch(batch: list[Unit], receipts: dict[Path, Path]) -> bool:
    findings = findings_in(batch)
    clashes = re.findall(r".*\[clang-diagnostic-error\]", findings)
    if clashes and len(batch) > 1:
        print("note: this would be quicker without", *clashes, sep="\n  ", flush=True)
        verdicts = [check_batch([unit], receipts) for unit in batch]
        return all(verdicts)
    names = " ".join(unit.source.name for unit in batch)
    print(f"  {batch[0].source.parent.relative_to(ROOT)}: {names}\n{findings}", end="", flush=True)
    for unit in batch:
        if not findings and unit.inputs:
            receipts[unit.source].touch()
    return not findings


def cover(files: list[Path], units: list[Unit]) -> tuple[list[Unit], list[Path]]:
    """The units through which clang-tidy sees the files, and the files that no unit includes."""
    chosen = [unit for unit in units if unit.source in files]
    unreached = []
    for file in files:
        if any(file == unit.source or file in unit.inputs for unit in chosen):
            continue
        if includers := [unit for unit in units if file in unit.inputs]:
            chosen.append(min(includers, key=lambda unit: len(unit.inputs)))
        else:
            unreached.append(file)
    return chosen, unreached


def check(files: list[Path], receipts: Path, jobs: int) -> bool:
    known = load_units()
    only_sources = all(file in known for file in files)
    units = [known[file] for file in files] if only_sources else list(known.values())
    receipts.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(jobs) as pool:
        database = write_database(units, Path(folder))
        scan_inputs(units, database, jobs)
        units, unreached = cover(files, units)
        for file in unreached:
            print(f"{file.relative_to(ROOT)}: error: no CMake target compiles or includes it")
        names = {unit.source: receipts / receipt_name(unit) for unit in units}
        due = [unit for unit in units if not names[unit.source].exists()]
        print(f"clang-tidy: {len(due)} to check, {len(units) - len(due)} unchanged", flush=True)
        # The heaviest go first, so that no core waits long for the last one.
        batches = sorted(form_batches(due), key=lambda batch: -sum(len(u.inputs) for u in batch))
        verdicts = list(pool.map(lambda batch: check_batch(batch, names), batches))
    return all(verdicts) and not unreached
