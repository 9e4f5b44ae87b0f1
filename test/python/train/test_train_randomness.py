"""Random numbers follow the seed, the step and the element, and never the plan."""

import pytest
import torch
import train_decoders as decoders
import train_families as families
import train_models as models
from train_harness import STEPS, cases


@cases(
    (models.Noisy, "dp=2,fsdp=2 --microbatches 2"),
    (decoders.Dropout, "fsdp=2 --microbatches 2"),
    (decoders.Dropout, "cp=2,tp=2"),
    (families.gpt2_with_dropout, "dp=2,tp=2"),
)
def test_every_mesh_trains_as_one_rank_does(exported, model, flags):
    subject = exported(model)
    subject.check(flags, expected=subject.on_one_rank)


def test_the_mask_is_dropout(exported):
    subject, rate = exported(models.DropoutMask), models.DropoutMask.rate
    training = subject.train("fsdp=2 --microbatches 2", "--lr=0")
    mask = training.gradients["weight"]
    assert torch.equal(mask, subject.on_one_rank.gradients["weight"])
    assert mask.unique().tolist() == pytest.approx([0, 1 / (1 - rate)])
    assert (mask == 0).float().mean().item() == pytest.approx(rate, abs=0.03)
    # The forward used the backward's mask, and no two rows or steps share one.
    assert training.losses[0] == pytest.approx((mask * training.state["weight"]).sum().item())
    assert len(mask.flatten(0, 1).unique(dim=0)) == 8 * 6
    assert len(set(training.losses)) == STEPS
    assert not torch.equal(mask, subject.train("dp=1", "--seed=1").gradients["weight"])
