"""hp-run --trace, on compiled plans."""

import json
from itertools import pairwise

from run_harness import under_torchrun


def events_in(path):
    return json.loads(path.read_text())["traceEvents"]


def slices_of(events, rank, category):
    return [e for e in events if e["pid"] == rank + 1 and e["ph"] == "X" and e["cat"] == category]


def end_of(event):
    return event["ts"] + event["dur"]


def assert_on_one_clock(events, ranks, steps):
    """Ranks wait for each other between steps."""
    by_step = list(zip(*(slices_of(events, rank, "step") for rank in range(ranks)), strict=True))
    assert [step[0]["args"]["step"] for step in by_step] == steps
    for earlier, later in pairwise(by_step):
        assert max(map(end_of, earlier)) < min(event["ts"] for event in later)


def test_a_pipeline_shows_its_tasks_ops_and_messages(runner):
    runner.train(plan="dp=2,pp=2")
    untraced = runner.losses()
    runner.train("--trace", runner.folder / "trace", plan="dp=2,pp=2")
    assert runner.losses() == untraced

    events = events_in(runner.folder / "trace")
    assert_on_one_clock(events, ranks=4, steps=[1, 2, 3])
    names = [e["args"]["name"] for e in events if e["name"] == "process_name"]
    assert names == [f"rank {rank} (dp={rank // 2},pp={rank % 2})" for rank in range(4)]
    for rank in range(4):
        tasks = slices_of(events, rank, "task")
        forwards = [task for task in tasks if task["name"].startswith("forward")]
        assert {task["args"]["microbatch"] for task in forwards} == {0, 1, 2, 3}
        waits = {wait["name"] for wait in slices_of(events, rank, "wait")}
        assert {f"wait for send to rank {rank ^ 1}", "wait for all_reduce along dp=2"} <= waits
    lookups = [op for op in slices_of(events, 0, "op") if op["name"] == "aten.embedding.default"]
    assert len(lookups) == 3 * 4
    assert "run_model.py:" in lookups[0]["args"]["source"]

    sent, received = ({e["id"]: e["ts"] for e in events if e["ph"] == end} for end in "sf")
    assert sent.keys() == received.keys()
    assert len(sent) >= 3 * 4 * 4
    assert all(sent[message] < received[message] for message in sent)


def test_ranks_under_torchrun_write_one_trace(runner):
    status, said = under_torchrun(2, runner.command("--trace", runner.folder / "trace"))
    assert status == 0, said
    events = events_in(runner.folder / "trace")
    assert_on_one_clock(events, ranks=2, steps=[1, 2, 3])
    assert "start all_gather along fsdp=2" in {e["name"] for e in slices_of(events, 1, "start")}
