"""Llama-3-8B's shape on 1,024 ranks: the plan must be as lean as a hand-written one."""

import json
import subprocess

import pytest
from transformers import LlamaConfig

LAYERS, WIDTH, INNER, VOCABULARY, HEADS, KV_HEADS = 32, 4096, 14336, 128256, 32, 8
LENGTH, FSDP, TP = 8192, 128, 8
FLOAT = 4


def run(*words):
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def export(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    LlamaConfig(
        architectures=["LlamaForCausalLM"],
        num_hidden_layers=LAYERS,
        hidden_size=WIDTH,
        intermediate_size=INNER,
        vocab_size=VOCABULARY,
        num_attention_heads=HEADS,
        num_key_value_heads=KV_HEADS,
        max_position_embeddings=LENGTH,
    ).save_pretrained(folder / "config")
    shape = ["--batch", FSDP, "--seq-len", LENGTH]
    run("hp-export", folder / "config", "--no-weights", *shape, "-o", folder / "export")
    return folder / "export"


@pytest.fixture(scope="module")
def report(export):
    return json.loads(run("hp-opt", export, "--mesh", f"fsdp={FSDP},tp={TP}", "--report", "-"))


def test_no_op_falls_back(report):
    assert report["fallbacks"] == []


def test_a_rank_does_an_even_share_of_the_work(report):
    projections = 2 * WIDTH * (WIDTH + WIDTH * KV_HEADS // HEADS) + 3 * WIDTH * INNER
    # A weight is in three products. Attention has two forwards, and five backwards.
    of_weights = 3 * 2 * LENGTH * (LAYERS * projections + WIDTH * VOCABULARY)
    of_attention = 7 * 2 * LAYERS * LENGTH * LENGTH * WIDTH
    assert report["stages"][0]["flops"] == pytest.approx((of_weights + of_attention) / TP, rel=0.05)


def test_tp_sends_no_more_than_megatron_with_sequence_parallelism(report):
    ring = (TP - 1) / TP
    activation = LENGTH * WIDTH * FLOAT * ring
    # Each attention and MLP has an all-gather and a reduce-scatter in each direction, and the
    # embedding and the head have one collective each way. That leaves out the second gather of a
    # layer's input which Megatron makes for the weight's gradient, so the bound is the stricter.
    blocks = (2 * 4 * LAYERS + 2 + 2) * activation
    # All-reduces: three numbers a token for the loss, and the gradients of the norms' weights.
    small = 2 * (3 * LENGTH + (2 * LAYERS + 1) * WIDTH) * FLOAT * ring
    sent = sum(each["bytes"] for each in report["collectives"] if "tp" in each["axes"])
    assert blocks / 2 < sent <= blocks + small


def test_the_layout_is_megatrons(report):
    placements = {each["name"]: each["placement"] for each in report["parameters"]}
    assert placements["model.embed_tokens.weight"] == "[tp(8) * 16032, 4096]"
    assert placements["lm_head.weight"] == "[tp(8) * 16032, 4096]"
    assert placements["model.layers.7.self_attn.k_proj.weight"] == "[tp(8) * 128, 4096]"
    assert placements["model.layers.7.self_attn.o_proj.weight"] == "[4096, tp(8) * 512]"
    assert placements["model.layers.7.mlp.up_proj.weight"] == "[tp(8) * 1792, 4096]"
    assert placements["model.layers.7.mlp.down_proj.weight"] == "[4096, tp(8) * 1792]"
    assert placements["model.layers.7.input_layernorm.weight"] == "[4096]"


def test_a_pipeline_shares_out_the_same_work(export, report):
    stages, microbatches = 8, 8
    flags = ["--mesh", f"pp={stages},fsdp={FSDP // stages},tp={TP}", "--microbatches", microbatches]
    pipeline = json.loads(run("hp-opt", export, *flags, "--report", "-"))
    assert pipeline["fallbacks"] == []
    even = report["stages"][0]["flops"]
    shares = [stage["flops"] / even for stage in pipeline["stages"]]
    assert sum(shares) == pytest.approx(stages, rel=0.01)
    assert max(shares) < 1.1
    assert all(cut.endswith(("norm", "lm_head")) for cut in pipeline["cuts"])
