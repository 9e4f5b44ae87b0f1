"""The reference ops that only the compiler makes agree with the ones that they stand for."""

import torch
from torch.testing import assert_close

from hyperplan import ops


def test_embedding():
    weight, tokens = torch.randn(5, 3, requires_grad=True), torch.tensor([[4, 1], [1, 2]])
    lookup, grad = (tokens, torch.arange(5), 5), torch.randn(2, 2, 3)
    expected = torch.embedding(weight, tokens, padding_idx=2)
    expected.backward(grad)
    assert_close(ops.embedding(weight.detach(), *lookup), expected)
    assert_close(ops.embedding_backward(grad, *lookup, 2), weight.grad)


def test_cross_entropy_sums():
    logits, labels = torch.randn(3, 5), torch.tensor([4, 0, 2])
    maximum = ops.row_maximum(logits)
    total, at_label = ops.cross_entropy_sums(logits, maximum, labels, -100, torch.arange(5), 5)
    expected = ops.cross_entropy(logits, labels, -100)
    assert_close(
        (total.log() - at_label, total.log() + maximum.double()), expected, rtol=1e-6, atol=1e-6
    )


def test_uniform_draws_what_the_kernel_draws():
    """RandomTest.cpp expects the same numbers."""
    positions, seed = torch.tensor([0, 1, 6, 2**34 + 3]), torch.tensor([0x123456789ABCDEF0, 7])
    drawn = ops.uniform([positions], [2**40], seed, 3) * 2**24
    assert drawn.tolist() == [5564702, 16202374, 11755267, 9885481]
