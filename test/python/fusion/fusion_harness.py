"""Runs one fused step of a model, and shows what it computed and which calls were in groups."""

import re
from dataclasses import dataclass
from math import inf, nan

import torch
from safetensors.torch import load_file, save_file
from train_harness import call

import hyperplan

# Where exp overflows, turns subnormal and vanishes, and where x^2 and x^3 overflow, among others.
SIZES = [0, 1e-45, 1e-39, 1e-20, 0.5, 1, 1.5, 2.5, 20, 88, 88.8, 100, 104.5, 1e15, 1e30, 3e38, inf]
EXTREMES = torch.tensor([nan, *SIZES, *(-float(size) for size in SIZES)])


class Watched(torch.nn.Module):
    """Keeps in buffers the tensors that `compute` gives by name. They need not be finite."""

    def __init__(self, compute, batch):
        super().__init__()
        self.compute = compute
        self.weight = torch.nn.Parameter(torch.ones(2))
        self.names = []
        for index, (name, value) in enumerate(compute(**batch).items()):
            self.names.append(name)
            self.register_buffer(f"kept{index}", torch.zeros(value.shape, dtype=value.dtype))

    def forward(self, **batch):
        for buffer, value in zip(self.buffers(), self.compute(**batch).values(), strict=True):
            buffer.copy_(value)
        return self.weight.sum()


@dataclass
class Step:
    gradients: dict
    state: dict
    # The targets of the calls inside groups, and of those outside.
    fused: set
    unfused: set


class Exported:
    def __init__(self, model, batch, folder):
        self.model, self.folder = model, folder
        hyperplan.export(model, batch, folder)
        save_file({name: value.clone() for name, value in batch.items()}, folder / "data")

    def step(self, flags="dp=1", run_flags="--check-kernels"):
        """`flags` are those of hp-opt, from the mesh on."""
        folder = self.folder
        plan, dumps = folder / "plan", folder / f"ir {flags}"
        done = call(
            "hp-opt",
            folder / "model.mlir",
            "--mesh",
            *flags.split(),
            "--dump-ir",
            dumps,
            "-o",
            plan,
        )
        assert done.returncode == 0, done.stderr
        inputs = ["--weights", folder, "--data", folder / "data", "--steps", 1, "--poison"]
        outputs = ["--dump-grads", folder / "gradients", "--save", folder / "saved"]
        done = call("hp-run", plan, *inputs, *outputs, *run_flags.split())
        assert done.returncode == 0, done.stderr
        if "--check-kernels" in run_flags:
            assert "runs of kernels agree" in done.stderr
            assert "slower ATen form" not in done.stderr
        state = load_file(folder / "saved" / "model.safetensors")
        if isinstance(self.model, Watched):
            state = {name: state[f"kept{index}"] for index, name in enumerate(self.model.names)}
        ir = max(dumps.rglob("*.mlir")).read_text()
        group = re.compile(r"hp\.fused.*?hp\.yield", re.DOTALL)
        fused, unfused = "".join(group.findall(ir)), group.sub("", ir)
        return Step(load_file(folder / "gradients"), state, targets_in(fused), targets_in(unfused))


def targets_in(ir):
    return set(re.findall(r'hp\.aten "\w+\.([\w.]+?)(?:\.default)?"', ir))


def differing(actual, expected, tolerance=0):
    """A mask of the elements that differ by more. Without a tolerance, a zero's sign counts."""
    assert actual.shape == expected.shape
    if not actual.is_floating_point():
        return actual != expected
    same = actual == expected
    if torch.is_tensor(tolerance):
        same |= ((actual.double() - expected.double()).abs() <= tolerance) & expected.isfinite()
    else:
        same &= actual.signbit() == expected.signbit()
    return ~(same | actual.isnan() & expected.isnan())
