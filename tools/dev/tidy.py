"""Runs clang-tidy in parallel, and skips the sources that it has passed before.

A source that passes leaves a receipt, named by a hash of all that the verdict depends on: the tool,
its configuration, the compile command, and the text of every file that the source includes. The
clone's folder is no part of the hash, so clones share their receipts.

A source is what the build compiles, so mostly a whole folder: see cmake/FolderUnits.cmake.
"""

import hashlib
import json
import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / "build"
SETTINGS = ROOT / ".clang-tidy"
# The environment's g++ searches this folder by itself, so CMake may leave it out. Clang does not.
INCLUDE_FLAG = f"-isystem{sys.prefix}/include"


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


def load_units() -> list[Unit]:
    build("build.ninja")
    units = {}
    for entry in json.loads((BUILD / "compile_commands.json").read_text()):
        source = Path(entry["file"])
        target = re.findall(r"CMakeFiles/([^/]+)\.dir/", entry["output"])[0]
        units[source] = Unit(source, f"{entry['command']} {INCLUDE_FLAG}", target)
    return list(units.values())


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


def check_unit(unit: Unit, database: Path, receipt: Path) -> bool:
    command = ["clang-tidy", "--quiet", f"--config-file={SETTINGS}", f"-p={database.parent}"]
    result = subprocess.run([*command, unit.source], capture_output=True, text=True, check=False)
    own = [path for path in unit.inputs or [unit.source] if path.suffix in {".cpp", ".cu"}]
    names = " ".join(sorted(os.path.relpath(path, ROOT) for path in own))
    findings = f"{result.stdout}{result.stderr}\n" if result.returncode else ""
    print(f"  {names}\n{findings}", end="", flush=True)
    if not findings and unit.inputs:
        receipt.touch()
    return not findings


def cover(files: list[Path], units: list[Unit]) -> tuple[list[Unit], list[Path]]:
    """The units through which clang-tidy sees the files, and the files that no unit includes."""
    # One that could not be scanned may hold any of them, and clang-tidy will say what is wrong.
    chosen = [unit for unit in units if not unit.inputs]
    unreached = []
    # Headers come last, as most are in the units that the sources bring.
    for file in sorted(files, key=lambda file: file.suffix == ".h"):
        if any(file in unit.inputs for unit in chosen):
            continue
        if includers := [unit for unit in units if file in unit.inputs]:
            chosen.append(min(includers, key=lambda unit: len(unit.inputs)))
        else:
            unreached.append(file)
    return chosen, unreached


def check(files: list[Path], receipts: Path, jobs: int) -> bool:
    units = load_units()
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
        due.sort(key=lambda unit: -len(unit.inputs))
        verdicts = list(pool.map(lambda unit: check_unit(unit, database, names[unit.source]), due))
    return all(verdicts) and not unreached
