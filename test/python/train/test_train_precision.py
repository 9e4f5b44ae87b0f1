"""--param-dtype bf16 rounds where PyTorch's FSDP2 does, and --reduce-dtype holds on every axis."""

import re
import subprocess
import sys
from collections import Counter

import pytest
import torch
import train_decoders as decoders
import train_families as families
import train_mixed as mixed
import train_models as models
import train_towers as towers
from test_train_mhc import Classic, SinglePass
from train_harness import ADAMW, CLIP, PATIENCE, Training, cases, run_plan

BF16 = "--param-dtype bf16"
# The most by which rounding to bfloat16 changes a number, relatively.
ROUNDING = 2**-8


def flat(tensors, names):
    return torch.cat([tensors[name].flatten().double() for name in names])


def distance(actual, expected):
    """Between two dicts of tensors, relative to the second."""
    assert actual.keys() == expected.keys()
    wanted = flat(expected, expected)
    return ((flat(actual, expected) - wanted).norm() / wanted.norm()).item()


def updates(subject, training):
    start = subject.build().state_dict()
    return {name: weight - start[name] for name, weight in training.state.items()}


def gradients_in_bfloat16(subject):
    """Of plain PyTorch, with the whole model and its batch cast."""
    model = subject.build().bfloat16()
    batch = {n: x.bfloat16() if x.is_floating_point() else x for n, x in subject.batches[0].items()}
    output = model(**batch)
    getattr(output, "loss", output).backward()
    return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def lowered(subject, flags):
    """The lines of each rank's final IR."""
    folder = subject.folder / "ir"
    for old in folder.glob("*"):
        old.unlink()
    subject.compile(f"{flags} --dump-ir {folder}")
    return "".join(path.read_text() for path in folder.glob("*-hp-check-memory*")).splitlines()


def elements(lines, pattern):
    """Counts the result types of the ops that match."""
    matching = (line for line in lines if re.search(pattern, line))
    return Counter(re.findall(r"tensor<(?:\d+x)*(\w+)", line)[-1] for line in matching)


@pytest.fixture(scope="module")
def in_fsdp2(exported, tmp_path_factory):
    folder, chosen = tmp_path_factory.mktemp("fsdp2"), [mixed.Gated, mixed.Rotary]
    jobs = [(exported(m).build(), exported(m).batches, CLIP, ADAMW) for m in chosen]
    torch.save(jobs, folder / "jobs")
    ranks = [subprocess.Popen([sys.executable, mixed.__file__, folder, str(r)]) for r in range(2)]
    try:
        assert [rank.wait(PATIENCE) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    results = torch.load(folder / "results0")
    return {model: Training(*fields) for model, fields in zip(chosen, results, strict=True)}


def test_it_rounds_where_fsdp2_does(exported, in_fsdp2):
    subject, theirs = exported(mixed.Gated), in_fsdp2[mixed.Gated]
    ours, exact = subject.train(f"fsdp=2 {BF16}"), subject.in_pytorch
    # Other roundings would be as far from FSDP2's as float32 is.
    assert (
        distance(ours.gradients, theirs.gradients)
        < distance(exact.gradients, theirs.gradients) / 20
    )
    assert ours.losses[0] == pytest.approx(theirs.losses[0], rel=1e-6)
    assert ours.losses == pytest.approx(theirs.losses, rel=ROUNDING / 4)
    assert ours.norms == pytest.approx(theirs.norms, rel=ROUNDING)
    assert distance(updates(subject, ours), updates(subject, theirs)) < ROUNDING


def test_a_decoder_is_as_close_to_float32_as_fsdp2s(exported, in_fsdp2):
    subject, theirs = exported(mixed.Rotary), in_fsdp2[mixed.Rotary]
    ours, exact = subject.train(f"fsdp=2 {BF16}"), subject.in_pytorch
    for name, gradient in exact.gradients.items():
        errors = [(each.gradients[name] - gradient).norm() for each in (ours, theirs)]
        assert errors[0] < 2 * errors[1], name
    errors = [distance(each.gradients, exact.gradients) for each in (ours, theirs)]
    assert errors[0] < 1.2 * errors[1]
    errors = [distance(updates(subject, each), updates(subject, exact)) for each in (ours, theirs)]
    assert errors[0] < 1.2 * errors[1]
    assert ours.losses == pytest.approx(theirs.losses, rel=ROUNDING)


@cases(
    (mixed.Rotary, "cp=2,tp=2 --microbatches 2"),
    (mixed.HiddenRows, "dp=1"),
    (decoders.TiedOddVocabulary, "pp=2,fsdp=2 --microbatches 2 --schedule zb-h1"),
    (towers.PartlyFrozen, "pp=2 --microbatches 4 --transpose tower --transpose-backward owner"),
    (models.BatchNorm, "dp=2"),
    (SinglePass, "fsdp=2 --microbatches 2"),
    (Classic, "tp=2"),
    (families.gpt2, "tp=2 --reduce-dtype bf16"),
    (families.gemma3, "dp=1"),
    (families.t5, "dp=1"),
    (families.llava, "fsdp=2"),
)
def test_it_is_as_close_to_float32_as_pytorchs_bfloat16(exported, model, flags):
    subject = exported(model)
    ours, exact = subject.train(f"{flags} {BF16}"), subject.in_pytorch
    theirs = gradients_in_bfloat16(subject)
    assert distance(ours.gradients, exact.gradients) > ROUNDING / 8
    assert distance(ours.gradients, exact.gradients) < 1.3 * distance(theirs, exact.gradients)
    # A gradient that is zero on paper carries the others' rounding errors.
    noise = ROUNDING / 16 * flat(exact.gradients, exact.gradients).norm()
    for name, gradient in exact.gradients.items():
        errors = [(each[name] - gradient).norm() for each in (ours.gradients, theirs)]
        assert errors[0] < 3 * errors[1] + noise, name
    assert ours.losses == pytest.approx(exact.losses, rel=4 * ROUNDING)

    assert {g.dtype for g in ours.gradients.values()} == {torch.float32}
    start = subject.build().state_dict()
    for name, saved in ours.state.items():
        assert saved.dtype == start[name].dtype
        # Frozen weights come back as they went in, and the others have all of their digits.
        if torch.equal(exact.state[name], start[name]):
            assert torch.equal(saved, start[name]), name
        elif saved.is_floating_point():
            assert not torch.equal(saved, saved.bfloat16().float()), name


def test_angles_keep_their_digits(exported):
    subject = exported(mixed.WeightedAngles)
    ours = subject.train(f"dp=1 {BF16}")
    assert distance(ours.gradients, subject.in_pytorch.gradients) < 4 * ROUNDING


def test_a_buffer_keeps_its_small_updates(exported):
    subject = exported(mixed.Averaged)
    ours, exact = subject.train(f"dp=1 {BF16}"), subject.in_pytorch
    moves = [updates(subject, each)["teacher"] for each in (ours, exact)]
    torch.testing.assert_close(*moves, rtol=4 * ROUNDING, atol=0)


def test_mhc_keeps_its_mapping_in_float32(exported):
    subject = exported(SinglePass)
    lowered(subject, f"dp=1 {BF16}")
    [path] = (subject.folder / "ir").glob("*-hp-mix-precision*")
    lines = path.read_text().splitlines()
    assert set(elements(lines, r'hp.parameter \["layers\.\d+\.(phi|alpha|bias)"')) == {"f32"}
    assert set(elements(lines, r'hp.parameter \["layers\.\d+\.gain"')) == {"bf16"}


def first_step(subject, flags):
    subject.compile(flags)
    return run_plan(subject.plan, subject.folder, subject.data, "--steps", 1)


@pytest.mark.parametrize(
    ("model", "flags", "total"),
    [
        (mixed.Counting, "dp=2", 257),
        (mixed.Counting, "fsdp=2", 257),
        (mixed.Counting, "cp=2", 257),
        (mixed.Counting, "dp=1 --microbatches 2", 257),
        (mixed.Counting, "pp=2 --microbatches 2 --split last", 257),
        (mixed.CountingTied, "pp=2 --split last", 257),
        (mixed.Counting, "fsdp=2 --reduce-dtype bf16", 256),
        (mixed.Counting, "dp=1 --microbatches 2 --reduce-dtype bf16", 256),
    ],
)
def test_gradients_of_256_and_1(exported, model, flags, total):
    assert first_step(exported(model), f"{flags} {BF16}").gradients["first.weight"].item() == total


def test_an_export_in_bfloat16_is_reduced_in_float32_and_gains_master_weights(exported):
    class Narrow(mixed.Counting):
        def __init__(self):
            super().__init__()
            self.bfloat16()

        def batch(self, step):
            return {"x": super().batch(step)["x"].bfloat16()}

    training = first_step(exported(Narrow), f"dp=2 {BF16}")
    assert training.gradients["first.weight"].item() == 257
    assert training.state["first.weight"].dtype == torch.float32
    lines = lowered(exported(Narrow), "dp=2")
    assert set(elements(lines, "hp.start all_reduce")) == {"f32"}
    assert set(elements(lines, "hp.bucket|hp.moment")) == {"bf16"}


@pytest.mark.parametrize(
    "flags", ["dp=2,fsdp=2,cp=2,tp=2", "pp=2,dp=2,tp=2 --microbatches 2", "fsdp=2 --microbatches 2"]
)
def test_no_sum_is_narrow_unless_asked(exported, flags):
    subject, sums = exported(families.qwen3), "start (all_reduce|reduce_scatter)|hp.accumulate"
    lines = lowered(subject, f"{flags} {BF16}")
    assert set(elements(lines, sums)) == {"f32", "f64"} | ({"i64"} & set(elements(lines, sums)))
    assert set(elements(lines, '"aten.mm.default')) == {"bf16"}
    # What is left are the loss and its statistics, with at most a number for each token.
    lines = lowered(subject, f"{flags} {BF16} --reduce-dtype bf16")
    wide = [line for line in lines if re.search(sums, line) and "xf32" in line]
    assert all(f"tensor<{families.ROWS * families.LENGTH}xf32" in line for line in wide)


def test_llama_casts_little_more_than_its_buckets(exported):
    lines = lowered(exported(families.qwen3), f"dp=1 {BF16}")
    buckets, casts = (
        elements(lines, "hp.bucket")["f32"],
        elements(lines, "_to_copy.*(bf16.*f32|f32.*bf16)"),
    )
    # Cosines and sines, the sliding mask if any, and the gradients that meet in the tied table.
    assert sum(casts.values()) <= 2 * buckets + 6


def test_the_report_follows(exported):
    def sent(flags):
        report = exported(mixed.Gated).compile(f"fsdp=2 {flags}")
        sizes = {entry["kind"]: entry["bytes"] for entry in report["collectives"]}
        return sizes["all_gather"], sizes["reduce_scatter"], report["stages"][0]["state_bytes"]

    gathered, reduced, state = sent("")
    assert sent(BF16) == pytest.approx((gathered / 2, reduced, state), rel=0.02)
    assert sent("--reduce-dtype bf16") == (gathered, reduced / 2, state)


@pytest.mark.parametrize("schedule", ["gpipe", "1f1b", "interleaved", "zb-h1", "zbv", "auto"])
def test_every_pipeline_passes_the_verifier_for_gpus(exported, schedule):
    """It has shared weights, skipped stages, and collectives within the stages."""
    subject = exported(towers.ReadAgain)
    flags = f"pp=3,fsdp=2,tp=2 --microbatches 4 --schedule {schedule} --target cuda {BF16}"
    variants = [
        f"--transpose tower --transpose-share {share} --transpose-backward {backward}"
        for share in ("all", "first")
        for backward in ("recompute", "owner")
    ]
    for variant in ("", "--transpose inputs", *variants):
        assert subject.compile(f"{flags} {variant}")["target"] == "cuda"
