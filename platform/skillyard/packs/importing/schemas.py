"""Makes a server's schema publishable by loosening it. The server still checks arguments for itself."""

from copy import deepcopy
from typing import Any

from skillyard.errors import Invalid
from skillyard.manifest.schemas.nodes import Path, spell
from skillyard.manifest.schemas.soundness import FieldError, check_input_schema

_MOST_REPAIRS = 200
_OF_NAMES = ("properties", "patternProperties", "dependentSchemas", "dependencies", "$defs", "definitions")
# What else a schema would wrongly refuse without the keyword.
_GOES_WITH = {"if": ("then", "else"), "patternProperties": ("additionalProperties", "unevaluatedProperties")}


def publishable(given: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """The schema, and the places of what had to be left out."""
    schema = {"type": "object"} | deepcopy(given)
    if schema.keys() <= {"type", "$schema"}:
        schema["additionalProperties"] = True  # Skillyard refuses undeclared arguments by default.
    dropped: list[str] = []
    for _ in range(_MOST_REPAIRS):
        try:
            return check_input_schema(schema), dropped
        except FieldError as error:
            place = ("$schema",) if error.cause.startswith("$schema") else error.path
            if not (removed := _remove(schema, place)):
                raise Invalid(f"its schema {error}") from None
            dropped.append(spell(removed))
    raise Invalid(f"its schema has more than {_MOST_REPAIRS} faults")


def _remove(schema: Any, path: Path) -> Path:
    """Removes the innermost keyword on the path, and gives its place."""
    keywords: list[tuple[dict[str, Any], str, int]] = []
    is_name = False
    for depth, step in enumerate(path, 1):
        if isinstance(schema, dict) and step not in schema:
            return ()
        if isinstance(schema, dict) and isinstance(step, str) and not is_name:
            keywords.append((schema, step, depth))
            if step in ("not", "if"):  # Loosening what is inside these would tighten the whole.
                break
        is_name = not is_name and step in _OF_NAMES
        schema = schema[step]
    if not keywords:
        return ()
    holder, keyword, depth = keywords.pop()
    if keyword in _OF_NAMES and keyword != "patternProperties" and depth < len(path):
        holder[keyword][path[depth]] = {}  # One bad field must not cost the others.
        depth += 1
    else:
        for name in (keyword, *_GOES_WITH.get(keyword, ())):
            holder.pop(name, None)
    for outer, name, _ in keywords:
        if name == "oneOf" and "anyOf" not in outer:  # Looser branches may overlap.
            outer["anyOf"] = outer.pop("oneOf")
    return path[:depth]
