"""Regular expressions that match in linear time, so that no argument can stall the orchestrator."""

import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import jsonschema_rs

LINEAR = jsonschema_rs.RegexOptions()
_TOKEN = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]|\(\?[=!]|.", re.DOTALL)


@lru_cache(maxsize=1024)
def matcher(pattern: str) -> Callable[[str], bool]:
    """Raises ValueError for a pattern that is invalid or needs backtracking."""
    return jsonschema_rs.validator_for({"pattern": pattern}, pattern_options=LINEAR).is_valid


class Pattern:
    """The `pattern` keyword, with look-aheads right after ^, as generated schemas often have.

    The linear engine has none, but each of these is just another pattern that must match, or must not.
    """

    def __init__(self, parent_schema: dict[str, Any], value: Any, schema_path: list[str | int]) -> None:
        self._conditions = [(matcher(pattern), wanted) for pattern, wanted in conditions(value)]

    def validate(self, instance: Any) -> None:
        if isinstance(instance, str) and any(test(instance) != wanted for test, wanted in self._conditions):
            raise ValueError("does not match the pattern")


def conditions(pattern: str) -> list[tuple[str, bool]]:
    """Patterns that together mean this one, each with whether it must match."""
    pieces, depth = [], 0
    for token in _TOKEN.findall(pattern):
        if depth == 0:
            pieces.append("")
        pieces[-1] += token
        depth += token.startswith("(") - (token == ")")
    if depth or pieces[:1] != ["^"] or "|" in pieces:
        return [(pattern, True)]
    found, rest = [], pieces[1:]
    while rest and rest[0].startswith(("(?=", "(?!")) and "".join(rest[1:2]) not in ("*", "+", "?", "{"):
        look_ahead = rest.pop(0)
        found.append((f"^(?:{look_ahead[3:]}", look_ahead[2] == "="))
    return [*found, ("^" + "".join(rest), True)]
