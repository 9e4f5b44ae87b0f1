"""Parameters, buffers, locations, and what an export leaves behind."""

import copy
import inspect
import linecache

import torch
import torch.nn.functional as F
from exported_step import Formula, Step, check_formula, export, export_and_compare
from safetensors import safe_open
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import hyperplan
from hyperplan.sources.weightless import parameters_on_meta


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.unused = nn.Embedding(7, 4), nn.Linear(2, 3)
        self.layers = nn.ModuleList([nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 4)])
        self.head = nn.Linear(4, 7, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("average", torch.randn(4))
        self.register_buffer("idle", torch.ones(2))
        self.register_buffer("calls", torch.tensor(3), persistent=False)
        self.register_buffer("table", torch.randn(5, 4), persistent=False)
        self.plain, self.log = torch.randn(4), []

    def forward(self, ids, labels):
        self.calls += 1
        h = self.embed(ids) + self.table * self.plain + self.average
        h = self.layers[1](self.layers[1](self.layers[0](h)))
        self.average = 0.9 * self.average + 0.1 * h.detach().mean((0, 1))
        self.last = h
        self.log.append(h)
        return F.cross_entropy(self.head(h / self.calls).flatten(0, 1), labels.flatten())


def batch():
    return {"ids": torch.randint(7, (3, 5)), "labels": torch.randint(7, (3, 5))}


def test_tied_frozen_and_unused_parameters_and_every_kind_of_buffer():
    model = Stateful()
    step = export_and_compare(model, batch())
    parameters = [op.names for op in step.find("parameter")]
    assert parameters[0] == ["embed.weight", "head.weight"]
    assert [names[0] for names in parameters] == list(dict(model.named_parameters()))
    buffers = {op.names[0]: "dense<" in op.text for op in step.find("buffer")}
    assert buffers == {"average": False, "idle": False, "calls": True}
    assert [len(step.find(kind)) for kind in ("gradient", "assign", "constant")] == [3, 2, 2]
    assert set(step.weights) == set(model.state_dict()) - {"head.weight"}


def test_the_module_is_left_as_it_was():
    model = Stateful()
    tensors, values = [*model.parameters(), *model.buffers()], copy.deepcopy(model.state_dict())
    inputs, generator = batch(), torch.get_rng_state()
    with torch.no_grad():
        assert export(model, inputs).find("gradient")
    assert list(map(id, [*model.parameters(), *model.buffers()])) == list(map(id, tensors))
    torch.testing.assert_close(model.state_dict(), values, rtol=0, atol=0)
    assert (model.calls, model.log, hasattr(model, "last")) == (3, [], False)
    assert all(parameter.grad is None for parameter in model.parameters())
    assert torch.equal(torch.get_rng_state(), generator)


def test_a_parameter_that_is_reached_through_a_list_gets_its_gradient():
    class Double(torch.autograd.Function):
        forward = staticmethod(lambda _, x: 2 * x)
        backward = staticmethod(lambda _, grad: 2 * grad)

    def function(model, h):
        assert isinstance(model.gain, nn.Parameter)
        return h * model.held[0] + Double.apply(model.held[0])

    gain = nn.Parameter(torch.randn(6))
    step = check_formula(function, gain=gain, held=[gain])
    assert len(step.find("gradient")) == 2


def test_backward_ops_have_the_location_of_their_forward():
    step = export(Stateful(), batch())
    lines, first = inspect.getsourcelines(Stateful.forward)
    for target, module, code in [
        ("aten.embedding.default", "embed", "self.embed(ids)"),
        ("aten.embedding_dense_backward.default", "embed", "self.embed(ids)"),
        ("hyperplan.cross_entropy_backward.default", "", "F.cross_entropy"),
    ]:
        [op] = step.find(target)
        assert (op.module, op.file) == (module, __file__)
        assert code in lines[int(op.line) - first]
    backward = step.ops[step.ops.index(step.find("loss")[0]) :]
    products = [op.module for op in backward if op.target == "aten.mm.default"]
    assert products == ["head"] * 2 + ["layers.1"] * 4 + ["layers.0"]
    assert all(op.file == __file__ for op in backward)


def test_a_gradient_is_marked_as_soon_as_it_is_complete():
    step = export(Stateful(), batch())
    for mark in step.find("gradient"):
        assert f", {step.ops[step.ops.index(mark) - 1].name} :" in mark.text


def test_weights_that_share_memory_are_written_apart(tmp_path):
    block = torch.randn(6, 2)
    model = Formula(lambda m, h: h * m.a + m.b, a=nn.Parameter(block[:, 0]))
    model.b = nn.Parameter(block[:, 1])
    hyperplan.export(model, model.batch(), tmp_path)
    with safe_open(tmp_path / "model.safetensors", "pt") as file:
        assert file.metadata() == {"format": "pt"}
        assert torch.equal(file.get_tensor("b"), block[:, 1])
    written = {path.name for path in tmp_path.iterdir()}
    assert written == {"hyperplan.json", "model.mlir", "model.safetensors"}


def test_a_model_without_weights_gives_the_same_ir(tmp_path):
    def build():
        model = Stateful()
        model.table, model.plain = torch.arange(20.0).view(5, 4), torch.ones(4)
        return model

    with parameters_on_meta():
        model = build()
    assert all(parameter.is_meta for parameter in model.parameters())
    hyperplan.export(model, batch(), tmp_path, weights=False)
    assert Step(tmp_path).weights is None
    assert Step(tmp_path).text == export(build(), batch()).text


def test_a_parameters_hooks_change_its_whole_gradient():
    model = Formula(lambda m, h: h + m.weight.sin())
    model.weight.register_hook(lambda grad: grad.clamp(-0.1, 0.1) * torch.eye(4, 6))
    model.weight.register_hook(lambda grad: None)
    model.weight.register_hook(lambda grad: grad + 1)
    [clamp] = export_and_compare(model, model.batch()).find("aten.clamp.default")
    assert "register_hook" in linecache.getline(clamp.file, int(clamp.line))


def test_names_are_the_state_dicts():
    inner = checkpoint_wrapper(nn.Sequential(nn.Linear(6, 2), nn.BatchNorm1d(2)))
    model = Formula(lambda m, h: m.inner(h), inner=inner)
    step = export(model, model.batch())
    assert set(step.weights) == set(model.state_dict())
    assert {op.names[0] for op in step.find("parameter") + step.find("buffer")} == set(step.weights)
    assert step.find("aten.addmm.default")[0].module == "inner.0"
