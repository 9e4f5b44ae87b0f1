"""Hyper-connections export as one op each way."""

import pytest
import torch
from exported_step import export, export_and_compare
from torch import nn
from transformers.models.deepseek_v4 import modeling_deepseek_v4 as deepseek

from hyperplan.mhc import HyperConnection, enter_streams, leave_streams

WIDTH = 6


def weighed(*tensors):
    flat = torch.cat([tensor.float().flatten() for tensor in tensors])
    return (flat * torch.arange(len(flat)).cos()).sum()


def fused(step):
    return [target.split(".")[1] for target in step.targets if "mhc" in target]


class TwoLayers(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(HyperConnection(nn.Linear(WIDTH, WIDTH), WIDTH) for _ in "ab")

    def forward(self, x):
        return weighed(leave_streams(self.layers[1](self.layers[0](enter_streams(x)))))


def test_a_boundary_is_one_op_each_way():
    step = export_and_compare(TwoLayers(), {"x": torch.randn(2, 3, WIDTH)})
    assert fused(step) == ["mhc_boundary"] * 2 + ["mhc_boundary_backward"] * 2
    modules = [op.module for op in step.ops if "mhc" in (op.target or "")]
    assert modules == ["layers.0", "layers.1", "layers.1", "layers.0"]


class Site(nn.Module):
    def __init__(self, site_class=deepseek.DeepseekV4HyperConnection, used=slice(3), **settings):
        super().__init__()
        self.site = site_class(deepseek.DeepseekV4Config(hidden_size=WIDTH, **settings))
        self.scale, self.used = nn.Parameter(torch.empty(WIDTH)), used
        for parameter in self.parameters():
            nn.init.normal_(parameter, std=0.5)

    def forward(self, x):
        return weighed(*self.site(x * self.scale)[self.used])

    def batch(self):
        return {"x": torch.randn(2, 3, self.site.hc_mult, WIDTH, dtype=self.scale.dtype)}


@pytest.mark.parametrize(
    "settings",
    [{}, {"hc_sinkhorn_iters": 2, "hc_eps": 0.1, "rms_norm_eps": 0.5}, {"used": slice(1, 2)}],
    ids=["default", "configured", "one result"],
)
def test_deepseeks_module_is_one_op_each_way(settings):
    model = Site(**settings)
    step = export_and_compare(model, model.batch())
    assert fused(step) == ["mhc_collapse", "mhc_collapse_backward"]
    assert sum(op.module == "site" for op in step.ops if op.target) == 2
    assert "forward" not in vars(model.site)


def test_deepseeks_module_in_bfloat16_keeps_its_coefficients_wide():
    model = Site().bfloat16()
    [forward] = export(model, model.batch()).find("hyperplan.mhc_collapse.default")
    assert [dtype for _, dtype in forward.types[:3]] == [torch.float32] * 2 + [torch.bfloat16]


class Halved(deepseek.DeepseekV4HyperConnection):
    def forward(self, hidden_streams):
        return super().forward(hidden_streams / 2)


def hooked():
    model = Site()
    model.site.input_norm.register_forward_hook(lambda module, args, output: output.tanh())
    return model


@pytest.mark.parametrize(
    "make",
    [lambda: Site(hc_mult=2), lambda: Site(Halved), hooked],
    ids=["two streams", "subclass", "hook"],
)
def test_any_other_formula_is_traced_as_written(make):
    model = make()
    assert fused(export_and_compare(model, model.batch())) == []
