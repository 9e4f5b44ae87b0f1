"""Watches the ATen ops that build a model, and keeps a recipe for each storage that they write.

A tensor on the meta device has nothing but its recipe. A real one has its values to fall back on.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

from hyperplan.exporter.graph import Arguments, leaves, name_arguments
from hyperplan.exporter.locations import Locator
from hyperplan.initial.recipe import Draw, Recipe, Region, Step

MOST_STORED_MIB = 256
_UNINITIALISED = "nothing initialises it, or all of it"
_EMPTY = {"empty", "empty_strided", "empty_permuted"}


class _Record(NamedTuple):
    """A recipe holds for a storage of this size, read as this dtype."""

    recipe: Recipe
    dtype: torch.dtype
    size: int


class Observer(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        # Why no recipe can be trusted.
        self.doubt: str | None = None
        self._records = WeakIdKeyDictionary()
        self._locator = Locator()
        self._stored_bytes = 0
        # Stored values may follow from these draws' real numbers, and must go on matching them.
        self._spent: set[Draw] = set()

    def recipe_of(self, tensor: Tensor) -> Recipe:
        """For the row-major elements of `tensor`. Its gap says why there is none."""
        if tensor.numel() == 0:
            return Recipe()
        return self._copied(tensor, torch.empty(tensor.shape, dtype=tensor.dtype, device="meta"))

    def lose_track(self, tensor: Tensor, culprit: str) -> None:
        at = self._locator.of_current_op()
        place = f", at {at.file}:{at.line}" if at else ""
        self._set(tensor, Recipe(gap=f"its values come from {culprit}{place}"))

    def __torch_dispatch__(
        self,
        func: OpOverload,
        types: object,
        args: Sequence[Any] = (),
        kwargs: Arguments | None = None,
    ) -> Any:
        result = func(*args, **kwargs or {})
        if not func.is_view and torch.Tag.inplace_view not in func.tags:
            arguments = name_arguments(func, args, kwargs or {})
            with torch._C.DisableTorchFunction():
                for target in _targets(func, arguments, result):
                    if not self._follow(func, arguments, target):
                        for operand in _tensors(list(arguments.values())):
                            self._spend(operand)
                        self.lose_track(target, str(func.overloadpacket))
        return result

    def _follow(self, func: OpOverload, arguments: Arguments, target: Tensor) -> bool:
        """Whether it has understood what the op writes into `target`."""
        if func.namespace != "aten":
            return False
        name = func.overloadpacket.__name__.strip("_").removeprefix("new_").removesuffix("_like")
        source = arguments.get("self")
        arguments = {key: _plain(item) for key, item in arguments.items() if key != "self"}
        if name in _EMPTY:
            self._set(target, Recipe(gap=_UNINITIALISED))
            return True
        if name == "eye":
            zeros, ones = Step("fill", (0,)), Step("fill", (1,))
            return self._write(target, (zeros,)) and self._write(target.diagonal(), (ones,))
        if step := _overwrite(name, arguments):
            return self._write(target, (step,))
        if name in ("copy", "fill"):
            return self._copy(arguments["src" if name == "copy" else "value"], target)
        if name in ("clone", "to_copy"):
            return self._copy(source, target)
        steps = _pointwise(name, arguments)
        if steps is None or not isinstance(source, Tensor) or not source.is_floating_point():
            return False
        return (source is target or self._copy(source, target)) and self._write(target, steps)

    def _copy(self, source: object, target: Tensor) -> bool:
        if not isinstance(source, Tensor):
            return False
        recipe = self._copied(source, target)
        if recipe.gap is None:
            return self._write(target, recipe.steps)
        # Memory that is still to be initialised is the one gap that a real tensor passes on.
        if recipe.gap == _UNINITIALISED or target.is_meta:
            self._set(target, recipe if _is_whole(target) else Recipe(gap=recipe.gap))
            return True
        return False

    def _copied(self, source: Tensor, target: Tensor) -> Recipe:
        """The steps that would write `source` into `target`, as `_write` takes them."""
        own = self._get(source).settled(_capacity(source))
        if own.origins & self._spent:
            own = Recipe(gap="other values have been computed from its random numbers")
        recipe: Recipe | None = own
        if source.dtype != target.dtype and not (
            source.is_floating_point() and target.is_floating_point()
        ):
            recipe = None
        elif not _are_aligned(source, target):
            recipe = own.moved(source.numel() != target.numel() or Region.of(source) is None)
        if recipe is not None and recipe.gap in (None, _UNINITIALISED):
            return recipe
        if source.is_meta or not target.is_meta:
            unfit = "it is a converted, rearranged or repeated copy of a tensor without values"
            return recipe or Recipe(gap=own.gap or unfit)
        return self._stored(source, target)

    def _stored(self, source: Tensor, target: Tensor) -> Recipe:
        if self._stored_bytes + target.nbytes > MOST_STORED_MIB << 20:
            return Recipe(gap=f"its values would have to be stored, beyond {MOST_STORED_MIB} MiB")
        self._stored_bytes += target.nbytes
        self._spend(source)
        order = sorted(range(target.dim()), key=target.stride, reverse=True)
        values = source.detach().to("cpu", target.dtype).expand(target.shape).permute(order)
        flat = values.clone(memory_format=torch.contiguous_format).view(-1)
        return Recipe((Step("values", values=flat),))

    def _spend(self, tensor: Tensor) -> None:
        if not tensor.is_meta:
            self._spent |= self._get(tensor).origins

    def _write(self, target: Tensor, steps: tuple[Step, ...]) -> bool:
        region = Region.of(target)
        # hp-run computes in doubles, which do not round as integers do.
        is_exact = all(step.op in ("fill", "values") for step in steps)
        if region is None or not (is_exact or target.is_floating_point()):
            return False
        self._set(target, self._get(target).then(steps, None if _is_whole(target) else region))
        return True

    def _get(self, tensor: Tensor) -> Recipe:
        record: _Record | None = self._records.get(tensor.untyped_storage())
        if record is None or (record.dtype, record.size) != (tensor.dtype, _capacity(tensor)):
            return Recipe(gap="its values come from outside PyTorch's ops")
        return record.recipe

    def _set(self, tensor: Tensor, recipe: Recipe) -> None:
        self._records[tensor.untyped_storage()] = _Record(recipe, tensor.dtype, _capacity(tensor))


def _tensors(nested: object) -> list[Tensor]:
    found = (item for item in leaves(nested) if isinstance(item, Tensor))
    return [item for item in found if item.layout == torch.strided and item.numel()]


def _targets(func: OpOverload, arguments: Arguments, result: object) -> list[Tensor]:
    """The tensors that an op has written: some of its arguments, or new ones."""
    formals = func._schema.arguments
    written = [arguments[f.name] for f in formals if f.alias_info and f.alias_info.is_write]
    given = {item.untyped_storage()._cdata for item in _tensors(list(arguments.values()))}
    new = [item for item in _tensors(result) if item.untyped_storage()._cdata not in given]
    return _tensors(written) + new


def _plain(item: object) -> object:
    """A real float without dimensions is as good as a number."""
    if isinstance(item, Tensor) and item.is_cpu and item.dim() == 0 and item.is_floating_point():
        return item.item()
    return item


def _numbers(*items: object) -> tuple[float, ...] | None:
    """None unless a double holds each of them."""
    fits = (isinstance(x, float) or (isinstance(x, int) and abs(x) <= 2**53) for x in items)
    return tuple(float(x) for x in items) if all(fits) else None  # type: ignore[arg-type]


def _overwrite(name: str, arguments: Arguments) -> Step | None:
    get = arguments.get
    op, *items = {
        "zero": ("fill", 0),
        "zeros": ("fill", 0),
        "ones": ("fill", 1),
        "full": ("fill", get("fill_value")),
        "fill": ("fill", get("value")),
        "copy": ("fill", get("src")),
        "scalar_tensor": ("fill", get("s")),
        "rand": ("uniform", 0, 1),
        "uniform": ("uniform", get("from"), get("to")),
        "randn": ("normal", 0, 1),
        "normal": ("normal", get("mean"), get("std")),
    }.get(name, ("", None))
    args = _numbers(*items)
    return None if args is None else Step(str(op), args, draw=None if op == "fill" else Draw())


def _pointwise(name: str, arguments: Arguments) -> tuple[Step, ...] | None:
    """For an op of one tensor, `self`, and numbers."""
    get = arguments.get
    if name in ("erfinv", "log", "exp"):
        return (Step(name),)
    if name == "neg":
        return (Step("mul", (-1,)),)
    if name in ("clamp", "clamp_min", "clamp_max"):
        low, high = get("min"), get("max")
        bounds = _numbers(-math.inf if low is None else low, math.inf if high is None else high)
        return None if bounds is None else (Step("clamp", bounds),)
    if (numbers := _numbers(get("other"), get("alpha", 1))) is None:
        return None
    other, alpha = numbers
    if name == "div" and other != 0 and get("rounding_mode") is None:
        return (Step("mul", (1 / other,)),)
    return {
        "add": (Step("add", (alpha * other,)),),
        "sub": (Step("add", (-alpha * other,)),),
        "rsub": (Step("mul", (-alpha,)), Step("add", (other,))),
        "mul": (Step("mul", (other,)),),
    }.get(name)


def _capacity(tensor: Tensor) -> int:
    """The elements of its storage."""
    return tensor.untyped_storage().nbytes() // tensor.itemsize


def _is_whole(tensor: Tensor) -> bool:
    return tensor.numel() == _capacity(tensor) and Region.of(tensor) is not None


def _are_aligned(source: Tensor, target: Tensor) -> bool:
    """Whether a copy takes each element of one storage to the same place in the other."""
    if not (_is_whole(source) and _is_whole(target) and source.numel() == target.numel()):
        return False
    are_row_major = source.is_contiguous() and target.is_contiguous()
    return are_row_major or (source.shape, source.stride()) == (target.shape, target.stride())
