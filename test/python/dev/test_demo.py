import json
import math
import subprocess
from pathlib import Path

DEMO = Path(__file__).resolve().parents[3] / "examples/demo.sh"


def test_the_demo_learns_its_text(tmp_path):
    subprocess.run([DEMO, tmp_path], check=True)
    lines = (tmp_path / "metrics.jsonl").read_text().splitlines()
    losses = [json.loads(line)["loss"] for line in lines]
    assert losses[0] > 0.9 * math.log(256)
    # The frequencies of the letters alone would give about 3.
    assert losses[-1] < 1
