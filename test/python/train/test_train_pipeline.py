"""pp trains as one device does under every schedule, and with the other axes."""

import pytest
import train_decoders as decoders
import train_families as families
import train_models as models
from train_harness import cases


def sent(report):
    return sum(each["bytes"] for each in report["collectives"] if each["kind"] == "send")


def stages_of(report, prefix):
    return {each["stage"] for each in report["parameters"] if each["name"].startswith(prefix)}


@cases(
    (decoders.Deep, "pp=2"),
    (decoders.Deep, "pp=3 --microbatches 4 --schedule gpipe"),
    (decoders.Deep, "pp=4 --microbatches 2 --schedule 1f1b"),
    (decoders.Deep, "pp=3 --microbatches 8 --schedule interleaved --chunks 3"),
    (decoders.Deep, "pp=3 --microbatches 8 --schedule zb-h1"),
    (decoders.Deep, "pp=3 --microbatches 4 --schedule zbv"),
    (decoders.Deep, "fsdp=2,pp=2 --microbatches 4"),
    (decoders.Documents, "pp=2,cp=2 --microbatches 2 --schedule zbv"),
    (decoders.TiedOddVocabulary, "pp=2,fsdp=2,tp=2 --microbatches 2 --schedule interleaved"),
    (models.TiedTable, "pp=4 --microbatches 4"),
    (models.FewLabels, "pp=2,dp=2 --microbatches 3"),
    (models.Idle, "pp=4 --microbatches 2 --schedule zb-h1"),
    (models.Regularised, "pp=2 --microbatches 2"),
    (models.Buffers, "pp=2 --microbatches 2"),
    (models.BatchNorm, "pp=2,dp=2"),
    (families.gpt2, "pp=2,fsdp=2 --microbatches 2"),
    (families.t5, "pp=4 --microbatches 4"),
)
def test_pipelines_train_alike(exported, model, flags):
    exported(model).check(flags)


def test_dropout_does_not_follow_the_schedule(exported):
    subject = exported(decoders.Dropout)
    subject.check("pp=2,dp=2 --microbatches 2", expected=subject.on_one_rank)


def test_stages_repeat_no_work_and_share_it_evenly(exported):
    subject = exported(decoders.Deep)
    whole = subject.compile("dp=1 --microbatches 4")["stages"][0]["flops"]
    report = subject.compile("pp=2 --microbatches 4 --schedule 1f1b")
    shares = [stage["flops"] / whole for stage in report["stages"]]
    assert sum(shares) == pytest.approx(1)
    assert max(shares) < 0.6


@pytest.mark.parametrize("model", [models.CostlyFront, models.CostlyTail])
def test_work_without_weights_is_balanced_and_not_repeated(exported, model):
    subject = exported(model)
    whole = subject.compile("dp=1")["stages"][0]["flops"]
    shares = [stage["flops"] / whole for stage in subject.check("pp=2 --microbatches 4")["stages"]]
    assert sum(shares) == pytest.approx(1)
    assert max(shares) < 0.65


def test_given_cuts_are_kept(exported):
    report = exported(decoders.Deep).check("pp=3 --microbatches 2 --split layers.1,layers.4")
    stages = [stages_of(report, f"layers.{index}.") for index in range(5)]
    assert stages == [{0}, {1}, {1}, {1}, {2}]


def test_only_the_residual_crosses_a_cut(exported):
    model = decoders.Deep
    report = exported(model).compile("pp=2 --microbatches 4 --split layers.2")
    residual = model.rows * model.length * model.width * 4
    assert residual <= sent(report) <= residual + 4  # The loss goes to the first rank.


def test_fsdp_communicates_no_more_often_for_more_microbatches(exported):
    def counts(microbatches):
        flags = f"pp=2,fsdp=2 --microbatches {microbatches} --split layers.2"
        collectives = exported(decoders.Deep).compile(flags)["collectives"]
        return {each["kind"]: each["count"] for each in collectives if each["axes"] == ["fsdp"]}

    assert counts(2).keys() >= {"all_gather", "reduce_scatter"}
    assert counts(4) == counts(2)


def test_1f1b_holds_fewer_activations_than_gpipe(exported):
    def activations(schedule):
        flags = f"pp=2 --microbatches 8 --split layers.2 --schedule {schedule}"
        stage = exported(decoders.Deep).compile(flags)["stages"][0]
        return stage["peak_bytes"] - stage["state_bytes"]

    assert activations("1f1b") < activations("gpipe")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("pp=1000", "use fewer pipeline ranks"),
        ("pp=2 --schedule zigzag", "'zbv' or 'auto', not 'zigzag'"),
        ("pp=2 --split layers.9", "--split layers.9: no module"),
        ("pp=3 --split layers.3,layers.1", "--split layers.1: the stage before it would be empty"),
        ("pp=3 --split layers.1", "--split makes 2 stages"),
        ("pp=2 --schedule 1f1b --chunks 2", "--chunks asks for 2"),
        ("dp=2 --schedule 1f1b", "need a pipeline"),
    ],
)
def test_refusals(exported, flags, message):
    assert message in exported(decoders.Deep).refusal(flags)
