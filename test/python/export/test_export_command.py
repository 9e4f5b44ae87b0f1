"""hp-export as its user sees it."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import torch
import transformers
from exported_step import Step

SOURCE = """\
import torch
from export_test_neighbour import WIDTH

class Model(torch.nn.Linear):
    def forward(self, x):
        y = super().forward(x).sum()
        if self.bias is None and y > 0:
            return -y
        return y

def good():
    return Model(WIDTH, 1), {"x": torch.ones(4, WIDTH)}

def branching():
    return Model(WIDTH, 1, bias=False), {"x": torch.ones(4, WIDTH)}

def alone():
    return Model(WIDTH, 1)

def failing():
    return 1 / 0

def demanding(size):
    return size
"""
SHAPE = ["--batch", 2, "--seq-len", 8]


@pytest.fixture(autouse=True)
def _in_a_folder_with_sources(tmp_path, monkeypatch):
    (tmp_path / "model.py").write_text(SOURCE)
    (tmp_path / "export_test_neighbour.py").write_text("WIDTH = 3\n")
    (tmp_path / "broken.py").write_text("\ndef f(:\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


def launch(*words, **environment):
    return subprocess.run(
        words, capture_output=True, text=True, check=False, env=os.environ | environment
    )


@pytest.mark.parametrize("tool", ["hp-export", "hp-tokenize"])
def test_help_and_version_do_not_load_pytorch(tool):
    for flag, expected in [("--help", f"Examples:\n  {tool} "), ("--version", f"{tool} 0.")]:
        done = launch(tool, flag, PYTHONPROFILEIMPORTTIME="1")
        assert done.returncode == 0
        assert expected in done.stdout
        assert "hyperplan" in done.stderr
        assert "torch" not in done.stderr


def test_an_untraceable_model_gets_one_message(tmp_path):
    done = launch("hp-export", "model.py:branching", "-o", "out")
    assert done.returncode == 1
    error, line, note = done.stderr.splitlines()
    assert error.startswith(f"{tmp_path / 'model.py'}:7: error: the model reads a tensor's value")
    assert line == "    if self.bias is None and y > 0:"
    assert note.startswith("note: ")
    assert not (tmp_path / "out").exists()


def test_function(command, tmp_path):
    for folder in ("out", "again"):
        status, said = command("hp-export", "model.py:good", "-o", folder)
        assert status == 0
        assert "4 parameters (4 trainable); inputs x [4, 3]" in said
    for name in ("model.mlir", "model.safetensors"):
        assert (tmp_path / "out" / name).read_bytes() == (tmp_path / "again" / name).read_bytes()
        assert (tmp_path / "out" / name).stat().st_mode == (tmp_path / "model.py").stat().st_mode


def test_pretrained_folder(command, checkpoint):
    no_dropout = [f"--set={name}_pdrop=0" for name in ("attn", "resid", "embd")]
    assert command("hp-export", checkpoint, *SHAPE, *no_dropout, "-o", "out")[0] == 0
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        "out", output_loading_info=True
    )
    assert not any(report.values())
    assert (model.dtype, model.config.attn_pdrop) == (torch.float32, 0)
    original = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    ids = torch.randint(100, (2, 8))
    batch = {"input_ids": ids, "labels": ids}
    torch.testing.assert_close(Step("out").run(batch).loss, original(**batch).loss)
    assert transformers.AutoTokenizer.from_pretrained("out").eos_token == "<eos>"


def test_a_pretrained_model_is_traced_in_training_mode(command, checkpoint):
    assert command("hp-export", checkpoint, *SHAPE, "-o", "out")[0] == 0
    assert Step("out").find("hyperplan.dropout.default")


def test_a_folder_keeps_nothing_of_the_previous_model(command, checkpoint, tmp_path):
    folder = tmp_path / "out"
    assert command("hp-export", checkpoint, *SHAPE, "-o", "out")[0] == 0
    (folder / "notes.txt").write_text("mine")
    status, said = command("hp-export", "model.py:good", "--no-weights", "-o", "out")
    assert (status, "warning" in said) == (0, False)
    names = {"hyperplan.json", "initial-weights.json", "model.mlir", "notes.txt"}
    assert {file.name for file in folder.iterdir()} == names


def test_a_file_that_the_user_has_replaced_is_kept(command, tmp_path):
    weights = tmp_path / "out" / "model.safetensors"
    assert command("hp-export", "model.py:good", "-o", "out")[0] == 0
    weights.write_bytes(trained := weights.read_bytes()[:-4] + bytes(4))
    status, said = command("hp-export", "model.py:good", "--no-weights", "-o", "out")
    assert (status, "also holds model.safetensors" in said) == (0, True)
    assert weights.read_bytes() == trained


def test_a_config_alone(command, tmp_path):
    """The embedding would take 4 TiB."""
    sizes = {"vocab_size": 2**30, "hidden_size": 1024, "num_attention_heads": 8}
    (tmp_path / "big").mkdir()
    (tmp_path / "big" / "config.json").write_text(json.dumps({"model_type": "llama"} | sizes))
    settings = ["--set", "num_hidden_layers=1", "--set", "num_attention_heads=16"]
    assert command("hp-export", "big", *SHAPE, *settings, "--no-weights", "-o", "out")[0] == 0
    step = Step("out")
    assert step.weights is None
    assert not (tmp_path / "out" / "tokenizer.json").exists()
    [attention] = step.find("hyperplan.attention.default")
    assert attention.types[0][0] == (2, 16, 8, 64)
    [rotary_rates] = step.find("constant")
    assert 'dense<"0x0000803F' in rotary_rates.text


def test_weights_are_random_only_on_request(command, checkpoint, tmp_path):
    shutil.copytree(checkpoint, "bare", ignore=shutil.ignore_patterns("*.safetensors"))
    status, said = command("hp-export", "bare", *SHAPE, "-o", "out")
    assert (status, "--random-weights" in said) == (1, True)
    assert command("hp-export", "bare", *SHAPE, "--random-weights", "-o", "out")[0] == 0
    assert Step("out").weights["transformer.wte.weight"].std() > 0
    status, said = command("hp-export", checkpoint, *SHAPE, "--set", "n_layer=2", "-o", "out")
    assert (status, "lacks 12 tensors" in said) == (0, True)


def test_image_classifier(command):
    sizes = {"hidden_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1}
    transformers.ViTConfig(**sizes, image_size=32).save_pretrained("vit")
    flags = ["--batch", 2, "--random-weights", "--set", "num_labels=5"]
    status, said = command("hp-export", "vit", *flags, "-o", "out")
    assert (status, "pixel_values [2, 3, 32, 32], labels [2]" in said) == (0, True)
    assert Step("out").weights["classifier.weight"].shape == (5, 8)


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("absent.py:good", "there is no file 'absent.py'"),
        ("model.py", "it defines good, branching"),
        ("model.py:god", "has no function 'god'"),
        ("model.py:alone", "returns Model, not (module, batch)"),
        ("model.py:failing", "model.py:21: error: model.py:failing fails: ZeroDivisionError"),
        ("model.py:demanding", "takes no arguments"),
        ("broken.py:f", "broken.py:2: error: SyntaxError"),
        ("model.py:good --batch 2", "--batch is for Hugging Face models"),
        ("model.py:good --tokenizer .", "there is no tokenizer at '.'"),
        ("model.py:good --bacth 2", "did you mean --batch?"),
        ("model.py:good -o model.py", "it is a file"),
        ("./absent --batch 2", "there is no folder './absent'"),
        (". --batch 2", "has no config.json"),
        ("nobody/nothing --batch 2", "cannot load a config from 'nobody/nothing'"),
        ("HUB --seq-len 8", "give --batch N"),
        ("HUB --batch 2", "give --seq-len N"),
        ("HUB --batch 0", "'0' is not a positive"),
        ("HUB --batch 2 --seq-len 17", "only 16 positions"),
        ("HUB --batch 2 --seq-len 8 -o HUB", "overwrite its own source"),
        ("HUB --batch 2 --seq-len 8 --set n_layer", "is not KEY=VALUE"),
        ("HUB --batch 2 --seq-len 8 --set n_layers=2", "did you mean n_layer"),
        ("HUB --batch 2 --seq-len 8 --set n_layer=many", "rejects n_layer"),
        ("HUB --batch 2 --seq-len 8 --set n_layer.x=1", "not a nested config"),
        ("HUB --batch 2 --seq-len 8 --set dtype=bfloat16", "hp-opt --param-dtype"),
        ("HUB --batch 2 --seq-len 8 --set n_head=3", "note: check its config.json, and each --set"),
        ("HUB --batch 2 --seq-len 8 --set n_embd=16", "but the config needs"),
        ('HUB --batch 2 --set architectures=["GPT2ForQuestionAnswering"]', "inputs are not known"),
    ],
)
def test_refusal(words, expected, command, checkpoint, tmp_path):
    arguments = [checkpoint if word == "HUB" else word for word in words.split()]
    status, said = command("hp-export", "-o", "out", *arguments)
    assert status == 1
    assert expected in said
    assert said.count("error: ") == said.count("\nnote: ") == 1
    assert not (tmp_path / "out").exists()
