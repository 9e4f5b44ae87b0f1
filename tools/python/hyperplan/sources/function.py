"""The source `file.py:function`."""

import importlib.util
import sys
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from hyperplan.errors import HyperPlanError, Location, summarize
from hyperplan.exporter.locations import Locator

_REMEDY = "name a function that takes no arguments and returns (module, batch)"


def call_function(file: Path, name: str) -> tuple[Any, Any]:
    """The module and the batch that the function returns, as yet unchecked."""
    if not file.is_file():
        raise HyperPlanError(f"there is no file '{file}'", "give the source as file.py:function")
    try:
        result = _find(_load(file.resolve()), name, file)()
    except HyperPlanError:
        raise
    except SyntaxError as error:
        location = Location("", error.filename or str(file), error.lineno or 1)
        raise HyperPlanError(f"SyntaxError: {error.msg}", "correct that line", location) from error
    except (Exception, SystemExit) as error:
        raised_at = Locator().of_exception(error)
        remedy = (
            "check that the file and the function run in plain Python" if raised_at else _REMEDY
        )
        raise HyperPlanError(
            f"{file}:{name} fails: {summarize(error)}", remedy, raised_at
        ) from error
    if not isinstance(result, tuple | list) or len(result) != 2:
        found = f"{len(result)} values" if isinstance(result, tuple) else type(result).__name__
        raise HyperPlanError(f"{file}:{name} returns {found}, not (module, batch)", _REMEDY)
    return result[0], result[1]


def _load(file: Path) -> ModuleType:
    sys.path.insert(0, str(file.parent))
    # Under its own name a neighbour can import it, but it must not displace a loaded module.
    name = file.stem if file.stem not in sys.modules else f"hyperplan_source_{file.stem}"
    loader = SourceFileLoader(name, str(file))
    spec = importlib.util.spec_from_file_location(name, file, loader=loader)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    loader.exec_module(module)
    return module


def _find(module: ModuleType, name: str, file: Path) -> Any:
    if callable(function := getattr(module, name, None)):
        return function
    own = [
        key
        for key, item in vars(module).items()
        if isinstance(item, FunctionType) and item.__module__ == module.__name__
    ]
    cause = f"'{file}' has no function '{name}'" if name else f"no function of '{file}' is named"
    known = f"; it defines {', '.join(own)}" if own else ""
    raise HyperPlanError(cause, f"give the source as {file}:FUNCTION{known}")
