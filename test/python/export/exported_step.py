"""Runs an exported model.mlir with PyTorch's kernels, so that tests see what the compiler gets."""

import ast
import copy
import re
import struct
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file
from torch import nn

import hyperplan
import hyperplan.ops

DTYPES = {
    "f32": torch.float32,
    "f64": torch.float64,
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "i64": torch.int64,
    "i32": torch.int32,
    "ui8": torch.uint8,
    "i1": torch.bool,
    "complex<f32>": torch.complex64,
}
WORDS = DTYPES | {"none": None, "true": True, "false": False}
LINE = re.compile(r'\s*(?:(%\d+)(:\d+)? = )?hp\.(\w+) (.*?)(?: loc\("(.*)"\("(.*)":(\d+):0\)\))?')
TYPE = re.compile(r"tensor<((?:\d+x)*)(complex<\w+>|\w+)>|none")
TOKEN = re.compile(r'"[^"]*"|0x\w+ : f64|complex<\w+>|[%\w.#+-]+|[\[\]]')


@dataclass
class Op:
    name: str | None
    several: bool
    kind: str
    text: str
    module: str | None
    file: str | None
    line: str | None

    @property
    def target(self):
        return self.text.split('"')[1] if self.kind == "aten" else None

    @property
    def names(self):
        return ast.literal_eval(self.text[: self.text.index("]") + 1])

    @property
    def types(self):
        found = TYPE.finditer(self.text.rpartition(" -> " if self.target else " : ")[2])
        return [m[2] and (tuple(map(int, m[1].split("x")[:-1])), DTYPES[m[2]]) for m in found]


@dataclass
class Outcome:
    loss: torch.Tensor | None = None
    gradients: dict = field(default_factory=dict)
    buffers: dict = field(default_factory=dict)


class Step:
    def __init__(self, folder):
        self.text = (Path(folder) / "model.mlir").read_text()
        lines = self.text.splitlines()[2:-3]
        self.ops = [Op(*LINE.fullmatch(line).groups()) for line in lines]
        self.targets = [op.target for op in self.ops if op.target]
        weights = Path(folder) / "model.safetensors"
        self.weights = load_file(weights) if weights.exists() else None

    def find(self, target):
        return [op for op in self.ops if target in (op.target, op.kind)]

    def run(self, batch, seed=0, step=0):
        values, names, outcome = {}, {}, Outcome()
        for op in self.ops:
            operands = re.findall(r"%[\d#]+", op.text)
            if op.kind == "loss":
                outcome.loss = values[operands[0]]
            elif op.kind in ("gradient", "assign"):
                kept = outcome.gradients if op.kind == "gradient" else outcome.buffers
                kept[names[operands[0]]] = values[operands[1]]
            else:
                if op.kind in ("parameter", "buffer"):
                    names[op.name] = op.names[0]
                results = self._results(op, values, batch, torch.tensor([seed, step]))
                for index, (result, type_) in enumerate(zip(results, op.types, strict=True)):
                    assert type_ is None or (result.shape, result.dtype) == type_, op
                    values[f"{op.name}#{index}" if op.several else op.name] = result
        return outcome

    def _results(self, op, values, batch, seed):
        if op.kind == "aten":
            namespace, name, overload = op.target.split(".")
            function = getattr(getattr(getattr(torch.ops, namespace), name), overload)
            given = _arguments(op.text.partition("(")[2].partition(") : (")[0], values)
            formals = [formal for formal in function._schema.arguments if formal.name in given]
            assert list(given) == [formal.name for formal in formals], op
            result = function(
                *(given[formal.name] for formal in formals if not formal.kwarg_only),
                **{formal.name: given[formal.name] for formal in formals if formal.kwarg_only},
            )
            return result if isinstance(result, list | tuple) else [result]
        if op.kind == "input":
            return [batch[op.text.split('"')[1]]]
        if op.kind == "seed":
            return [seed]
        if dense := re.search(r"dense<(.*?)>", op.text):
            return [_dense(dense[1], *op.types[0])]
        return [self.weights[op.names[0]]]


def _arguments(text, values):
    def value(token):
        if token == "[":
            return [value(item) for item in iter(lambda: next(tokens), "]")]
        if token.startswith("0x"):
            return struct.unpack(">d", bytes.fromhex(token[2:18]))[0]
        if token.startswith("%"):
            return values[token]
        return WORDS[token] if token in WORDS else ast.literal_eval(token)

    tokens = iter(TOKEN.findall(text))
    return {name: value(next(tokens)) for name in tokens}


def _dense(text, shape, dtype):
    if not text.startswith('"'):
        return torch.full(shape, text == "true", dtype=dtype)
    raw = np.frombuffer(bytearray.fromhex(text[3:-1]), np.uint8)
    if dtype == torch.bool:
        raw = np.unpackbits(raw, count=int(np.prod(shape)), bitorder="little")
    return torch.from_numpy(raw).view(dtype).reshape(shape)


def export(module, batch):
    with tempfile.TemporaryDirectory() as folder:
        hyperplan.export(module, batch, folder)
        return Step(folder)


def export_and_compare(module, batch, tolerance=2e-5):
    """Checks the loss, each raw gradient and each buffer against eager PyTorch."""
    step = export(module, {name: torch.zeros_like(tensor) for name, tensor in batch.items()})
    got = step.run(batch)
    before = copy.deepcopy(dict(module.named_buffers()))
    result = module(**copy.deepcopy(batch))
    loss = getattr(result, "loss", result)
    loss.backward()
    gradients = {name: p.grad for name, p in module.named_parameters() if p.grad is not None}
    close = {"rtol": tolerance, "atol": tolerance * max(g.abs().max() for g in gradients.values())}
    torch.testing.assert_close(got.loss, loss.reshape(()), rtol=tolerance, atol=tolerance)
    torch.testing.assert_close(got.gradients, gradients, **close)
    torch.testing.assert_close(before | got.buffers, dict(module.named_buffers()))
    return step


class Formula(nn.Module):
    """Applies `function(self, h)` to h = x * weight, and weighs the result's elements unequally."""

    def __init__(self, function, shape=(4, 6), **members):
        super().__init__()
        self.function, self.weight = function, nn.Parameter(torch.randn(shape))
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, x):
        y = self.function(self, x * self.weight).flatten()
        return (y * torch.arange(1, y.numel() + 1).cos()).sum()

    def batch(self):
        return {"x": torch.randn(self.weight.shape, dtype=self.weight.dtype)}


def check_formula(function, shape=(4, 6), **members):
    model = Formula(function, shape, **members)
    return export_and_compare(model, model.batch())


def export_formula(function, shape=(4, 6), **members):
    model = Formula(function, shape, **members)
    return export(model, model.batch())
