"""Prints a traced step in the textual form of the `hp` dialect."""

import math
import struct
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from hyperplan.errors import HyperPlanError
from hyperplan.exporter.graph import Graph, Kind, Node, Value

_IR_VERSION = 1
_ELEMENT_TYPES = {
    torch.float32: "f32",
    torch.float64: "f64",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.int64: "i64",
    torch.int32: "i32",
    torch.int16: "i16",
    torch.int8: "i8",
    torch.uint8: "ui8",
    torch.bool: "i1",
    torch.complex64: "complex<f32>",
    torch.complex128: "complex<f64>",
}


def print_module(graph: Graph) -> str:
    lines = _Printer().lines([*graph.declarations, *graph.body])
    body = "".join(f"    {line}\n" for line in lines)
    return (
        f"module attributes {{hp.version = {_IR_VERSION} : i64{_facts(graph)}}} {{\n"
        f"  func.func @step() {{\n{body}    return\n  }}\n}}\n"
    )


def _facts(graph: Graph) -> str:
    entries = []
    for name, (role, vocabularies) in graph.facts.items():
        rows = ", ".join(f"array<i64: {', '.join(map(str, row))}>" for row in vocabularies)
        entries.append(f'{_string(name)} = {{role = "{role}", vocabularies = [{rows}]}}')
    return f", hp.inputs = {{{', '.join(entries)}}}" if entries else ""


class _Printer:
    def __init__(self) -> None:
        self._names: dict[Value, str] = {}

    def lines(self, nodes: list[Node]) -> Iterator[str]:
        for number, node in enumerate(node for node in nodes if node.results):
            for index, result in enumerate(node.results):
                if result is not None:
                    self._names[result] = f"%{number}" + f"#{index}" * (len(node.results) > 1)
        number = 0
        for node in nodes:
            count = f":{len(node.results)}" if len(node.results) > 1 else ""
            results = f"%{number}{count} = " if node.results else ""
            number += bool(node.results)
            try:
                yield f"{results}hp.{node.kind.value} {self._syntax(node)}{_location(node)}"
            except HyperPlanError as error:
                error.location = node.location
                raise

    def _syntax(self, node: Node) -> str:
        """What follows the op's name."""
        operands = ", ".join(map(_type, node.operands))
        results = ", ".join(map(_type, node.results))
        if node.kind is Kind.ATEN:
            named = (f"{name} = {self._argument(item)}" for name, item in node.arguments.items())
            results = f"({results})" if len(node.results) > 1 else results
            return f'"{node.op}"({", ".join(named)}) : ({operands}) -> {results}'
        if not node.results:
            return f"{', '.join(self._names[value] for value in node.operands)} : {operands}"
        words = []
        if node.kind is Kind.INPUT:
            words.append(_string(node.names[0]))
        elif node.kind in (Kind.PARAMETER, Kind.BUFFER):
            words.append(self._argument(node.names))
        if node.data is not None:
            words += ["="] * (node.kind is Kind.BUFFER) + [_dense(node, node.data)]
        return " ".join([*words, ":", results])

    def _argument(self, item: object) -> str:
        match item:
            case Value():
                return self._names[item]
            case None | bool():
                return str(item).lower()
            case int():
                return str(item)
            case float():
                return _float(item)
            case str():
                return _string(item)
            case torch.dtype():
                return _element_type(item)
            case list() | tuple():
                return f"[{', '.join(map(self._argument, item))}]"
        raise HyperPlanError(
            f"an op's argument {item!r} is of type {type(item).__name__}, which the IR cannot hold",
            "pass it as a tensor",
        )


def _element_type(dtype: torch.dtype) -> str:
    if dtype not in _ELEMENT_TYPES:
        raise HyperPlanError(
            f"the model has a tensor of {dtype}, which a plan cannot hold",
            f"use one of {', '.join(map(str, _ELEMENT_TYPES))}",
        )
    return _ELEMENT_TYPES[dtype]


def _type(value: Value | None) -> str:
    if value is None:
        return "none"
    return f"tensor<{''.join(f'{size}x' for size in value.shape)}{_element_type(value.dtype)}>"


def _float(number: float) -> str:
    if not math.isfinite(number):
        return f"0x{struct.pack('>d', number).hex().upper()} : f64"
    digits, e, exponent = repr(float(number)).partition("e")
    return digits + ".0" * ("." not in digits) + e + exponent


def _string(text: str) -> str:
    def escape(byte: int) -> str:
        return chr(byte) if 32 <= byte < 127 and chr(byte) not in '"\\' else f"\\{byte:02X}"

    return f'"{"".join(map(escape, text.encode(errors="surrogateescape")))}"'


def _dense(node: Node, data: Tensor) -> str:
    if data.is_meta:
        what = (
            f"buffer '{node.names[0]}'" if node.names else f"a tensor of shape {list(data.shape)}"
        )
        raise HyperPlanError(
            f"{what} is on the meta device, but no weights file will supply its values",
            "create it on the CPU; hp-export --no-weights keeps just the parameters out of memory",
        )
    if data.numel() == 0:
        return "dense<>"
    flat = data.detach().cpu().resolve_conj().resolve_neg().reshape(-1)
    flat = flat.clone(memory_format=torch.contiguous_format)
    if flat.dtype == torch.bool:
        if flat.all() or not flat.any():
            return f"dense<{str(bool(flat[0])).lower()}>"
        raw = np.packbits(flat.numpy(), bitorder="little")
    else:
        raw = flat.view(torch.uint8).numpy()
    return f'dense<"0x{raw.tobytes().hex().upper()}">'


def _location(node: Node) -> str:
    if (at := node.location) is None:
        return ""
    return f" loc({_string(at.module)}({_string(at.file)}:{at.line}:0))"
