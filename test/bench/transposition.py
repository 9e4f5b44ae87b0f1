"""Times a pipeline with and without MPipe Transpose, beside what hp-opt predicts.

usage: ./dev bench transposition
"""

import tempfile
from pathlib import Path

from compare import Contest, best_seconds, check_agreement, describe_machine

STEPS, ROUNDS = 20, 5


def main():
    with tempfile.TemporaryDirectory() as one, tempfile.TemporaryDirectory() as other:
        plain = Contest("vlm", "pp=2", STEPS, Path(one), transposes=False)
        transposed = Contest("vlm", "pp=2", STEPS, Path(other))
        rounds = [(plain.hyperplan(), transposed.hyperplan()) for _ in range(ROUNDS)]
    check_agreement(*rounds[0])
    before, after = map(best_seconds, zip(*rounds, strict=True))
    predicted = 1 - transposed.report["step_seconds"] / plain.report["step_seconds"]
    print(describe_machine())
    print(f"{before:.3f} s without transposing, and {after:.3f} s with it")
    print(f"the step is {1 - after / before:.1%} shorter, and {predicted:.1%} was predicted")


if __name__ == "__main__":
    main()
