"""hp-schedule, from the command line."""

import json
import subprocess
from itertools import pairwise
from xml.etree import ElementTree

import pytest

SMALL = ["--ranks", 4, "--microbatches", 8, "--times", "1,1,1,0.1"]
# From the evaluation of "Zero Bubble Pipeline Parallelism" (Qi et al., arXiv 2401.10241): the
# ranks, the micro-batches, the times F, B, W and C, and the bubbles of 1F1B and of ZB-H1.
PUBLISHED = pytest.mark.parametrize(
    ("ranks", "microbatches", "times", "of_1f1b", "of_zb_h1"),
    [
        (8, 24, "18.522,18.086,9.337,0.601", 0.2431, 0.1585),
        (8, 64, "18.546,18.097,9.321,0.762", 0.1240, 0.0674),
        (16, 48, "11.347,11.248,8.132,0.377", 0.2552, 0.1397),
        (32, 256, "10.402,10.248,7.698,0.460", 0.1352, 0.0594),
    ],
)


def call(*words):
    command = ["hp-schedule", *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def simulate(*words):
    done = call(*words, "-o", "-")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def most_held(timeline):
    """In micro-batches, from each forward to its weight gradients."""
    change, most = {"F": 1, "B": 0, "W": -1}, 0
    for jobs in timeline["ranks"]:
        held = 0
        for job in jobs:
            held += change[job["kind"]]
            most = max(most, held)
    return most / timeline["chunks"]


@PUBLISHED
def test_published_bubbles(ranks, microbatches, times, of_1f1b, of_zb_h1):
    sizes = ["--ranks", ranks, "--microbatches", microbatches, "--times", times]
    assert round(simulate(*sizes, "--schedule", "1f1b")["bubble"], 4) == of_1f1b
    assert round(simulate(*sizes, "--schedule", "zb-h1")["bubble"], 4) == of_zb_h1
    best = simulate(*sizes, "--schedule", "auto")
    assert best["bubble"] <= 0.6 * of_zb_h1
    assert most_held(best) <= ranks


@pytest.mark.parametrize(
    ("schedule", "kinds", "chunks"),
    [("gpipe", "FB", 1), ("interleaved", "FB", 2), ("zb-h1", "FBW", 1), ("zbv", "FBW", 2)],
)
def test_the_json_lists_each_job_once(schedule, kinds, chunks):
    timeline = simulate(*SMALL, "--schedule", schedule)
    jobs = [job for rank in timeline["ranks"] for job in rank]
    assert sorted((job["kind"], job["stage"], job["microbatch"]) for job in jobs) == sorted(
        (kind, stage, batch) for kind in kinds for stage in range(4 * chunks) for batch in range(8)
    )
    for rank in timeline["ranks"]:
        assert all(first["end"] <= second["start"] for first, second in pairwise(rank))
        assert sum(job["end"] - job["start"] for job in rank) == pytest.approx(8 * 3)
    assert timeline["makespan"] == max(job["end"] for job in jobs)
    assert timeline["bubble"] == pytest.approx(1 - 8 * 3 / timeline["makespan"])


def test_a_lower_activation_limit_costs_time():
    usual, lean = simulate(*SMALL), simulate(*SMALL, "--activation-limit", 2)
    assert most_held(lean) <= 2 < most_held(usual)
    assert lean["makespan"] > usual["makespan"]


def test_transposing_is_compared_with_not_doing_so():
    block = [*SMALL, "--schedule", "1f1b", "--transpose-times", "3"]
    transposed, plain = simulate(*block), simulate(*block, "--no-transpose")
    assert transposed["makespan"] < plain["makespan"]
    assert transposed["transpose"]["untransposed_step"] == plain["makespan"]


def test_the_picture_has_a_box_for_each_job(tmp_path):
    assert call(*SMALL, "--schedule", "zbv", "-o", tmp_path / "zbv.svg").returncode == 0
    titles = ElementTree.parse(tmp_path / "zbv.svg").findall(".//{*}rect/{*}title")
    assert len({title.text.split(":")[0] for title in titles}) == 3 * 8 * 8


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--ranks 0", "from 1 to 1024, but is '0'"),
        ("--times 1,1,1", "--times has 3 numbers"),
        ("--times 1,-1,1,0", "--times has '-1'"),
        ("--times 1,nan,1,0", "--times has 'nan'"),
        ("--times 0,0,0,1", "no work"),
        ("--schedule zigzag", "'zbv' or 'auto', not 'zigzag'"),
        ("--schedule zbv --chunks 3", "--chunks asks for 3"),
        ("--schedule gpipe --activation-limit 4", "activations of 8 micro-batches"),
        ("--transpose-share all", "--transpose-times"),
        ("-o picture.png", "end it in .json or .svg"),
        ("-o /dev/null/timeline.json", "/dev/null"),
    ],
)
def test_refusals(tmp_path, monkeypatch, flags, message):
    monkeypatch.chdir(tmp_path)
    done = call(*SMALL, "-o", "timeline.json", *flags.split())
    assert done.returncode == 1
    assert message in done.stderr
    assert not list(tmp_path.iterdir())
