"""Random fused groups compute what ATen does. HP_FUSION_SEEDS=N tries N seeds."""

import os

import pytest
import torch
from fusion_harness import EXTREMES, Exported, Watched, differing
from fusion_programs import EXACT, SMOOTH, Program

seeds = pytest.mark.parametrize("seed", range(int(os.environ.get("HP_FUSION_SEEDS", "4"))))


def with_extremes(shape, share):
    extremes = EXTREMES[torch.randint(len(EXTREMES), shape)]
    return extremes.where(torch.rand(shape) < share, torch.randn(shape))


@seeds
def test_exact_ops_give_the_same_values_of_any_input(seed, tmp_path):
    torch.manual_seed(seed)
    program = Program(seed, EXACT, 9)
    print(program)
    dtype = torch.bfloat16 if seed % 3 == 2 else torch.float32
    weights = [torch.randn(shape).to(dtype) for shape in program.weight_shapes]
    batch = {name: with_extremes(program.shape, 0.1).to(dtype) for name in "ab"}
    model = Watched(lambda a, b: program(a, b, weights), batch)
    step = Exported(model, batch, tmp_path).step()
    assert len(step.fused) >= 5
    for name, expected in program(*batch.values(), weights).items():
        assert not differing(step.state[name], expected, torch.tensor(0)).any(), name


class Trained(torch.nn.Module):
    def __init__(self, program):
        super().__init__()
        self.program = program
        self.start = torch.nn.Parameter(torch.randn(program.shape[1:]))
        self.weights = torch.nn.ParameterList(map(torch.randn, program.weight_shapes))

    def forward(self, a, b, slopes):
        outputs = self.program(a * self.start, b + self.start, list(self.weights))
        return sum((value.tanh() * slopes).sum() for value in outputs.values())


@seeds
def test_gradients_are_those_of_pytorch(seed, tmp_path):
    torch.manual_seed(seed)
    program = Program(seed, SMOOTH, 13)
    mesh = ["dp=1", "dp=1 --microbatches 2", "fsdp=2", "dp=1"][seed % 4]
    print(f"--mesh {mesh}\n{program}")
    model = Trained(program)
    batch = {name: torch.randn(program.shape) for name in ("a", "b", "slopes")}
    step = Exported(model, batch, tmp_path).step(mesh)
    assert len(step.fused) >= 8
    model(**batch).backward()
    expected = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    largest = max(gradient.abs().max().item() for gradient in expected.values())
    torch.testing.assert_close(step.gradients, expected, rtol=0, atol=2e-5 * largest)


ROWS = {
    "sum": lambda x: x.sum(-1),
    "amax": lambda x: x.amax(-1),
    "softmax": lambda x: x.softmax(-1),
    "safe softmax": lambda x: torch.ops.aten._safe_softmax(x, -1),
    "log softmax": lambda x: x.log_softmax(-1),
    "layer norm": lambda x: torch.nn.functional.layer_norm(x, x.shape[-1:]),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_rows_that_hold_an_infinity_or_a_nan(dtype, tmp_path):
    def compute(x):
        return {
            f"{name} of {width}": -reduce(x[..., :width] * 2)
            for name, reduce in ROWS.items()
            for width in (3, 45)
        }

    torch.manual_seed(0)
    x = torch.randn(6, 46, 45)
    for rows, value in zip(x, [torch.nan, torch.inf, -torch.inf, 0, 1000], strict=False):
        rows.fill_diagonal_(value)
        rows[-1] = value
    batch = {"x": x.to(dtype)}
    step = Exported(Watched(compute, batch), batch, tmp_path).step()
    assert {"sum.dim_IntList", "_softmax"} <= step.fused
    tolerance = 1e-5 if dtype == torch.float32 else 2e-2
    torch.testing.assert_close(
        step.state, compute(**batch), rtol=tolerance, atol=tolerance, equal_nan=True
    )
