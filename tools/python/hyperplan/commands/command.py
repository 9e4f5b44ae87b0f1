"""How a Python command parses its arguments, reports a refusal and exits."""

import argparse
import os
import signal
import sys
import warnings
from collections.abc import Callable
from typing import NoReturn

from hyperplan.errors import HyperPlanError


class Parser(argparse.ArgumentParser):
    def __init__(self, name: str, version: str, description: str, examples: str) -> None:
        super().__init__(
            prog=name,
            description=description,
            epilog=f"Examples:\n{examples}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        self.add_argument("--version", action="version", version=f"{name} {version}")

    def error(self, message: str) -> NoReturn:
        raise HyperPlanError(message, f"see {self.prog} --help")


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"'{text}' is not a positive whole number")
    return int(text)


def run(parser: Parser, action: Callable[[argparse.Namespace], str], argv: list[str]) -> int:
    """Runs `action`, which returns a summary for the user, and gives the exit status."""

    def show_warning(message: Warning | str, *_: object) -> None:
        print(f"{parser.prog}: warning: {message}", file=sys.stderr)

    # transformers' advice is about its own API. What matters to our user, we say ourselves.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = show_warning  # type: ignore[assignment]
            print(action(parser.parse_args(argv)), file=sys.stderr)
    except HyperPlanError as error:
        print(error if error.location else f"{parser.prog}: {error}", file=sys.stderr)
        return 1
    except ModuleNotFoundError as error:
        print(
            f"{parser.prog}: error: {sys.executable} has no package '{error.name}'\n"
            f"note: install it, or run this as ./dev exec {parser.prog}",
            file=sys.stderr,
        )
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return 0
