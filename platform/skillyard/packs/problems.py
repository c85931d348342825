"""What is wrong with a skill's files, and where."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from skillyard.errors import Invalid
from skillyard.sdk.jsonvalues import storable

_MOST_LISTED = 200


class Problem(NamedTuple):
    file: Path
    line: int
    message: str

    @property
    def shown_file(self) -> str:
        here = Path.cwd()
        return storable(str(self.file.relative_to(here) if self.file.is_relative_to(here) else self.file))

    @property
    def shown_message(self) -> str:
        return storable(self.message)

    def __str__(self) -> str:
        return f"{self.shown_file}:{self.line}: {self.shown_message}"


class Problems(Invalid):
    def __init__(self, problems: Iterable[Problem]) -> None:
        self.problems = sorted(set(problems))
        lines = [str(problem) for problem in self.problems[:_MOST_LISTED]]
        if len(self.problems) > _MOST_LISTED:
            lines.append(f"and {len(self.problems) - _MOST_LISTED:,} more")
        heading = [f"{len(self.problems):,} problems"] if len(lines) > 1 else []
        super().__init__("\n".join(heading + lines))


def problem(file: Path, line: int, message: str) -> Problems:
    return Problems([Problem(file, line, message)])
