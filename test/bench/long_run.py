"""Shows whether memory stays flat in a long run, and how long a checkpoint holds training up.

usage: ./dev bench long_run
"""

import statistics
import tempfile
from pathlib import Path

from compare import UNTIMED_STEPS, Contest, describe_machine

LONG_RUN = 2000
# The writing goes on beside the steps after a save, so all that follows the first save counts.
EVERY, SAVES = 6, 2


def train(workload, steps, every):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        contest = Contest(workload, "fsdp=2", steps - UNTIMED_STEPS, folder)
        contest.flags += ["--shuffle", "--checkpoint", folder / "checkpoints"]
        contest.flags += ["--checkpoint-every", every, "--checkpoint-keep", 1]
        return contest.hyperplan()


def main():
    print(describe_machine())
    steps = train("small", LONG_RUN, every=100)
    peaks = [f"{steps[n - 1]['peak_bytes'] / 2**20:.1f} MiB at step {n}" for n in (200, LONG_RUN)]
    print(f"small, with a checkpoint every 100 steps: a peak of {' and '.join(peaks)}")

    seconds = [step["seconds"] for step in train("gpt2", (SAVES + 1) * EVERY, EVERY)]
    usual = statistics.mean(seconds[UNTIMED_STEPS:EVERY])
    delay = sum(step - usual for step in seconds[EVERY:]) / SAVES
    print(f"gpt2: a step takes {usual:.2f} s, and a checkpoint adds {delay:.2f} s")


if __name__ == "__main__":
    main()
