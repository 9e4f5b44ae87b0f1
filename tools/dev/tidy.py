"""Runs clang-tidy in parallel, and skips the sources that it has passed before.

A source that passes leaves a receipt, named by a hash of all that the verdict depends on: the tool,
its configuration, the compile command, and the text of every file that the source includes. The
clone's folder is no part of the hash, so clones share their receipts.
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
    folders = [folder for folder in unit.source.parents if folder.is_relative_to(ROOT)]
    settings = [path for folder in folders if (path := folder / ".clang-tidy").exists()]
    tool = [Path(sys.prefix, "bin/clang-tidy"), Path(__file__).resolve()]
    lines = [unit.command, *(f"{path} {digest(path)}" for path in [*tool, *settings, *unit.inputs])]
    portable = sorted(re.sub(rf"{re.escape(str(ROOT))}\b", "ROOT", line) for line in lines)
    return hashlib.sha256("\n".join(portable).encode()).hexdigest()


def check_unit(unit: Unit, database: Path, receipt: Path) -> bool:
    result = subprocess.run(
        ["clang-tidy", "--quiet", f"-p={database.parent}", unit.source],
        capture_output=True,
        text=True,
        check=False,
    )
    findings = result.stdout + result.stderr if result.returncode else ""
    print(f"  {unit.source.relative_to(ROOT)}\n{findings}", end="", flush=True)
    if result.returncode == 0 and unit.inputs:
        receipt.touch()
    return result.returncode == 0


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
        # The heaviest go first, so that no core waits long for the last one.
        units.sort(key=lambda unit: -len(unit.inputs))
        due = [(unit, receipts / receipt_name(unit)) for unit in units]
        due = [(unit, receipt) for unit, receipt in due if not receipt.exists()]
        print(f"clang-tidy: {len(due)} to check, {len(units) - len(due)} unchanged", flush=True)
        verdicts = list(pool.map(lambda job: check_unit(job[0], database, job[1]), due))
    return all(verdicts) and not unreached
