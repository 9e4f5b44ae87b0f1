"""dp, fsdp, HSDP and micro-batches train as one device does."""

import inspect

import pytest
import torch
import train_decoders as decoders
import train_families as families
import train_models as models
from train_harness import STEPS, cases, flops


@cases(
    (models.Regression, "dp=1"),
    (models.Regression, "fsdp=2,dp=2"),
    (models.OneRow, "fsdp=4"),
    (models.FiveOfTheRows, "fsdp=4"),
    (models.PendingSums, "dp=2,fsdp=2"),
    (models.Extremes, "fsdp=2"),
    (models.Centred, "dp=2"),
    (models.Standardised, "fsdp=2 --microbatches 2"),
    (models.PickedColumns, "dp=2 --microbatches 2"),
    (models.Contrastive, "fsdp=2"),
    (models.Sorted, "dp=2"),
    (models.Regularised, "dp=2"),
    (models.Regularised, "dp=2,fsdp=2 --microbatches 2"),
    (models.RowWeights, "fsdp=2"),
    (models.RowWeights, "dp=2 --microbatches 2"),
    (models.NormedInputs, "dp=2"),
    (models.Idle, "fsdp=2"),
    (models.Idle, "dp=2,fsdp=2 --microbatches 2"),
    (models.SharedGradients, "dp=2"),
    (models.SharedGradients, "fsdp=2 --microbatches 2"),
    (models.MixedWidths, "fsdp=2"),
    (models.Buffers, "dp=1"),
    (models.Buffers, "fsdp=2 --microbatches 2"),
    (models.BatchNorm, "dp=2,fsdp=2"),
    (models.FrozenBatchNorm, "fsdp=2 --microbatches 2"),
    (models.ChannelsLast, "dp=2"),
    (models.TiedTable, "fsdp=4"),
    (models.TiedTable, "fsdp=2 --microbatches 2 --bucket-size 1"),
    (models.TiedTable, "dp=2,fsdp=2 --microbatches 2 --keep-gathered"),
    (models.FewLabels, "dp=1 --microbatches 3"),
    (models.FewLabels, "fsdp=3 --microbatches 2"),
    (models.WeightedLabels, "dp=2 --microbatches 3"),
)
def test_small_case(exported, model, flags):
    exported(model).check(flags)


@cases(
    (decoders.Deep, "fsdp=2"),
    (decoders.Deep, "fsdp=2 --keep-gathered"),
    (decoders.Deep, "dp=2,fsdp=2 --microbatches 2"),
    (families.gpt2, "fsdp=2 --microbatches 2"),
    (families.llama, "fsdp=2 --microbatches 2"),
    (families.llava, "dp=2 --microbatches 2"),
)
def test_transformer_trains_alike_and_repeats_no_work(exported, model, flags):
    subject = exported(model)
    assert flops(subject.check(flags)) == pytest.approx(flops(subject.compile("dp=1")), rel=0.01)


def test_the_norm_counts_each_element_once(exported):
    training = exported(models.ThreeFourTwelve).train("dp=2,fsdp=2")
    assert training.norms == pytest.approx([13] * STEPS)


@cases((decoders.Dropout, "fsdp=4"))
def test_two_runs_give_the_same_bits(exported, model, flags):
    subject = exported(model)
    first = subject.train(flags)
    plan = subject.plan.read_bytes()
    second = subject.train(flags)
    assert subject.plan.read_bytes() == plan
    torch.testing.assert_close(vars(first), vars(second), rtol=0, atol=0)


def line_of(model, text):
    lines, first = inspect.getsourcelines(model)
    (offset,) = (index for index, line in enumerate(lines) if text in line)
    return f"train_models.py:{first + offset}"


def test_an_op_without_a_rule_is_gathered_with_a_warning(exported):
    subject, line = exported(models.Renormed), line_of(models.Renormed, ".renorm(")
    assert f"{line}: warning: 'aten.renorm.default'" in subject.attempt("fsdp=2").stderr
    (fallback,) = subject.check("fsdp=2", fallbacks=["aten.renorm.default"])["fallbacks"]
    assert fallback["location"].endswith(line)
    assert fallback["bytes"] == 8 * 5 * 4
    assert "warning" not in subject.attempt("dp=1 --strict").stderr


@pytest.mark.parametrize(
    ("flags", "remedy"),
    [("fsdp=2 --strict", "drop --strict"), ("dp=1 --microbatches 2", "--microbatches 1")],
)
def test_an_op_without_a_rule_is_refused(exported, flags, remedy):
    said = exported(models.Renormed).refusal(flags)
    assert f"{line_of(models.Renormed, '.renorm(')}: error: 'aten.renorm.default'" in said
    assert remedy in said


@pytest.mark.parametrize(
    ("model", "culprit"),
    [
        (models.Centred, ".mean(0)"),
        (models.PendingSums, ".sum(0)"),
        (models.Sorted, ".sort(0)"),
        (models.BatchNorm, "self.features(images)"),
    ],
)
def test_microbatches_refuse_a_model_that_mixes_samples(exported, model, culprit):
    said = exported(model).refusal("dp=2 --microbatches 2")
    assert f"{line_of(model, culprit)}: error: " in said
    assert "mixes the samples of a batch" in said
