"""Any path works in every tool, and flags may be spelt loosely."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest
from safetensors.torch import load_file

FORMATS = Path(__file__).parents[2] / "formats/v1"


def call(*words):
    command = [str(word) for word in words]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    assert done.returncode == 0, done.stderr
    return done.stderr


@pytest.fixture
def folder(tmp_path):
    path = tmp_path / "l'été [1], 50% 模型 "
    path.mkdir()
    return path


def test_from_text_to_trained_weights(folder, checkpoint, command):
    source, export, text = folder / "mödel hub", folder / "éx port", folder / "tëxt one.txt"
    data, plan, saved = folder / "dä ta.safetensors", folder / "plän a.plan", folder / "sàved it"
    shutil.copytree(checkpoint, source)
    text.write_text("the quick brown fox jumps over a naïve dog\n" * 20, encoding="utf-8")
    status, said = command("hp-export", source, "--BATCH", " 2", "--seq_len = 8", "-o", export)
    assert status == 0, said
    status, said = command("hp-tokenize", export, text, "--SeqLen", "8 ", f"--Output={data}")
    assert status == 0, said
    report, dumps = folder / "rep ört.json", folder / "dümp ir"
    call("hp-opt", export, "--mesh", "fsdp=2", "-o", plan, "--report", report, "--dump-ir", dumps)
    assert json.loads(report.read_text())["world_size"] == 2
    call("hp-opt", min(dumps.iterdir()), "--hp-simplify", "-o", folder / "sim plé.mlir")

    metrics, grads, trace = folder / "mé trics", folder / "grä ds", folder / "trä ce"
    run = ["hp-run", plan, "--data", data, "--metrics", metrics, "--LR_Schedule", " Linear"]
    run += ["--betas", "0.8 ,", "0.9", "--checkpoint", folder / "çheck points"]
    call(*run, "--weights", export, "--Steps 2", "--dump-grads", grads, "--save", saved)
    call(*run, "--weights", saved, "--steps", " 3 ", "--trace", trace)
    rates = [json.loads(line)["lr"] for line in metrics.read_text().splitlines()]
    assert len(rates) == 3
    assert rates[1] < rates[0]
    assert load_file(grads).keys() == load_file(saved / "model.safetensors").keys()
    assert (saved / "tokenizer.json").exists()
    assert json.loads(trace.read_text())["traceEvents"]


def test_a_message_shows_the_models_path_as_it_is(folder, command):
    model, export = folder / "mödel one.py", folder / "éx port"
    shutil.copy(FORMATS / "model.py", model)
    status, said = command("hp-export", f"{model}:make", "-o", export)
    assert status == 0, said
    assert f"{model}:" in call("hp-opt", export, "--mesh", "dp=2", "--explain")


def test_hp_schedule(folder):
    flags = ["--RANKS", " 2", "--micro-batches=4", "--times", "1, 1 ,1,", "0"]
    flags += ["--schedule", "ZB_H1"]
    assert call("hp-schedule", *flags, "-o", folder / "pläin.json").startswith("zb-h1: ")
    assert len(json.loads((folder / "pläin.json").read_text())["ranks"]) == 2


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--seq-lenght 8", "there is no flag --seq-lenght\nnote: did you mean --seq-len?"),
        ("--zzz", "note: see hp-tokenize --help"),
        ("--labels maskd", "not 'maskd'\nnote: did you mean masked?"),
    ],
)
def test_the_nearest_name_is_suggested(command, flags, message):
    status, said = command("hp-tokenize", "model", "text", "-o", "data", *flags.split())
    assert status == 1
    assert message in said
