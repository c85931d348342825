"""Evaluates the expressions in a step's values. Their results are never searched for more expressions.

This runs only in a runner, whose timeout and memory limit bound an expression that runs away.
"""

from collections.abc import Mapping
from typing import Any

from skillyard.errors import Invalid
from skillyard.manifest import cel
from skillyard.manifest.placeholders import as_text, interleave
from skillyard.manifest.workflow import expressions
from skillyard.manifest.workflow.expressions import Path
from skillyard.sdk.jsonvalues import shorten

Variables = Mapping[str, Any]


def render(value: Any, scope: Variables) -> Any:
    """A key whose value is just an optional argument that was not given is left out."""
    if isinstance(value, dict):
        return {key: render(item, scope) for key, item in value.items() if not is_left_out(item, scope)}
    if isinstance(value, list):
        return [render(item, scope) for item in value]
    if not isinstance(value, str):
        return value
    template = expressions.split(value)
    if template.whole:
        return evaluate(template.whole, scope)
    return interleave(template.literals, (_as_text(expression, scope) for expression in template.expressions))


def is_left_out(value: Any, scope: Variables) -> bool:
    path = expressions.whole_path(value) or ()
    return len(path) == 2 and path[0] == "args" and path[1] not in scope["args"]


def evaluate(expression: str, scope: Variables) -> Any:
    if path := expressions.as_path(expression):
        return _follow(path, scope)
    try:
        return cel.to_json(cel.evaluate(expression, scope))
    except cel.CelError as error:
        raise Invalid(f"${{{shorten(expression, 100)}}} cannot be worked out: {error}") from None


def _as_text(expression: str, scope: Variables) -> str:
    if (value := evaluate(expression, scope)) is None:
        raise Invalid(f"${{{shorten(expression, 100)}}} is null, so it cannot go into text")
    return as_text(value)


def _follow(path: Path, scope: Variables) -> Any:
    value: Any = scope
    for count, key in enumerate(path, 1):
        is_there = key < len(value) if isinstance(value, list) and isinstance(key, int) else False
        if not (is_there or (isinstance(value, dict) and key in value)):
            raise Invalid(f"there is no {shorten(expressions.written(path[:count]), 100)}")
        value = value[key]
    return value
