"""Trains the prepared plans on GPUs, and compares them with the results that were prepared too."""

import argparse
import ctypes
import json
import math
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path

from places import INPUTS, RUNNER
from tensor_files import read_floats

# Errors relative to the expected norm: of each gradient, of each weight's change, and of the
# losses and gradient norms of all steps. bfloat16 is compared with float32.
TOLERANCES = {
    "float32": {"gradients": 1e-4, "updates": 2e-3, "losses": 2e-5, "norms": 1e-4},
    "bfloat16": {"gradients": 5e-2, "updates": 2e-1, "losses": 2e-3, "norms": 2e-2},
}
# hp-run's --timeout also bounds NCCL's start, which takes seconds on a busy machine.
TIMEOUT, DEADLINE = 40, 15
# Aborting NCCL and ending the process must take less.
EXIT_SECONDS = 8
OVER_SOCKETS = {
    "NCCL_NET": "Socket",
    "NCCL_IB_DISABLE": 1,
    # Or a fabric of NVLink would join the hosts again.
    "NCCL_MNNVL_ENABLE": 0,
    "NCCL_NVLS_ENABLE": 0,
    # Its fixed port serves one job on each host.
    "NCCL_RAS_ENABLE": 0,
}


@cache
def count_gpus():
    count = ctypes.c_int()
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    return 0 if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)) else count.value


def reserve_port(stack):
    """hp-run can still listen on it, but the kernel gives it to nobody else."""
    holder = stack.enter_context(socket.socket())
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    return holder.getsockname()[1]


class Job:
    """One case's ranks, started as a launcher would."""

    def __init__(self, case, folder):
        self.case, self.folder, self.ranks = case, folder, []

    def variables(self, rank, port):
        size = self.case["ranks"]
        chosen = {"RANK": rank, "WORLD_SIZE": size, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
        chosen |= {"NCCL_SOCKET_IFNAME": "lo", "RES_OPTIONS": "attempts:0"}
        if count_gpus() >= size:
            chosen |= {"LOCAL_RANK": rank, "LOCAL_WORLD_SIZE": size}
        else:
            # NCCL refuses two ranks that have the same GPU and the same host.
            chosen |= {"LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 1, "NCCL_HOSTID": f"host{rank}"}
            chosen |= OVER_SOCKETS
        return {"NCCL_DEBUG": "WARN", **os.environ, **{k: str(v) for k, v in chosen.items()}}

    def rows(self):
        path = self.folder / "metrics"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [json.loads(line) for line in lines]

    def await_success(self):
        deadline = time.monotonic() + 2 * TIMEOUT
        while (statuses := {rank.poll() for rank in self.ranks}) != {0}:
            assert statuses <= {0, None}, "a rank failed"
            assert time.monotonic() < deadline, "a rank did not end"
            time.sleep(0.05)

    def said(self, rank):
        return (self.folder / f"{rank}.log").read_text(errors="replace")

    def describe_ranks(self):
        return "".join(
            f"\n  rank {rank}, status {process.poll()}: {self.said(rank).strip()[-600:]}"
            for rank, process in enumerate(self.ranks)
        )


@contextmanager
def started(runner, case, *flags):
    """The ranks run in the job's folder, which `flags` can name files in."""
    plan = INPUTS / case["plan"]
    command = [runner, plan, "--weights", plan.with_name("model.safetensors"), *case["options"]]
    command += ["--data", plan.with_name("data.safetensors"), "--metrics=metrics", "--threads=1"]
    with ExitStack() as stack:
        job = Job(case, Path(stack.enter_context(tempfile.TemporaryDirectory())))
        port = reserve_port(stack)
        for rank in range(case["ranks"]):
            log = stack.enter_context((job.folder / f"{rank}.log").open("w"))
            process = subprocess.Popen(
                [*command, *flags],
                cwd=job.folder,
                env=job.variables(rank, port),
                stdout=log,
                stderr=log,
            )
            job.ranks.append(stack.enter_context(process))
            stack.callback(process.kill)
        try:
            yield job
        except (AssertionError, subprocess.TimeoutExpired) as failure:
            reason = failure if isinstance(failure, AssertionError) else "a rank did not end"
            raise AssertionError(f"{reason}{job.describe_ranks()}") from None


def relative_error(actual, expected, scale):
    # hp-run writes null for a number that is not finite.
    error = math.inf if None in actual else math.dist(actual, expected) / scale
    return math.inf if math.isnan(error) else error


def worst_tensor(actual, expected, sizes):
    """A tensor that is zero on paper, such as a key bias's gradient, has the others' rounding."""
    assert actual.keys() == expected.keys(), (
        f"the tensors differ: {actual.keys() ^ expected.keys()}"
    )
    noise = 1e-2 * max(sizes.values())
    return max(
        (relative_error(actual[name], expected[name], sizes[name] + noise), name) for name in sizes
    )


def errors_of(job):
    inputs = (INPUTS / job.case["plan"]).parent
    gradients = read_floats(inputs / "expected-gradients")
    before, after = (read_floats(inputs / f) for f in ("model.safetensors", "expected-weights"))
    norms = {name: math.hypot(*values) for name, values in gradients.items()}
    changes = {name: math.dist(before[name], values) for name, values in after.items()}
    errors = {
        "gradients": worst_tensor(read_floats(job.folder / "gradients"), gradients, norms),
        "updates": worst_tensor(
            read_floats(job.folder / "saved/model.safetensors"), after, changes
        ),
    }
    for kind, field in (("losses", "loss"), ("norms", "grad_norm")):
        actual, expected = [row[field] for row in job.rows()], job.case[kind]
        errors[kind] = relative_error(actual, expected, math.hypot(*expected)), actual
    return errors


def count_checked_kernels(runner, job):
    """The ATen form would pass for the PTX, so only the emulated GPU may fall back on it."""
    if runner.name.endswith("emulated"):
        return 0
    for rank in range(job.case["ranks"]):
        note = re.search(".*slower ATen form.*", job.said(rank))
        assert not note, note[0]
    checked = re.search(r"all (\d+) runs of kernels agree", job.said(0))
    assert checked, "no generated kernel was checked"
    return int(checked[1])


def check_parity(runner, case):
    flags = ["--poison", "--dump-grads=gradients", "--save=saved", f"--timeout={TIMEOUT}"]
    flags += ["--check-kernels"] if case["fused"] else []
    with started(runner, case, *flags) as job:
        job.await_success()
        errors = errors_of(job)
        checked = count_checked_kernels(runner, job) if case["fused"] else 0
    summary = ", ".join(f"{kind} {error:.1e}" for kind, (error, _) in errors.items())
    summary += f"; {checked} runs of PTX checked" if checked else ""
    for kind, tolerance in TOLERANCES[case["dtype"]].items():
        error, where = errors[kind]
        assert error <= tolerance, f"{summary}; {kind} may be off by {tolerance}: see {where}"
    return summary


def check_deadline(runner, case):
    with started(runner, case, f"--steps={10**9}", f"--timeout={DEADLINE}") as job:
        first, second = job.ranks
        while not job.rows():
            assert first.poll() is None, "it did not get to step 1"
            time.sleep(0.02)
        second.send_signal(signal.SIGSTOP)
        stopped = time.monotonic()
        status = first.wait(2 * DEADLINE)
        seconds = time.monotonic() - stopped
        assert status == 1, "rank 0 should have failed"
        assert f"did not end within {DEADLINE} s" in job.said(0), "rank 0 gives another cause"
        assert seconds < DEADLINE + EXIT_SECONDS, f"rank 0 ended only after {seconds:.1f} s"
        return f"rank 0 ended {seconds:.1f} s after rank 1 stopped: {job.said(0).splitlines()[-1]}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", choices=["one-gpu", "nccl", "deadline"])
    parser.add_argument("--runner", type=Path, default=RUNNER, help="the hp-run to test")
    args = parser.parse_args()
    cases = json.loads((INPUTS / "cases.json").read_text())
    cases = [case for case in cases if (case["ranks"] == 1) == (args.check == "one-gpu")]
    check = check_parity
    if args.check == "deadline":
        check, cases = check_deadline, [next(case for case in cases if not case["fused"])]
    with ThreadPoolExecutor(len(cases)) as pool:
        runs = {pool.submit(check, args.runner.resolve(), case): case["name"] for case in cases}
        for run in as_completed(runs):
            failure = run.exception()
            print(f"FAILED {runs[run]}: {failure}" if failure else f"{runs[run]}: {run.result()}")
    sys.exit(any(run.exception() for run in runs))


if __name__ == "__main__":
    main()
