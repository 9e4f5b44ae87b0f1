"""Steers the emulated GPUs, and reads their logs. See test/emulator/README.md."""

import shutil
from itertools import groupby

from run_harness import Runner

CUDA = "--target cuda"


class Gpus:
    def __init__(self, plain_program, logs, monkeypatch):
        self.plain_program, self.folder, self.monkeypatch = plain_program, logs, monkeypatch

    def set(self, **settings):
        for name, value in settings.items():
            self.monkeypatch.setenv(f"HP_EMULATED_{name.upper()}", str(value))

    def start_logs(self):
        shutil.rmtree(self.folder, ignore_errors=True)
        self.folder.mkdir()
        self.set(log=self.folder)

    def logs(self):
        """The lines of each process that has used a GPU."""
        return [path.read_text().splitlines() for path in self.folder.iterdir()]


def runner_of(subject, flags, folder):
    """Its plan is called "plan"."""
    subject.compile(flags)
    return Runner(subject.folder, subject.data, {"plan": subject.plan}, folder)


def computes(line):
    return line.startswith("op ") and line not in ("op aten::copy_", "op aten::_local_scalar_dense")


def stretches(log):
    """Cuts a log wherever the host waits. Gives each stretch's ops, and the waits after it."""
    lines = [line for line in log if computes(line) or line.startswith("sync ")]
    runs = [list(run) for _, run in groupby(lines, computes)]
    runs = runs if computes(lines[0]) else runs[1:]
    return list(zip(runs[::2], runs[1::2], strict=True))
