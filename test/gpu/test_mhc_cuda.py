"""hyperplan.mhc_boundary on CUDA tensors, against its formula in float64. run.sh runs this."""

import itertools
import unittest

import torch
from formula import INPUTS, OUTPUTS, both_ways, mix_streams, random_problem, read_streams

from hyperplan import mhc_boundary

NAMES = (*OUTPUTS, *(f"grad_{name}" for name in INPUTS))
DTYPES = (torch.bfloat16, torch.float32)
# By the type of the streams and of the result. Rounding to bfloat16 alone gives 1.7e-3.
TOLERANCES = {
    (torch.bfloat16, torch.bfloat16): 2.5e-3,
    (torch.bfloat16, torch.float32): 2e-5,
    (torch.float32, torch.float32): 2e-6,
}


def errors(inputs, upstream):
    """Each result, and its error relative to its norm."""
    results = both_ways(mhc_boundary, inputs, upstream)

    def exact(y, x, pre, post, mix, *parameters):
        # A stream may round either way, so the rest goes on from the kernel's.
        new_x = mix_streams(y, x, post, mix)
        rounded = new_x + (results[0] - new_x).detach()
        *coefficients, block_input = read_streams(rounded, pre, *parameters)
        # The gradient of the norm's scale is defined by `block_input` as it was rounded. This adds
        # zero, with the difference as its gradient.
        log_scale = -0.5 * ((pre[..., None] * rounded).sum(-2).square().mean(-1, True) + 1e-6).log()
        zero = (results[4] - block_input).detach() * (log_scale - log_scale.detach())
        return new_x, *coefficients, block_input + zero

    wide = [[None if t is None else t.double() for t in group] for group in (inputs, upstream)]
    for name, got, want in zip(NAMES, results, both_ways(exact, *wide), strict=True):
        assert got.shape == want.shape, name
        yield name, got, ((got - want).norm() / want.norm().clamp(min=1e-30)).item()


def assert_agrees(inputs, upstream):
    for name, result, error in errors(inputs, upstream):
        assert error <= TOLERANCES[inputs[1].dtype, result.dtype], f"{name} is off by {error:.1e}"


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


class BoundaryTest(unittest.TestCase):
    def test_sizes(self):
        # The last width has more slices than a GPU has processors.
        sizes = [
            (0, 64),
            (1, 64),
            (3001, 100),
            (515, 1001),
            (2051, 7168),
            (70001, 256),
            (19, 50000),
        ]
        for (tokens, width), dtype in itertools.product(sizes, DTYPES):
            with self.subTest(tokens=tokens, width=width, dtype=dtype):
                assert_agrees(*random_problem(tokens, width, dtype))

    def test_float32_gain(self):
        inputs, upstream = random_problem(300, 2048, torch.bfloat16)
        assert_agrees([*inputs[:-1], inputs[-1].float()], upstream)

    def test_unused_outputs(self):
        for used, dtype in itertools.product(OUTPUTS, DTYPES):
            inputs, upstream = random_problem(100, 520, dtype)
            only = [g if name == used else None for name, g in zip(OUTPUTS, upstream, strict=True)]
            with self.subTest(used=used, dtype=dtype):
                assert_agrees(inputs, only)

    def test_layout_does_not_matter(self):
        def scattered(tensor):
            return torch.stack([tensor, tensor], -1)[..., 0]

        def misaligned(tensor):
            return tensor.new_empty(tensor.numel() + 1)[1:].view_as(tensor).copy_(tensor)

        for layout, dtype in itertools.product((scattered, misaligned), DTYPES):
            with self.subTest(layout=layout.__name__, dtype=dtype):
                inputs, upstream = random_problem(100, 520, dtype)
                assert_agrees(list(map(layout, inputs)), list(map(layout, upstream)))

    def test_a_rerun_gives_the_same_bits(self):
        for dtype in DTYPES:
            problem = random_problem(4099, 4096, dtype)
            first = both_ways(mhc_boundary, *problem)
            for _ in range(10):
                assert_same(both_ways(mhc_boundary, *problem), first)

    def test_a_graph_captures_it_on_its_own_stream(self):
        inputs, upstream = random_problem(100, 520, torch.bfloat16)
        both_ways(mhc_boundary, inputs, upstream)  # loads the library
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            replayed = both_ways(mhc_boundary, inputs, upstream)
        inputs[1].normal_()
        graph.replay()
        assert_same(replayed, both_ways(mhc_boundary, inputs, upstream))

    def test_torch_compile_runs_the_same_kernels(self):
        problem = random_problem(100, 520, torch.bfloat16)
        compiled = torch.compile(mhc_boundary, fullgraph=True)
        assert_same(both_ways(compiled, *problem), both_ways(mhc_boundary, *problem))

    def test_bad_operands_are_named(self):
        inputs, _ = random_problem(3, 16, torch.float32)
        with self.assertRaisesRegex(RuntimeError, "'gain' is on cpu, but 'x' is on cuda"):  # noqa: PT027
            mhc_boundary(*inputs[:-1], inputs[-1].cpu())
        with self.assertRaisesRegex(RuntimeError, "'x' is Double on cuda"):  # noqa: PT027
            mhc_boundary(*(tensor.double() for tensor in inputs))


class LargeTest(unittest.TestCase):
    """It needs the GPU's memory to itself."""

    def test_offsets_past_32_bits(self):
        tokens, width, last = 2**17 + 64, 8192, 64
        if torch.cuda.get_device_properties().total_memory < 60e9:
            self.skipTest("it needs 60 GB")
        inputs, upstream = random_problem(tokens, width, torch.bfloat16)
        whole = [
            result[-last:].clone() for result in both_ways(mhc_boundary, inputs, upstream)[:10]
        ]
        tails = [tensor[-last:] for tensor in inputs[:5]] + inputs[5:]
        alone = both_ways(mhc_boundary, tails, [tensor[-last:] for tensor in upstream])
        for name, got, want in zip(NAMES, whole, alone, strict=False):
            assert (got - want).float().norm() <= 2**-8 * want.float().norm(), name


if __name__ == "__main__":
    unittest.main()
