"""Random ops become pure functions of the seed, the step, the op and the element's index."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from exported_step import export, export_formula
from torch import nn
from torch.utils.checkpoint import checkpoint

from hyperplan import ops
from hyperplan.philox import philox

ONES = {"x": torch.ones(64, 256)}


class Probe(nn.Module):
    """For a function that multiplies by random factors, the gradient is those factors."""

    def __init__(self, function):
        super().__init__()
        self.function, self.weight = function, nn.Parameter(torch.rand(64, 256))

    def forward(self, x):
        return self.function(self.weight * x).sum()


@pytest.mark.parametrize(
    ("function", "mean", "variance"),
    [
        (lambda h: F.dropout(h, 0.2), 1, 0.25),
        (lambda h: F.dropout(h, 0.2, inplace=True), 1, 0.25),
        (lambda h: F.dropout(F.dropout(h, 0.5), 0.5), 1, 3),
        (lambda h: F.dropout(h, 1.0), 0, 0),
        (lambda h: F.dropout1d(h.view(64, 128, 2), 0.2), 1, 0.25),
        (lambda h: torch.native_dropout(h, 0.2, True)[0], 1, 0.25),
        (lambda h: checkpoint(F.dropout, h, 0.2, use_reentrant=False), 1, 0.25),
        (lambda h: checkpoint(F.dropout, h, 0.2, use_reentrant=True), 1, 0.25),
        (lambda h: h * torch.rand(h.shape), 0.5, 1 / 12),
        (lambda h: h * torch.empty_like(h).uniform_(1, 4), 2.5, 0.75),
        (lambda h: h * torch.randn_like(h), 0, 1),
        (lambda h: h * torch.empty_like(h).normal_(2, 0.5), 2, 0.25),
        (lambda h: h * torch.normal(torch.ones_like(h), 0.5), 1, 0.25),
        (lambda h: h * torch.empty_like(h).exponential_(2), 0.5, 0.25),
        (lambda h: h * F.gumbel_softmax(torch.zeros(64, 256, 4), hard=True)[..., 0], 0.25, 0.1875),
        (lambda h: h * torch.rand(h.shape, generator=torch.default_generator), 0.5, 1 / 12),
        (lambda h: h * torch.bernoulli(torch.full_like(h, 0.1)), 0.1, 0.09),
        (lambda h: h * torch.empty_like(h).bernoulli_(0.9), 0.9, 0.09),
    ],
)
def test_distribution(function, mean, variance):
    model = Probe(function)
    outcome = export(model, ONES).run(ONES)
    factors = outcome.gradients["weight"]
    assert factors.mean().item() == pytest.approx(mean, abs=0.04 * variance**0.5)
    assert factors.var().item() == pytest.approx(variance, rel=0.08)
    # The backward has seen the numbers of the forward.
    torch.testing.assert_close(outcome.loss, (factors * model.weight).sum(), rtol=1e-4, atol=1e-2)


def test_masks_follow_the_seed_and_the_step():
    step = export(Probe(lambda h: F.dropout(h, 0.5)), ONES)
    first, again, *others = (
        step.run(ONES, *at).gradients["weight"] for at in [(0, 0), (0, 0), (1, 0), (0, 1)]
    )
    assert torch.equal(first, again)
    assert all(0.45 < (first != other).float().mean() < 0.55 for other in others)


def test_dropout_of_a_scalar():
    step = export_formula(lambda _, h: F.dropout(h.sum(), 0.5))
    assert len(step.find("hyperplan.dropout.default")) == 2


def test_dropout_inside_pytorchs_own_layers_stores_no_mask():
    layer = nn.TransformerEncoderLayer(6, 2, 8, dropout=0.1)
    step = export_formula(lambda model, h: model.layer(h), (3, 4, 6), layer=layer)
    assert len(step.find("hyperplan.dropout.default")) == 2 * 4
    assert "hyperplan.uniform.default" not in step.targets


def test_a_layer_that_is_dropped_at_rate_zero_is_no_branch():
    step = export_formula(lambda _, h: h if torch.rand([]) < 0.0 else h.sin())
    assert "aten.sin.default" in step.targets
    assert not step.find("seed")


def test_a_part_draws_what_the_whole_draws_there():
    seed, rows, columns = torch.tensor([5, 2]), torch.tensor([3, 0]), torch.tensor([1, 2, 6])
    whole = ops.uniform([torch.arange(4), torch.arange(7)], [4, 7], seed, 1)
    assert torch.equal(ops.uniform([rows, columns], [4, 7], seed, 1), whole[rows][:, columns])


def test_philox_gives_its_published_answer_for_zeros():
    words = philox([np.zeros(1, np.uint64)] * 4, 0)
    assert [word.item() for word in words] == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]
