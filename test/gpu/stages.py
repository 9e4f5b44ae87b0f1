"""Runs the stages of run.sh. Whatever takes timings, or much memory, has the GPU alone."""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from parity import count_gpus
from places import BUILD, HERE, INPUTS, OPS_LIBRARY, PRODUCTS, torch_and_nccl

STAGES = {
    "build": ["build_runtime.py"],
    "one-gpu": ["parity.py", "one-gpu"],
    "nccl": ["parity.py", "nccl"],
    "deadline": ["parity.py", "deadline"],
    "mhc": ["test_mhc_cuda.py", "BoundaryTest"],
    "llama": ["llama.py", "--wait"],
    "ops": ["test_ops_cuda.py", OPS_LIBRARY],
    "mhc-speed": ["benchmark.py", "--wait"],
    "mhc-large": ["test_mhc_cuda.py", "LargeTest"],
}
# The stages that run side by side, and the share of --limit by which they must have ended, so that
# a hang costs no later results.
PHASES = [
    (["build"], 0.5),
    (["one-gpu", "nccl", "deadline", "mhc"], 0.7),
    (["llama"], 0.85),
    (["ops"], 1),
    (["mhc-speed"], 1),
    (["mhc-large"], 1),
]
# These start at once, so that torch.compile works during the build, and wait for their turn.
EARLY = ("llama", "mhc-speed")
SHOWN_CHARACTERS = 3600


class Stage:
    """A script in a process group of its own, which writes to a log."""

    def __init__(self, name):
        self.name, self.log, self.turn = name, BUILD / f"logs/{name}.log", time.monotonic()
        script, *arguments = STAGES[name]
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [sys.executable, HERE / script, *arguments],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def signal(self, number):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    def give_turn(self):
        self.turn = time.monotonic()
        self.signal(signal.SIGCONT)
        self.process.stdin.close()


class Run:
    def __init__(self, chosen, limit, cleanup):
        self.limit, self.cleanup = limit, cleanup
        self.begin = time.monotonic()
        self.verdicts = dict.fromkeys(chosen, "not started")
        self.waiting = {name: self.start(name) for name in EARLY if name in chosen}

    def elapsed(self):
        return time.monotonic() - self.begin

    def start(self, name):
        stage = Stage(name)
        self.cleanup.callback(stage.signal, signal.SIGKILL)
        return stage

    def run_phase(self, names, share):
        """Reports each stage as it ends."""
        names = [name for name in names if name in self.verdicts]
        if self.elapsed() > self.limit:
            return
        pending = [self.waiting.pop(name, None) or self.start(name) for name in names]
        for stage in pending:
            stage.give_turn()
        while pending:
            time.sleep(0.05)
            is_late = self.elapsed() > share * self.limit
            for stage in [s for s in pending if is_late or s.process.poll() is not None]:
                pending.remove(stage)
                self.report(stage)

    def stop_the_waiting(self):
        """One that is still compiling would disturb the timings."""
        for stage in self.waiting.values():
            stage.signal(signal.SIGSTOP)

    def report(self, stage):
        verdict = {0: "passed", None: "OUT OF TIME"}.get(stage.process.poll(), "FAILED")
        stage.signal(signal.SIGKILL)
        self.verdicts[stage.name] = verdict
        seconds = time.monotonic() - stage.turn
        print(f"== {stage.name}: {verdict} after {seconds:.0f} s, at {self.elapsed():.0f} s")
        text = stage.log.read_text(errors="replace").strip()
        if len(text) > SHOWN_CHARACTERS:
            half = SHOWN_CHARACTERS // 2
            text = f"{text[:half]}\n[the rest is in {stage.log}]\n{text[-half:]}"
        print(text)


def fall_back(folder):
    for product in PRODUCTS:
        spare = folder / product.relative_to(BUILD)
        if spare.exists() and not product.exists():
            print(f"note: using {spare}")
            product.parent.mkdir(exist_ok=True)
            shutil.copy(spare, product)
            product.chmod(0o755)


def set_environment():
    # For programs that were linked on another machine.
    torch, nccl = torch_and_nccl()
    folders = [str(folder) for folder in (torch / "lib", *sorted(nccl.parent.glob("*/lib")))]
    folders += filter(None, [os.environ.get("LD_LIBRARY_PATH")])
    os.environ |= {"LD_LIBRARY_PATH": os.pathsep.join(folders), "HYPERPLAN_BUILD": str(BUILD)}
    # Several processes share the cores.
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "4")
    os.environ.setdefault("OMP_NUM_THREADS", "4")


def parse_arguments():
    parser = argparse.ArgumentParser(prog="test/gpu/run.sh", description=__doc__)
    parser.add_argument("stages", nargs="*", help=f"any of {', '.join(STAGES)}; default: all")
    parser.add_argument("--limit", type=float, default=570, help="seconds in all; default: 570")
    parser.add_argument(
        "--fallback", type=Path, help="a folder whose bin and lib stand in for what fails to build"
    )
    args = parser.parse_args()
    if unknown := set(args.stages) - STAGES.keys():
        parser.error(f"there is no stage {min(unknown)}; the stages are {', '.join(STAGES)}")
    args.stages = [name for name in STAGES if name in (args.stages or STAGES)]
    return args


def main():
    args = parse_arguments()
    if not (INPUTS / "cases.json").exists():
        sys.exit(f"error: {INPUTS} is missing; make it with ./dev exec python test/gpu/prepare.py")
    set_environment()
    if args.stages != ["build"] and not count_gpus():
        sys.exit("error: this machine shows no GPU; only `run.sh build` works without one")
    (BUILD / "logs").mkdir(parents=True, exist_ok=True)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("error: stopped by a signal"))
    with ExitStack() as cleanup:
        run = Run(args.stages, args.limit, cleanup)
        (build, share), tests, *alone = PHASES
        run.run_phase(build, 1 if args.stages == build else share)
        if args.fallback:
            fall_back(args.fallback)
        run.run_phase(*tests)
        run.stop_the_waiting()
        for phase in alone:
            run.run_phase(*phase)
    print("==", ", ".join(f"{name} {verdict}" for name, verdict in run.verdicts.items()))
    sys.exit(set(run.verdicts.values()) != {"passed"})


if __name__ == "__main__":
    main()
