"""Generated kernels and --profile, on compiled plans."""

import json
import re

import pytest
from run_harness import call

FALLBACK = "slower ATen form"


def test_kernels_agree_with_their_aten_form(runner):
    assert FALLBACK not in runner.train(plan="dp=2,pp=2")
    losses = runner.losses()
    said = runner.train("--check-kernels", plan="dp=2,pp=2")
    assert len(re.findall(r"all \d+ runs of kernels agree", said)) == 1
    assert runner.losses() == losses
    assert FALLBACK not in runner.train("--no-kernels", "--poison", plan="dp=2,pp=2")
    assert runner.losses() == pytest.approx(losses, rel=1e-5)
    assert "excludes" in runner.refusal("--check-kernels", "--no-kernels")


def table_of(text):
    """The milliseconds of each row, by its name."""
    return {row[35:]: float(row[:9]) for row in text.splitlines()[1:]}


@pytest.mark.parametrize("plan", ["fsdp=2", "dp=2,pp=2"])
def test_a_profile_accounts_for_a_whole_step(runner, plan):
    done = call(runner.command("--profile", "--trace", runner.folder / "trace", plan=plan))
    assert done.returncode == 0, done.stderr
    heading, *tables = done.stdout.split("\n\n")
    activities, ops, modules = map(table_of, tables)
    step = float(re.match(r"a step takes (\S+) ms, as a mean over 2 steps", heading)[1])
    assert sum(activities.values()) == pytest.approx(step, abs=0.01)
    assert min(activities.values()) > 0
    computing = ("ops with matrix products", "fused kernels", "other ops")
    for table in (ops, modules):
        assert sum(table.values()) == pytest.approx(sum(map(activities.get, computing)), abs=0.02)
    assert {"embed", "hidden", "head"} <= modules.keys()
    reached, share, best = map(float, re.findall(r"([\d.]+)(?:%| GFLOP/s)", heading))
    assert share == pytest.approx(100 * reached / best, abs=0.1 + 6 / best)

    events = json.loads((runner.folder / "trace").read_text())["traceEvents"]
    ranks = len({event["pid"] for event in events})
    starts = {e["pid"]: e["ts"] for e in events if e["name"] == "step 2"}
    traced = [e for e in events if e.get("cat") in ("op", "wait") and e["ts"] >= starts[e["pid"]]]
    for row, prefix in (("fused kernels", "fused_"), ("waiting for other ranks", "wait for ")):
        microseconds = sum(e["dur"] for e in traced if e["name"].startswith(prefix))
        assert activities[row] == pytest.approx(microseconds / 1e3 / 2 / ranks, abs=0.01)
