"""Llama-3-8B's shape on 1,024 ranks: the plan must be as lean as a hand-written one."""

import json
import subprocess

import pytest
from transformers import LlamaConfig

LAYERS, WIDTH, INNER, VOCABULARY, HEADS, KV_HEADS = 32, 4096, 14336, 128256, 32, 8
LENGTH, FSDP, TP = 8192, 128, 8
FLOAT, BFLOAT = 4, 2
ON_GPUS = ["--target", "cuda", "--param-dtype", "bf16"]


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


def test_it_compiles_for_gpus_in_bfloat16(export, report, tmp_path):
    def sent(report, kind, axis):
        wanted = (kind, [axis])
        return sum(e["bytes"] for e in report["collectives"] if (e["kind"], e["axes"]) == wanted)

    plan, flags = tmp_path / "model.plan", ["--mesh", f"fsdp={FSDP},tp={TP}", *ON_GPUS]
    narrow = json.loads(run("hp-opt", export, *flags, "-o", plan, "--report", "-"))
    assert plan.exists()
    assert [narrow[key] for key in ("world_size", "target", "param_dtype")] == [
        1024,
        "cuda",
        "bf16",
    ]
    assert narrow["parameters"] == report["parameters"]
    for axis in ("fsdp", "tp"):
        gathered = sent(report, "all_gather", axis) * BFLOAT / FLOAT
        assert sent(narrow, "all_gather", axis) == pytest.approx(gathered, rel=0.02)
        reduced = sent(report, "reduce_scatter", axis)
        assert sent(narrow, "reduce_scatter", axis) == pytest.approx(reduced, rel=0.01)
    [wide_stage], [stage] = report["stages"], narrow["stages"]
    assert stage["flops"] == wide_stage["flops"]
    assert stage["state_bytes"] == pytest.approx(wide_stage["state_bytes"], rel=0.01)
    assert stage["peak_bytes"] < 0.6 * wide_stage["peak_bytes"]
    # No H100 does 10^15 flops in a second, and the rest of the step is of the same order.
    assert 1 < narrow["step_seconds"] / (stage["flops"] / 1e15) < 6


def test_a_pipeline_compiles_for_gpus(export):
    flags = ["--mesh", f"pp=8,fsdp={FSDP // 8},tp={TP}", "--microbatches", 8, *ON_GPUS]
    pipeline = json.loads(run("hp-opt", export, *flags, "--report", "-"))
    shares = [stage["flops"] for stage in pipeline["stages"]]
    assert max(shares) < 1.3 * sum(shares) / len(shares)
    assert all(cut.endswith(("norm", "lm_head")) for cut in pipeline["cuts"])
