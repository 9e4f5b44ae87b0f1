"""Writes the recipes of a model's weights, as runtime/state/RandomWeights.cpp reads them."""

import json
import math
from dataclasses import asdict
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor, nn

from hyperplan.exporter.members import members
from hyperplan.initial.observer import Observer
from hyperplan.initial.recipe import Draw, Recipe, Step

RECIPES_FILE, VALUES_FILE = "initial-weights.json", "initial-values.safetensors"
_VERSION = 1


def write_recipes(module: nn.Module, observer: Observer, folder: Path) -> dict[str, str]:
    """Returns why, for each weight that has no recipe."""
    parameters, buffers = members(module)
    encoder, refused, lines = _Encoder(), {}, []
    for member in parameters + buffers:
        if not member.saved_names:
            continue
        name, recipe = member.saved_names[0], observer.recipe_of(member.tensor)
        entry: dict[str, object] = {"shape": list(member.tensor.shape)}
        if cause := observer.doubt or recipe.gap or encoder.conflict(recipe):
            entry["refused"] = refused[name] = cause
        else:
            entry["steps"] = [encoder.encode(step, name) for step in recipe.steps]
        lines.append(f"{json.dumps(name)}: {json.dumps(entry)}")
    weights = ",\n".join(lines)
    (folder / RECIPES_FILE).write_text(f'{{"version": {_VERSION}, "weights": {{\n{weights}\n}}}}\n')
    if encoder.values:
        save_file(encoder.values, folder / VALUES_FILE)
    return refused


class _Encoder:
    """Names each draw and each stored tensor after the first weight that uses it."""

    def __init__(self) -> None:
        self.values: dict[str, Tensor] = {}
        self._names: dict[int, str] = {}
        self._counts: dict[str, int] = {}
        # By each draw's origin: the one arrangement of it that is in use, and its first user.
        self._arrangements: dict[Draw, tuple[Draw, str]] = {}
        # Holding what has been named keeps its id from being used again.
        self._named: list[object] = []

    def conflict(self, recipe: Recipe) -> str | None:
        """A number depends on its index, so it cannot appear at two."""
        own: dict[Draw, tuple[Draw, str]] = {}
        for draw in (step.draw for step in recipe.steps if step.draw):
            first = self._arrangements.get(draw.origin) or own.setdefault(draw.origin, (draw, ""))
            if first[0] is not draw:
                owner = f"'{first[1]}'" if first[1] else "another part of it"
                return f"it holds the random numbers of {owner}, in other places"
        return None

    def encode(self, step: Step, weight: str) -> dict[str, object]:
        entry: dict[str, object] = {"op": step.op}
        if step.args:
            entry["args"] = [x if math.isfinite(x) else str(x) for x in step.args]
        if step.draw:
            self._arrangements.setdefault(step.draw.origin, (step.draw, weight))
            entry["stream"] = self._name(step.draw, weight)
        if step.values is not None:
            entry["tensor"] = name = self._name(step.values, weight)
            self.values[name] = step.values
        if step.region:
            entry["region"] = asdict(step.region)
        return entry

    def _name(self, item: object, weight: str) -> str:
        if id(item) not in self._names:
            count = self._counts[weight] = self._counts.get(weight, 0) + 1
            self._names[id(item)] = weight if count == 1 else f"{weight}#{count}"
            self._named.append(item)
        return self._names[id(item)]
