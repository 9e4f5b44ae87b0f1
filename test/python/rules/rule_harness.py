"""Checks the sharding rules by their numbers: split, run locally, recombine, compare.

The strategies come from the compiler's own code, through hp-rule-probe.
"""

import json
import subprocess
from dataclasses import dataclass

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

PROBE = "hp-rule-probe"
COMBINE = {"sum": torch.sum, "avg": torch.mean, "max": torch.amax, "min": torch.amin}


def table_targets():
    """Every target that has a rule, and whether it is pointwise."""
    return json.loads(subprocess.check_output([PROBE, "--targets"]))


def resolve(target):
    namespace, name, overload = target.split(".")
    return getattr(getattr(getattr(torch.ops, namespace), name), overload)


def describe_tensor(tensor):
    if tensor is None:
        return {"shape": [], "kind": 0}
    kind = 3 if tensor.is_complex() else 2 if tensor.is_floating_point() else 1
    return {"shape": list(tensor.shape), "kind": 0 if tensor.dtype == torch.bool else kind}


@dataclass
class Sample:
    """One call of an op, with every argument under its name in the schema."""

    op: torch._ops.OpOverload
    arguments: dict

    @classmethod
    def of(cls, op, /, *args, **kwargs):
        schema = op._schema.arguments
        given = dict(zip((a.name for a in schema), args, strict=False)) | kwargs
        return cls(op, {a.name: given.get(a.name, a.default_value) for a in schema})

    @property
    def target(self):
        return str(self.op)

    @property
    def operands(self):
        return [leaf for leaf in tree_leaves(self.arguments) if isinstance(leaf, torch.Tensor)]

    def run(self, operands=None, sizes=None):
        """The flattened results, with other operands and size arguments if given."""
        remaining = iter(operands or self.operands)
        arguments = tree_map_only(torch.Tensor, lambda _: next(remaining), self.arguments)
        arguments |= sizes or {}
        named = {a.name: arguments.pop(a.name) for a in self.op._schema.arguments if a.kwarg_only}
        results = self.op(*arguments.values(), **named)
        results = list(results) if isinstance(results, list | tuple) else [results]
        # Some kernels return a tensor even where the mask asks for none.
        wanted = arguments.get("output_mask", [True] * len(results))
        return [result if keep else None for result, keep in zip(results, wanted, strict=True)]

    def as_call(self):
        """The call as the compiler sees it."""
        indices = iter(range(len(self.operands)))

        def describe(value):
            if isinstance(value, torch.Tensor):
                return {"operand": next(indices)}
            if isinstance(value, list | tuple):
                return [describe(entry) for entry in value]
            return value if isinstance(value, bool | int | float | str) else None

        return {
            "target": self.target,
            "arguments": {name: describe(value) for name, value in self.arguments.items()},
            "operands": [describe_tensor(tensor) for tensor in self.operands],
            "results": [describe_tensor(tensor) for tensor in self.run()],
        }


class Probe(subprocess.Popen):
    def __init__(self):
        super().__init__([PROBE], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def ways(self, call, one_axis=1000, two_axes=0):
        """The ways to run `call` on a mesh, or None if it has no rule."""
        request = call | {"one_axis": one_axis, "two_axes": two_axes}
        print(json.dumps(request), file=self.stdin, flush=True)
        answer = self.stdout.readline()
        assert answer, f"{PROBE} died on {call}"
        return json.loads(answer)


def take(tensor, shard):
    for dim, indices in shard["indices"].items():
        assert indices == sorted(set(indices)), "kernels rely on rising indices"
        tensor = tensor.index_select(int(dim), torch.tensor(indices, dtype=torch.int64))
    return tensor


def terms_of(tensor, count):
    """Terms of mixed sign that add up to `tensor`."""
    assert count == 1 or tensor.dtype != torch.bool
    others = [torch.randint(-9, 10, tensor.shape).to(tensor.dtype) for _ in range(count - 1)]
    return [*others, tensor - sum(others)] if others else [tensor]


def distribute(tensor, placement):
    shards = placement["shards"]
    terms = terms_of(tensor, len(shards[0]["group"]))
    return [take(terms[shard["group"].index(rank)], shard) for rank, shard in enumerate(shards)]


def agree(found, expected):
    if found.shape != expected.shape:
        return False
    tolerance = 1e-5 if expected.dtype == torch.float32 else 1e-9
    return torch.allclose(found.to(expected.dtype), expected, tolerance, tolerance, equal_nan=True)


def summary(way):
    operands, results = ("; ".join(p["text"] for p in way[key]) for key in ("operands", "results"))
    return f"{operands} -> {results}"


def check(sample, ways):
    """Fails unless each way gives the results that one device gives."""
    whole = sample.run()
    for way in ways:
        where = f"{sample.target} as {summary(way)}"
        assert way["sizes"] is not None, f"localSizes does not recognise {where}"
        held = [distribute(*pair) for pair in zip(sample.operands, way["operands"], strict=True)]
        try:
            local = [
                sample.run([shards[rank] for shards in held], sizes)
                for rank, sizes in enumerate(way["sizes"])
            ]
        except (RuntimeError, IndexError) as error:
            raise AssertionError(f"{where} fails: {error}") from error
        for i, (expected, placement) in enumerate(zip(whole, way["results"], strict=True)):
            for rank, shard in enumerate(placement["shards"] if expected is not None else []):
                found = local[rank][i]
                if len(shard["group"]) > 1:
                    terms = torch.stack([local[peer][i] for peer in shard["group"]])
                    found = COMBINE[placement["reduction"]](terms, 0)
                assert agree(found, take(expected, shard)), f"result {i} of {where} is wrong"
