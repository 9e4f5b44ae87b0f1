"""The contents of a tensor's memory, as the steps that would produce them."""

import math
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor


@dataclass(frozen=True)
class Region:
    """The elements first + sum(i[k] * strides[k]) of a storage, for all i[k] < counts[k]."""

    first: int
    counts: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def of(cls, view: Tensor) -> Self | None:
        """With falling strides. None if they interleave, or visit an element twice."""
        counts: list[int] = []
        strides: list[int] = []
        reach = 0
        for stride, count in sorted(zip(view.stride(), view.shape, strict=True)):
            if count == 1:
                continue
            if stride <= reach:
                return None
            reach += (count - 1) * stride
            if counts and stride == counts[0] * strides[0]:
                counts[0] *= count
            else:
                counts.insert(0, count)
                strides.insert(0, stride)
        return cls(int(view.storage_offset()), tuple(counts), tuple(strides))

    @property
    def size(self) -> int:
        return math.prod(self.counts)


@dataclass(eq=False, frozen=True)
class Draw:
    """A random number for each element of a storage. Copies of a tensor share it."""

    # The draw whose numbers these are, in other places.
    moved_from: "Draw | None" = None

    @property
    def origin(self) -> "Draw":
        return self.moved_from or self


@dataclass(eq=False, frozen=True)
class Step:
    """runtime/state/Recipe.cpp has the ops."""

    op: str
    args: tuple[float, ...] = ()
    # None for the whole storage.
    region: Region | None = None
    draw: Draw | None = None
    # Flat, in the order of the region's elements.
    values: Tensor | None = None

    @property
    def overwrites(self) -> bool:
        return self.op in ("fill", "uniform", "normal", "values")


@dataclass(frozen=True)
class Recipe:
    steps: tuple[Step, ...] = ()
    # Why the elements that no step overwrites are not known.
    gap: str | None = None

    @property
    def origins(self) -> set[Draw]:
        return {step.draw.origin for step in self.steps if step.draw}

    def then(self, steps: tuple[Step, ...], region: Region | None) -> "Recipe":
        """After `steps`, which are confined to `region` if there is one."""
        if region is not None:
            steps = tuple(replace(step, region=region) for step in steps)
        elif steps[0].overwrites and steps[0].region is None:
            return Recipe(steps)
        return Recipe(self.steps + steps, self.gap)

    def settled(self, elements: int) -> "Recipe":
        """Without the gap, if the steps leave none."""
        regions = {step.region for step in self.steps if step.overwrites and step.region}
        if self.gap is None or sum(region.size for region in regions) < elements:
            return self
        written = torch.zeros(elements, dtype=torch.bool, device="cpu")
        for region in regions:
            written.as_strided(region.counts, region.strides, region.first).fill_(True)
        return Recipe(self.steps) if written.all() else self

    def moved(self, repeats: bool) -> "Recipe | None":
        """For a copy whose elements lie elsewhere, or repeat. None if their places matter."""
        for step in self.steps:
            if step.region or step.values is not None or (step.draw and repeats):
                return None
        steps = (replace(step, draw=step.draw and Draw(step.draw.origin)) for step in self.steps)
        return Recipe(tuple(steps), self.gap)
