"""The layer around a boundary, and the ways into and out of the streams."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from hyperplan.mhc import HyperConnection, StreamState, enter_streams, leave_streams

WIDTH = 10


@pytest.fixture
def layers():
    torch.manual_seed(0)
    return nn.Sequential(*(HyperConnection(nn.Linear(WIDTH, WIDTH), WIDTH) for _ in range(3)))


def normal(x):
    return F.rms_norm(x, [WIDTH], eps=1e-6)


def test_entering_and_leaving_changes_nothing():
    embedding = torch.randn(2, 3, WIDTH)
    assert torch.equal(leave_streams(enter_streams(embedding)), embedding)


def test_leaving_mixes_once_more_and_sums():
    shapes = [(WIDTH,), (4, WIDTH), (4,), (4,), (4, 4)]
    y, x, pre, post, mix = state = StreamState(*(torch.randn(5, *s).double() for s in shapes))
    mixed = mix.mT @ x + post[..., None] * y[:, None]
    assert_close(leave_streams(state), (pre[..., None] * mixed).sum(1))


def test_new_layers_are_a_plain_residual_but_for_alpha(layers):
    expected = embedding = torch.randn(2, 3, WIDTH)
    for layer in layers:
        assert layer.alpha.tolist() == pytest.approx([0.01] * 3)
        nn.init.zeros_(layer.alpha)
        expected = expected + layer.block(normal(expected))
    found = leave_streams(layers(enter_streams(embedding)))
    # Each divisor of the mixing matrix has hc_eps added.
    assert_close(normal(found), normal(expected), rtol=0, atol=2e-5)


def test_new_layers_make_the_streams_differ(layers):
    streams = layers(enter_streams(torch.randn(3, WIDTH))).x
    assert streams.std(1).mean() > 1e-3


def test_coefficients_stay_float32_beside_bfloat16_streams(layers):
    embedding = torch.randn(3, WIDTH)
    expected = leave_streams(layers(enter_streams(embedding)))
    state = layers.bfloat16()(enter_streams(embedding.bfloat16()))
    assert [part.dtype for part in state] == [torch.bfloat16] * 2 + [torch.float32] * 3
    found = leave_streams(state)
    assert (found - expected).norm() < 0.02 * expected.norm()
    found.sum().backward()
    assert all(parameter.grad.abs().sum() > 0 for parameter in layers.parameters())


def test_autocast_leaves_the_streams_wide(layers):
    with torch.autocast("cpu"):
        state = layers(enter_streams(torch.randn(3, WIDTH)))
    assert {part.dtype for part in state} == {torch.float32}


def test_further_arguments_reach_the_block():
    layer, other = HyperConnection(nn.Bilinear(WIDTH, 2, WIDTH), WIDTH), torch.randn(3, 2)
    embedding = torch.randn(3, WIDTH)
    assert_close(
        layer(enter_streams(embedding), input2=other).y, layer.block(normal(embedding), other)
    )
