"""Finds the module and the line of the model that an op, or an exception, comes from."""

import os
import sys
import traceback
from collections.abc import Iterable, Iterator
from types import FrameType

import torch
from torch import nn

from hyperplan.errors import Location
from hyperplan.exporter.members import module_paths

_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_NOT_THE_MODEL = (
    os.path.dirname(torch.__file__) + os.sep,
    _PACKAGE + os.sep,
    os.path.join(os.path.dirname(os.__file__), "contextlib.py"),
    "<frozen ",
)
_MODULE_CALL = nn.Module._call_impl.__code__


class Locator:
    def __init__(self, root: nn.Module | None = None) -> None:
        self._paths = module_paths(root) if root is not None else {}
        # Frames from our creator outwards belong to whoever asked for the export.
        self._boundary = sys._getframe(1)
        self._last: Location | None = None
        self._differentiated: Location | None = None
        self._forward: dict[int, Location | None] = {}
        self._next_sequence_number = torch._C._autograd._get_sequence_nr()

    def of_current_op(self) -> Location | None:
        """In the backward, this is the location of the forward op that is being differentiated."""
        if (node := torch._C._current_autograd_node()) is not None:
            if hasattr(node, "variable"):
                return self._of_hook()
            self._differentiated = self._forward.get(node._sequence_nr(), self._last)
            return self._differentiated
        location = self._first_in(self._stack()) or self._last
        # Autograd numbers its nodes as it makes them. The newest is this op's; any before it that
        # we have not seen were made after the previous op ran, for a write to a view.
        end = torch._C._autograd._get_sequence_nr()
        for number in range(self._next_sequence_number, end):
            self._forward[number] = location if number == end - 1 else self._last or location
        self._next_sequence_number, self._last = end, location
        return location

    def _of_hook(self) -> Location | None:
        """A parameter's hook has a line of its own, and counts to the module that it follows."""
        own, before = self._first_in(self._stack()), self._differentiated
        return Location(before.module, own.file, own.line) if own and before else own or before

    def of_exception(self, error: BaseException) -> Location | None:
        return self._first_in(reversed(list(traceback.walk_tb(error.__traceback__))))

    def _first_in(self, frames: Iterable[tuple[FrameType, int]]) -> Location | None:
        """`frames` come innermost first."""
        file, line = None, 0
        # The paths of the modules that are running, up to one that has only one.
        calls: list[list[str]] = []
        for frame, number in frames:
            code = frame.f_code
            if file is None and not code.co_filename.startswith(_NOT_THE_MODEL):
                file, line = code.co_filename, number
            if code is _MODULE_CALL and (paths := self._paths.get(id(frame.f_locals["self"]))):
                calls.append(paths)
            if file is not None and calls and len(calls[-1]) == 1:
                break
        # A module with several parents goes by the path through the one that calls it.
        path = ""
        for paths in reversed(calls):
            path = next((own for own in paths if own.startswith(f"{path}.")), paths[0])
        return Location(path, file, line) if file else None

    def _stack(self) -> Iterator[tuple[FrameType, int]]:
        frame: FrameType | None = sys._getframe()
        while frame is not None and frame is not self._boundary:
            yield frame, frame.f_lineno
            frame = frame.f_back
