"""The exception that carries a refusal to the user."""

import linecache
from dataclasses import dataclass


@dataclass(frozen=True)
class Location:
    """A line of the user's code, and the path of the module that ran it ("" for the root)."""

    module: str
    file: str
    line: int


class HyperPlanError(Exception):
    """Input that HyperPlan cannot use. The text is complete without a traceback."""

    def __init__(self, cause: str, remedy: str, location: Location | None = None) -> None:
        super().__init__(cause, remedy)
        self.cause, self.remedy, self.location = cause, remedy, location

    def __str__(self) -> str:
        if self.location is None:
            return f"error: {self.cause}\nnote: {self.remedy}"
        at = self.location
        module = f"{at.module}: " if at.module else ""
        text = linecache.getline(at.file, at.line).strip()
        quoted = f"    {text}\n" if text else ""
        return f"{at.file}:{at.line}: error: {module}{self.cause}\n{quoted}note: {self.remedy}"


def summarize(error: BaseException) -> str:
    """Another library's exception in one line."""
    first, *rest = [line.strip() for line in str(error).strip().splitlines()] or [""]
    text = f"{first} {rest[0]}" if rest and first.endswith(":") else first
    return f"{type(error).__name__}: {text}" if text else type(error).__name__
