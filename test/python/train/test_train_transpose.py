"""MPipe Transpose trains as one device does, and moves only what it must."""

import pytest
import train_decoders as decoders
import train_families as families
import train_towers as towers
from train_harness import cases

TOWER = "--transpose tower"


def options(share, backward):
    return f"{TOWER} --transpose-share {share} --transpose-backward {backward}"


@cases(
    (towers.Trained, f"pp=3 --microbatches 8 --schedule 1f1b {options('all', 'recompute')}"),
    (towers.Trained, f"pp=2,fsdp=2 --microbatches 4 --schedule zb-h1 {options('all', 'owner')}"),
    (towers.Trained, f"pp=2 --microbatches 4 --schedule zbv {options('first', 'recompute')}"),
    (towers.Trained, f"pp=2,tp=2 --microbatches 4 --schedule gpipe {options('first', 'owner')}"),
    (towers.Trained, f"pp=4 --microbatches 2 {TOWER}"),
    (towers.Trained, "pp=2 --microbatches 4 --transpose inputs"),
    (towers.Frozen, f"pp=2,fsdp=2 --microbatches 4 --schedule interleaved {TOWER}"),
    (towers.PartlyFrozen, f"pp=2,fsdp=2 --microbatches 2 {options('all', 'owner')}"),
    (towers.ReadAgain, f"pp=3 --microbatches 4 {options('all', 'owner')}"),
    (towers.ReadAgain, f"pp=3 --microbatches 4 {options('all', 'recompute')}"),
    (towers.SharedActivation, f"pp=2 --microbatches 2 {TOWER}"),
    (towers.Weightless, f"pp=2,dp=2 --microbatches 4 {TOWER}"),
    (decoders.TiedOddVocabulary, "pp=2 --microbatches 4 --transpose embed,positions,layers.0"),
    (families.llava, "pp=2,fsdp=2 --microbatches 2 --transpose model.vision_tower"),
)
def test_transposed_blocks_train_alike(exported, model, flags):
    exported(model).check(flags)


def test_recomputing_draws_the_same_masks(exported):
    subject = exported(towers.Noisy)
    flags = f"pp=2 --microbatches 4 {options('all', 'recompute')}"
    subject.check(flags, expected=subject.on_one_rank)


def tower_flops(model):
    """Of its forward, for the whole batch."""
    return 2 * model.rows * model.length * model.hidden * (model.pixels + model.width)


def work(report):
    return sum(stage["flops"] for stage in report["stages"])


def test_a_frozen_tower_sends_no_parameters_and_runs_no_backward(exported):
    model, flags = towers.Heavy, "pp=2 --microbatches 4 --split layers.1"
    subject = exported(model)
    plain, transposed = subject.compile(flags), subject.check(f"{flags} {options('all', 'owner')}")
    assert transposed["transposed"] == ["tower"]
    # Each rank runs half of its forwards, and nothing else is added.
    assert work(transposed) == work(plain)
    moved = transposed["stages"][1]["flops"] - plain["stages"][1]["flops"]
    assert moved == tower_flops(model) / 2
    small = exported(towers.Frozen).compile(flags)
    assert work(transposed) - work(small) == tower_flops(model) - tower_flops(towers.Frozen)
    # A rank sends the residual or its gradient, and half of the tower's results.
    (sends,) = (each for each in transposed["collectives"] if each["kind"] == "send")
    activation = model.rows * model.length * model.width * 4
    assert sends["bytes"] <= 1.5 * activation + 4 < model.hidden * model.pixels * 4


def test_only_recomputing_repeats_the_forward(exported):
    subject, flags = exported(towers.Trained), "pp=2 --microbatches 4"
    plain = work(subject.compile(flags))
    assert work(subject.compile(f"{flags} {options('all', 'owner')}")) == plain
    for share, part in (("all", 1), ("first", 0.5)):
        repeated = work(subject.compile(f"{flags} {options(share, 'recompute')}")) - plain
        assert repeated == part * tower_flops(towers.Trained)


@pytest.mark.parametrize(
    ("model", "block", "verdict"),
    [(towers.Heavy, "tower", "gain"), (decoders.TiedOddVocabulary, "embed", "loss")],
)
def test_the_prediction_is_printed(exported, model, block, verdict):
    done = exported(model).attempt(f"pp=2 --microbatches 4 --schedule 1f1b --transpose {block}")
    assert f"a predicted {verdict}" in done.stderr


def test_the_prediction_is_against_a_plan_as_good_as_that_without_the_flag(exported):
    subject, flags = exported(towers.Heavy), "pp=2 --microbatches 4"
    plain, transposed = subject.compile(flags), subject.compile(f"{flags} {TOWER}")
    assert transposed["untransposed_seconds"] <= plain["loop_seconds"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("pp=2 --transpose layers.1", "--transpose layers.1: the block must depend only on"),
        ("pp=2 --transpose steeple", "--transpose steeple: no module"),
        (f"pp=2 {TOWER} --split tower.3", "the transposed block cannot be cut"),
        ("pp=2 --transpose-share all", "need --transpose MODULE"),
        (f"pp=2 {TOWER} --transpose-backward twice", "'recompute' or 'owner', not 'twice'"),
    ],
)
def test_refusals(exported, flags, message):
    assert message in exported(towers.Trained).refusal(flags)
