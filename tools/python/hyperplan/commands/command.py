"""How a Python command parses its arguments, reports a refusal and exits."""

import argparse
import difflib
import os
import re
import signal
import sys
import warnings
from collections.abc import Callable, Iterable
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

    def respell(self, argv: list[str]) -> list[str]:
        """Forgives case, spaces, hyphens and underscores in flags and in choices among names."""
        words: list[str] = []
        rest = iter(argv)
        for word in rest:
            if word == "--":
                return [*words, word, *rest]
            name, *given = re.split(r"\s*=|\s+(?=\S)", word.lstrip(), maxsplit=1)
            flag = _spelt_as(name, self._option_string_actions) if name.startswith("-") else None
            if flag is None:
                if word.startswith("--"):
                    remedy = _suggest(name, self._option_string_actions, f"see {self.prog} --help")
                    raise HyperPlanError(f"there is no flag {name}", remedy)
                words.append(word)
                continue
            action = self._option_string_actions[flag]
            if action.choices and (value := given[0] if given else next(rest, None)) is not None:
                given = [_choose(flag, value, [str(choice) for choice in action.choices])]
            words.append("=".join([flag, *given]))
        return words


def _essence(name: str) -> str:
    return re.sub(r"[\s_-]", "", name).lower()


def _spelt_as(typed: str, names: Iterable[str]) -> str | None:
    return next((name for name in names if _essence(name) == _essence(typed)), None)


def _suggest(typed: str, names: Iterable[str], otherwise: str) -> str:
    known = {_essence(name): name for name in names}
    nearest = difflib.get_close_matches(_essence(typed), known, n=1)
    return f"did you mean {known[nearest[0]]}?" if nearest else otherwise


def _choose(flag: str, value: str, choices: list[str]) -> str:
    if choice := _spelt_as(value, choices):
        return choice
    raise HyperPlanError(
        f"{flag} is one of {', '.join(choices)}, not '{value}'",
        _suggest(value, choices, "--help explains them"),
    )


def positive(text: str) -> int:
    if not text.strip().isdecimal() or int(text) == 0:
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
            print(action(parser.parse_args(parser.respell(argv))), file=sys.stderr)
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
