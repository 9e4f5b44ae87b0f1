"""Notices, and undoes, what a forward does to the Python objects that outlive it.

That covers the attributes of the modules, of their classes and of the files that define their code,
and the containers and plain objects within those.
"""

import functools
import gc
import sys
from collections import OrderedDict, deque
from collections.abc import Iterator
from dataclasses import is_dataclass
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor

from hyperplan.exporter.members import join

SCALARS = (bool, int, float, str)
# What lies deeper, or in a longer container, is taken for data and not searched.
_DEPTH, _LENGTH = 4, 1000
_ABSENT = object()
_LRU_CACHE = type(functools.cache(id))


class Change(NamedTuple):
    name: str
    before: object
    after: object


def _entries(holder: Any) -> dict[Any, Any]:
    if isinstance(holder, dict):
        # A subclass's own methods may load things on demand.
        return dict((OrderedDict if isinstance(holder, OrderedDict) else dict).items(holder))
    if isinstance(holder, list | tuple | deque):
        return dict(enumerate(holder))
    if isinstance(holder, set):
        return {item: item for item in holder}
    if not isinstance(holder, type | ModuleType):
        return dict(vars(holder))
    # An import or a definition that the forward makes on demand may stay.
    return {
        name: item
        for name, item in vars(holder).items()
        if not name.startswith("__") and not callable(item) and not isinstance(item, ModuleType)
    }


def _put_back(holder: Any, entries: dict[Any, Any]) -> None:
    if isinstance(holder, type | ModuleType):
        for name, before, _ in _differences(holder, entries):
            if before is _ABSENT:
                delattr(holder, name)
            else:
                setattr(holder, name, before)
    elif isinstance(holder, list | deque):
        holder.clear()
        holder.extend(entries.values())
    else:
        held = holder if isinstance(holder, dict | set) else vars(holder)
        held.clear()
        held.update(entries)


def _differences(holder: object, entries: dict[Any, Any]) -> Iterator[tuple[Any, object, object]]:
    current = _entries(holder)
    for key in entries | current:
        before, after = entries.get(key, _ABSENT), current.get(key, _ABSENT)
        is_equal = type(before) in SCALARS and type(after) is type(before) and after == before
        if after is not before and not is_equal:
            yield key, before, after


class PythonState:
    """A snapshot."""

    def __init__(self, root: nn.Module) -> None:
        self._holders: dict[int, tuple[str, object, dict[Any, Any]]] = {}
        modules = dict(root.named_modules())
        classes = dict.fromkeys(
            base
            for module in modules.values()
            for base in type(module).__mro__
            if issubclass(base, nn.Module) and not base.__module__.startswith("torch.")
        )
        functions = (
            item
            for module in modules.values()
            for item in vars(module).values()
            if isinstance(item, FunctionType) and not str(item.__module__).startswith("torch.")
        )
        self._files = dict.fromkeys(code.__module__ for code in (*classes, *functions))
        self._buffers = {id(module._buffers) for module in modules.values()}
        for path, module in modules.items():
            self._add(path, module)
        for base in classes:
            self._add(base.__name__, base)
        for file in self._files:
            if file in sys.modules:
                self._add(file, sys.modules[file])

    def _add(self, name: str, holder: object, depth: int = 0) -> None:
        if id(holder) in self._holders:
            return
        entries = _entries(holder)
        self._holders[id(holder)] = name, holder, entries
        if depth == 0 or (depth < _DEPTH and len(entries) <= _LENGTH):
            for key, item in entries.items():
                if self._holds_state(item):
                    self._add(_name(name, holder, key), item, depth + 1)

    def _holds_state(self, item: object) -> bool:
        if isinstance(item, dict | list | tuple | deque | set):
            return True
        if isinstance(item, nn.Module | type):
            return False
        is_own = type(item).__module__ in self._files
        is_plain = is_own or is_dataclass(item) or isinstance(item, SimpleNamespace)
        return is_plain and hasattr(item, "__dict__")

    def changes(self) -> list[Change]:
        """Other than assignments to the modules' buffers, which a plan makes too."""
        return [
            Change(_name(name, holder, key), before, after)
            for name, holder, entries in self._holders.values()
            for key, before, after in _differences(holder, entries)
            if id(holder) not in self._buffers or not isinstance(before, Tensor)
        ]

    def restore(self) -> None:
        for _, holder, entries in self._holders.values():
            if any(_differences(holder, entries)):
                _put_back(holder, entries)


def _name(path: str, holder: object, key: object) -> str:
    if path.rpartition(".")[2] == "_buffers":
        return join(path.rpartition(".")[0], str(key))
    is_container = isinstance(holder, dict | list | tuple | deque | set)
    return f"{path}[{key!r}]" if is_container else join(path, str(key))


def clear_traced_caches() -> None:
    """Empties each functools cache that has kept a fake tensor, which real ones cannot meet."""

    def holds_fake(item: object, depth: int) -> bool:
        if issubclass(type(item), FakeTensor):
            return True
        if depth == 0 or callable(item) or issubclass(type(item), ModuleType):
            return False
        return any(holds_fake(inner, depth - 1) for inner in gc.get_referents(item))

    for cache in gc.get_referrers(_LRU_CACHE):
        if type(cache) is not _LRU_CACHE or not cache.cache_info().currsize:
            continue
        if any(holds_fake(item, _DEPTH) for item in gc.get_referents(cache)):
            cache.cache_clear()
