"""Gives a written value its meaning. Only what the author wrote is read for expressions, never what they give.

CEL has 64-bit integers and unordered maps. So a plain path never goes through it, and what does go through
is put back as it came.
"""

import json
import math
from collections.abc import Mapping
from datetime import datetime
from functools import cache, lru_cache
from typing import Any

from skillyard.errors import Invalid
from skillyard.jsonvalues import shorten
from skillyard.placeholders import as_text
from skillyard.workflows import expressions
from skillyard.workflows.expressions import Path

Scope = Mapping[str, Any]

EXTRA_FUNCTIONS = (
    *("min", "max", "sum", "split", "join", "replace", "trim"),
    *("substring", "indexOf", "lowerAscii", "upperAscii"),
)
_CEL_INTEGERS = range(-(2**63), 2**64)
# Stands in for an integer that CEL would round. It can be passed on and tested for equality, and no more.
_LONG = "long integer"


def render(value: Any, scope: Scope) -> Any:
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
    filled = [_as_text(expression, scope) for expression in template.expressions]
    return "".join(piece for pair in zip(template.literals, [*filled, ""], strict=True) for piece in pair)


def is_left_out(value: Any, scope: Scope) -> bool:
    path = expressions.whole_path(value) or ()
    return len(path) == 2 and path[0] == "args" and path[1] not in scope["args"]


def evaluate(expression: str, scope: Scope) -> Any:
    if path := expressions.as_path(expression):
        return _follow(path, scope)
    import cel  # a fifth of a second, which a workflow of plain paths does not pay

    named = _named(expression, scope)
    try:
        result = program(expression).execute(cel.Context(_for_cel(named), _functions()))
        return _Restorer(named).restore(result)
    except KeyError as error:
        cause = f"there is no {shorten(str(error), 60)}; test for it with has()"
    except (ArithmeticError, LookupError, RuntimeError, TypeError, ValueError) as error:
        cause = shorten(str(error), 400)
    raise Invalid(f"${{{shorten(expression, 100)}}} cannot be worked out: {cause}")


@lru_cache(maxsize=4096)
def program(expression: str) -> Any:
    import cel

    # CEL walks a map's keys in an order that differs from one process to the next, and a replay must not.
    return cel.compile(expressions.before_each_macro(expression, ".in_order()"))


@cache
def _functions() -> dict[str, Any]:
    from cel.stdlib import STDLIB_FUNCTIONS

    extras: dict[str, Any] = {name: STDLIB_FUNCTIONS[name] for name in EXTRA_FUNCTIONS}
    return extras | {"in_order": lambda items: sorted(items) if isinstance(items, dict) else items}


def _as_text(expression: str, scope: Scope) -> str:
    if (value := evaluate(expression, scope)) is None:
        raise Invalid(f"${{{shorten(expression, 100)}}} is null, so it cannot go into text")
    return as_text(value)


def _follow(path: Path, scope: Scope) -> Any:
    value: Any = scope
    for count, key in enumerate(path, 1):
        is_there = key < len(value) if isinstance(value, list) and isinstance(key, int) else False
        if not (is_there or (isinstance(value, dict) and key in value)):
            raise Invalid(f"there is no {shorten(expressions.written(path[:count]), 100)}")
        value = value[key]
    return value


def _named(expression: str, scope: Scope) -> dict[str, Any]:
    """As much of the scope as the expression names, since all that is passed to CEL is copied."""
    paths = [path for path in expressions.references(expression) if path[0] in scope]
    named = {}
    for root in dict.fromkeys(str(path[0]) for path in paths):
        value, keys = scope[root], [path[1] if path[1:] else None for path in paths if path[0] == root]
        is_partly_named = isinstance(value, dict) and None not in keys
        named[root] = {key: value[key] for key in keys if key in value} if is_partly_named else value
    return named


def _for_cel(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _for_cel(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_for_cel(item) for item in value]
    return {_LONG: str(value).encode()} if type(value) is int and value not in _CEL_INTEGERS else value


class _Restorer:
    """An object that came in gets its own order of keys back. One that CEL made gets them sorted."""

    def __init__(self, named: Scope) -> None:
        self._unread: list[Any] = list(named.values())
        self._objects: dict[str, Any] = {}

    def restore(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self.restore(item) for item in value]
        if isinstance(value, dict):
            return self._object(value)
        if isinstance(value, datetime):
            return value.isoformat()
        if isinstance(value, float) and not math.isfinite(value):
            raise ValueError("it is not a finite number")
        if value is None or isinstance(value, str | int | float):
            return value
        raise ValueError(f"JSON cannot hold its {type(value).__name__}; convert it with string()")

    def _object(self, value: dict[Any, Any]) -> Any:
        if isinstance(value.get(_LONG), bytes):
            return int(value[_LONG])
        if not all(isinstance(key, str) for key in value):
            raise ValueError("the keys of a map must be strings")
        for item in self._unread:  # grows as it is read
            if isinstance(item, dict):
                self._objects.setdefault(json.dumps(item, sort_keys=True), item)
            if isinstance(item, dict | list):
                self._unread += item.values() if isinstance(item, dict) else item
        self._unread = []
        made = {key: self.restore(value[key]) for key in sorted(value)}
        return self._objects.get(json.dumps(made, sort_keys=True), made)
