"""What cannot be exported is refused by its line, and nothing is written."""

import pytest
import torch
import torch.nn.functional as F
from exported_step import Formula
from torch import nn

import hyperplan

OUTSIDE = torch.zeros(6)


@torch.library.custom_op("export_test::double", mutates_args=())
def double(x: torch.Tensor) -> torch.Tensor:
    return x * 2


def refusal(module, batch, folder):
    with pytest.raises(hyperplan.HyperPlanError) as caught:
        hyperplan.export(module, batch, folder / "new" / "export")
    assert not list(folder.iterdir())
    return caught.value


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda m, h: h if h.sum() > 0 else -h, "reads a tensor's value"),
        (lambda m, h: h * h.max().item(), "reads a tensor's value"),
        (lambda m, h: h * h.detach().numpy().sum(), "reads a tensor's value"),
        (lambda m, h: h[: h.argmax()], "reads a tensor's value"),
        (lambda m, h: h * int(m.saved), "reads a tensor's value"),
        (lambda m, h: h if torch.rand([]) < 0.1 else -h, "reads a tensor's value"),
        (lambda m, h: h[h > 0], "depends on the data"),
        (lambda m, h: h.nonzero(), "'aten.nonzero.default' depends on the data"),
        (lambda m, h: h[torch.randperm(4)], "'aten.randperm.default' draws random"),
        (lambda m, h: h * torch.empty(6).cauchy_(), "'aten.cauchy.default' draws"),
        (lambda m, h: h * torch.randn(6, generator=torch.Generator()), "generator of the model's"),
        (lambda m, h: h.clone().normal_(generator=torch.Generator()), "generator of the model's"),
        (lambda m, h: torch.manual_seed(0) and h, "seeds or restores"),
        (lambda m, h: torch.set_rng_state(torch.get_rng_state()) or h, "seeds or restores"),
        (lambda m, h: torch.random.fork_rng()(F.dropout)(h), "seeds or restores"),
        (lambda m, h: F.ctc_loss(h, torch.ones(2).long(), [4], [2]), "does not support ctc_loss"),
        (lambda m, h: h @ h, r"shapes \[\[4, 6\], \[4, 6\]\]"),
        (lambda m, h: h.as_strided((2, 2), (1, 2)), "how a tensor lies in memory"),
        (lambda m, h: h.unfold(1, 2, 2).mul_(2), "writes to a view made by 'aten.unfold"),
        (lambda m, h: h * m.weight.data.clamp_(0, 1), "changes parameter 'weight'"),
        (lambda m, h: setattr(m.weight, "data", h), r"assigning to \.data"),
        (lambda m, h: h * OUTSIDE[1:].add_(1).sum(), "register_buffer"),
        (lambda m, h: setattr(m, "plain", m.plain + h[0]) or h, "nor a buffer: 'plain'"),
        (lambda m, h: setattr(m, "saved", h.detach().sin()) or h, "'saved' changes from"),
        (lambda m, h: h * m.count.add_(1).item(), "changes buffer 'count' and also reads"),
        (lambda m, h: h * m.stale[0], "keep its present value"),
        (lambda m, h: h * m.stale[1], "keep its present value"),
        (lambda m, h: h * double(h.detach()), "'export_test.double.default' is a custom op"),
        (lambda m, h: F.embedding(h.long(), h, sparse=True), "sparse"),
        (lambda m, h: h.to(torch.float8_e5m2).float(), "float8_e5m2"),
        (lambda m, h: m.missing(h), "AttributeError.*'missing'"),
    ],
)
def test_the_line_at_fault_is_named(function, cause, tmp_path):
    model = Formula(function, plain=torch.zeros(6), saved=nn.Buffer(torch.ones(())))
    model.count = nn.Buffer(torch.zeros(()), persistent=False)
    model.stale = [model.weight * 2, model.weight.detach()[0]]
    weight = model.weight
    error = refusal(model, model.batch(), tmp_path)
    with pytest.raises(hyperplan.HyperPlanError, match=cause):
        raise error
    assert str(error).startswith(f"{__file__}:{function.__code__.co_firstlineno}: error: ")
    assert "lambda m, h:" in str(error)
    assert model.weight is weight
    assert not OUTSIDE.any()


def test_the_module_at_fault_is_named(tmp_path):
    model = Formula(lambda m, h: m.inner(h), inner=nn.Sequential(nn.Identity(), nn.Linear(5, 2)))
    assert refusal(model, model.batch(), tmp_path).location.module == "inner.1"


class Returns(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.linear = function, nn.Linear(2, 3)

    def forward(self, x):
        return self.function(self.linear(x))


X = torch.ones(4, 2)


@pytest.mark.parametrize(
    ("module", "batch", "cause"),
    [
        (Returns(lambda y: y), {"x": X}, "of shape [4, 3], not one"),
        (Returns(lambda y: y.sum().long()), {"x": X}, "torch.int64"),
        (Returns(lambda y: (y.sum(), y)), {"x": X}, "returns tuple, which holds no loss"),
        (Returns(lambda y: y.sum().detach()), {"x": X}, "depends on no parameter"),
        (Returns(torch.sum).requires_grad_(False), {"x": X}, "has no parameter that requires"),
        (Returns(torch.sum).to("meta"), {"x": X}, "'linear.weight' is on the meta device"),
        (nn.LazyLinear(1), {"input": X}, "lazy module"),
        (Returns(torch.sum), {"y": X}, "unexpected keyword argument 'y'"),
        (Returns(torch.sum), {"x": X, "y": X[:3]}, "x [4, 2], y [3, 2]"),
        (Returns(torch.sum), {"x": X[0, 0]}, "positive number of rows"),
        (Returns(torch.sum), {"x": [1.0]}, "maps 'x' to a value of type list"),
        (Returns(torch.sum), {}, "empty"),
        (Returns(torch.sum), X, "Tensor, not a dict"),
        ({"x": X}, Returns(torch.sum), "dict, not a torch.nn.Module"),
    ],
)
def test_bad_model_or_batch(module, batch, cause, tmp_path):
    assert cause in refusal(module, batch, tmp_path).cause


def test_seeding_the_default_generator_itself(tmp_path):
    model = Formula(lambda m, h: torch.default_generator.manual_seed(0) and h)
    assert "seeds or restores" in refusal(model, model.batch(), tmp_path).cause


def test_a_post_accumulate_hook(tmp_path):
    model = Formula(lambda m, h: h)
    model.weight.register_post_accumulate_grad_hook(lambda weight: None)
    error = refusal(model, model.batch(), tmp_path)
    assert "'weight' has a post-accumulate hook" in error.cause
    assert "lambda weight: None" in str(error)


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize(
    "alias",
    [
        lambda weight: nn.Parameter(weight.t()),
        lambda weight: nn.Parameter(weight[-1, -1], requires_grad=False),
        lambda weight: nn.Buffer(weight.detach()[:, 2]),
    ],
)
def test_a_trained_parameter_that_shares_memory(alias, device, tmp_path):
    model = Formula(lambda m, h: h * m.other.sum()).to(device)
    model.other = alias(model.weight)
    assert "'weight' and 'other' are distinct" in refusal(model, model.batch(), tmp_path).cause


def test_a_buffer_without_values(tmp_path):
    table = nn.Buffer(torch.empty(6, device="meta"), persistent=False)
    model = Formula(lambda m, h: h * m.table, table=table)
    assert "buffer 'table' is on the meta device" in refusal(model, model.batch(), tmp_path).cause


def test_a_failed_export_keeps_the_previous_one(tmp_path):
    before = hyperplan.export(Returns(torch.sum), {"x": X}, tmp_path).read_text()
    with pytest.raises(hyperplan.HyperPlanError):
        hyperplan.export(Returns(torch.mean).to("meta"), {"x": X}, tmp_path)
    assert (tmp_path / "model.mlir").read_text() == before
    assert len(list(tmp_path.iterdir())) == 3
