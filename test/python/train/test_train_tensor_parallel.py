"""tp and cp train as one device does, alone and with the other axes, and share out the work."""

import re

import pytest
import train_decoders as decoders
import train_families as families
import train_models as models
from train_harness import STEPS, Subject, cases, flops


@cases(
    (decoders.Decoder, "tp=4"),
    (decoders.Decoder, "fsdp=2,cp=2,tp=2 --microbatches 2"),
    (decoders.Fused, "dp=2,tp=2"),
    (decoders.FusedGroups, "fsdp=2,tp=2"),
    (decoders.TiedOddVocabulary, "tp=2,fsdp=2 --microbatches 2"),
    (decoders.Window, "cp=4"),
    (decoders.Padding, "dp=2,cp=2"),
    (decoders.Documents, "cp=2,tp=2"),
)
def test_sizes_that_divide_train_alike_and_repeat_no_work(exported, model, flags):
    subject = exported(model)
    assert flops(subject.check(flags)) <= 1.05 * flops(subject.compile("dp=1"))


@cases(
    (decoders.TwoKvHeads, "tp=4"),
    (decoders.FusedGroups, "tp=4"),
    (decoders.ThreeKvHeads, "tp=2 --microbatches 2"),
    (decoders.ThreeHeads, "fsdp=2,tp=2"),
    (decoders.ThreeHeads, "tp=4"),
    (decoders.OddLength, "cp=2,tp=2"),
    (families.gpt2, "fsdp=2,tp=2"),
    (families.llama, "cp=2,tp=2 --microbatches 2"),
    (families.qwen3, "tp=2"),
    (families.gemma3, "cp=2,tp=2"),
    (families.bert, "dp=2,tp=2"),
    (families.t5, "tp=2"),
    (families.vit, "tp=2"),
    (families.whisper, "tp=2"),
    (families.llava, "fsdp=2,tp=2"),
    (families.resnet, "dp=2,tp=2"),
)
def test_other_sizes_train_alike_and_share_most_work(exported, model, flags):
    subject = exported(model)
    assert flops(subject.check(flags)) <= 1.5 * flops(subject.compile("dp=1"))


@cases(
    (models.OneRow, "tp=4 --place last.weight=tp:shard(0)"),
    (models.AcrossFeatures, "tp=2 --place first.*=tp:shard(0) --place last.weight=tp:shard(1)"),
    (models.Regularised, "fsdp=2,tp=2 --microbatches 2 --place *=tp:shard(0)"),
    (models.Idle, "fsdp=2,tp=2 --place layers.*.weight=tp:shard(1)"),
    (models.TiedTable, "fsdp=2,tp=2 --place head.weight=tp:shard(0)"),
    (decoders.Fused, "tp=2 --place *.qkv.0.weight=tp:shard(0) --place *.down.*=tp:replicate"),
    (decoders.TiedOddVocabulary, "cp=2,tp=2 --place *.weight=tp:shard(-1)"),
)
def test_pinned_parameters_train_alike(exported, model, flags):
    exported(model).check(flags)


def test_a_pinned_activation_trains_alike(tmp_path):
    subject, hidden = Subject(models.AcrossFeatures, tmp_path), "tensor<8x5xf32>"
    flags, ir = "dp=2,tp=2 --place *=tp:replicate", tmp_path / "model.mlir"
    before = subject.compile(flags)
    # An uneven split that the compiler would not choose.
    pin = f"hp.pin %tanh to <[8, tp(2) * 3 of 5]> along <tp(2)> : {hidden} -> {hidden}"
    line = r'(%\w+)( = hp.aten "aten.tanh.default".*)'
    ir.write_text(re.sub(line, rf"%tanh\2\n\1 = {pin}", ir.read_text()))
    assert subject.check(flags)["collectives"] != before["collectives"]


def test_a_pin_decides_what_a_rank_stores(exported):
    def state_bytes(flags):
        return exported(decoders.Decoder).compile(flags)["stages"][0]["state_bytes"]

    whole = state_bytes("dp=1")
    assert state_bytes("tp=2 --place *=tp:replicate") == whole
    assert state_bytes("tp=2 --place *=tp:shard(0)") == whole // 2


@pytest.mark.parametrize(
    ("pin", "named"),
    [("nothing.*=tp:shard(0)", "nothing.*"), ("first.bias=tp:shard(1)", "first.bias")],
)
def test_a_pin_that_fits_nothing_is_refused(exported, pin, named):
    assert named in exported(models.Regression).refusal(f"tp=2 --place {pin}")


def test_the_norm_counts_split_and_replicated_gradients_once(exported):
    pins = "--place split=tp:shard(0) --place whole=tp:replicate"
    training = exported(models.ThreeFourTwelve).train(f"fsdp=2,tp=2 {pins}")
    assert training.norms == pytest.approx([13] * STEPS)
