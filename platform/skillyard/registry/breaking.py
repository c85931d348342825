"""Changes to an input schema that break callers: a field removed, renamed, retyped or newly required."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote

from skillyard.errors import TooLarge

# A number is an integer or a fraction, so that `integer` to `number` is seen to widen.
_ANY = frozenset({"null", "boolean", "integer", "fraction", "string", "array", "object"})
_TYPE_OF = {type(None): "null", bool: "boolean", int: "integer", float: "fraction", str: "string"}
_TYPE_OF |= {list: "array", dict: "object"}
_MOST_COMPARISONS = 100_000
_LONGEST_REFERENCE_CHAIN = 100


@dataclass
class _Shape:
    """What a schema accepts, with references and combinations folded in."""

    types: frozenset[str] = _ANY
    required: frozenset[str] = frozenset()
    # By the step that leads to them: ".name" for a field, "[]" or "[0]" for items, "{}" for a map's values.
    parts: dict[str, dict[int, Any]] = field(default_factory=dict)


def breaking_changes(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """One phrase for each field whose old values the new schema would refuse."""
    before, after = _Shapes(old), _Shapes(new)
    queue = deque([("", {id(old): old}, {id(new): new})])
    seen = set()
    found: list[str] = []
    while queue:
        path, olds, news = queue.popleft()
        if (pair := (frozenset(olds), frozenset(news))) in seen:
            continue
        seen.add(pair)
        if len(seen) > _MOST_COMPARISONS:
            raise TooLarge(
                "The input schema is too intricate to compare with the last. Bump the major version."
            )
        was, now = before.either(list(olds.values())), after.either(list(news.values()))
        found += _differences(path, was, now)
        queue += [(path + step, was.parts[step], now.parts[step]) for step in was.parts if step in now.parts]
    return found


def _differences(path: str, was: _Shape, now: _Shape) -> Iterator[str]:
    if path and was.types - now.types:
        yield f"`{path[1:]}` is retyped from {_words(was.types)} to {_words(now.types)}"
    elif "object" in was.types:
        for step in was.parts:
            if step.startswith(".") and step not in now.parts:
                yield f"`{(path + step)[1:]}` is removed or renamed"
        for name in sorted(now.required - was.required):
            yield f"`{f'{path}.{name}'[1:]}` is newly required"


def _words(types: frozenset[str]) -> str:
    if types == _ANY:
        return "any type"
    names = types - {"integer", "fraction"} | {"number"} if "fraction" in types else types
    return " or ".join(sorted(names)) or "nothing"


class _Shapes:
    def __init__(self, root: Mapping[str, Any]) -> None:
        self._root = root
        self._known: dict[int, _Shape] = {}

    def either(self, schemas: Sequence[Any], depth: int = 0) -> _Shape:
        shapes = [self._of(schema, depth) for schema in schemas]
        objects = [shape.required for shape in shapes if "object" in shape.types]
        required = frozenset.intersection(*objects) if objects else frozenset()
        return _Shape(frozenset().union(*(shape.types for shape in shapes)), required, _parts(shapes))

    def _of(self, schema: Any, depth: int) -> _Shape:
        if not isinstance(schema, Mapping) or depth > _LONGEST_REFERENCE_CHAIN:
            return _Shape(frozenset() if schema is False else _ANY)
        if id(schema) not in self._known:
            self._known[id(schema)] = _Shape()  # What a reference back to this schema adds: nothing.
            shapes = [_own(schema), *(self._of(one, depth + 1) for one in schema.get("allOf", ()))]
            shapes += [self.either(schema[key], depth + 1) for key in ("anyOf", "oneOf") if key in schema]
            if "$ref" in schema:
                shapes.append(self._of(self._target(schema["$ref"]), depth + 1))
            types = _ANY.intersection(*(shape.types for shape in shapes))
            required = frozenset[str]().union(*(shape.required for shape in shapes))
            self._known[id(schema)] = _Shape(types, required, _parts(shapes))
        return self._known[id(schema)]

    def _target(self, reference: str) -> Any:
        target: Any = self._root
        for step in unquote(reference).split("/")[1:]:
            try:
                target = target[
                    int(step) if isinstance(target, list) else step.replace("~1", "/").replace("~0", "~")
                ]
            except (LookupError, TypeError, ValueError):
                return True
        return target


def _own(schema: Mapping[str, Any]) -> _Shape:
    declared = schema.get("type", _ANY)
    types = {declared} if isinstance(declared, str) else set(declared)
    if "number" in types:
        types |= {"integer", "fraction"}
    if "type" not in schema and (values := [schema["const"]] if "const" in schema else schema.get("enum")):
        types = {_TYPE_OF[type(value)] for value in values}

    parts = {f".{name}": one for name, one in schema.get("properties", {}).items()}
    items = schema.get("items", True)
    positions = items if isinstance(items, list) else schema.get("prefixItems", ())
    parts |= {f"[{position}]": one for position, one in enumerate(positions)}
    if schema.get("type") == "array" or "items" in schema:
        parts["[]"] = items
    if isinstance(extras := schema.get("additionalProperties"), Mapping):
        parts["{}"] = extras
    required = frozenset(schema.get("required", ()))
    return _Shape(_ANY & types, required, {step: {id(one): one} for step, one in parts.items()})


def _parts(shapes: Sequence[_Shape]) -> dict[str, dict[int, Any]]:
    merged: dict[str, dict[int, Any]] = {}
    for shape in shapes:
        for step, schemas in shape.parts.items():
            merged.setdefault(step, {}).update(schemas)
    return merged
