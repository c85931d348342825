"""Refuses a schema that is invalid, leads outside itself, or could stall whoever checks values with it."""

from graphlib import CycleError, TopologicalSorter
from typing import Any

import jsonschema_rs

from skillyard.errors import Invalid
from skillyard.manifest.schemas.nodes import ALL_TYPES, Node, Path
from skillyard.manifest.schemas.patterns import conditions, matcher
from skillyard.sdk import jsonvalues

MAX_BYTES = 256 * 1024
MAX_NESTING = 64
MAX_COMBINED = 10_000
MAX_CHAIN = 50


class FieldError(ValueError):
    """A problem at a known place below the value that was checked."""

    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(f"{'.'.join(map(str, path))}: {cause}" if path else cause)
        self.path = path
        self.cause = cause


def check_size(value: Any, place: Path, name: str = "it") -> None:
    try:
        jsonvalues.encode(value, name, max_bytes=MAX_BYTES, max_nesting=MAX_NESTING)
    except Invalid as error:
        raise FieldError(place, str(error)) from None


def check_input_schema(schema: dict[str, Any]) -> dict[str, Any]:
    check_schema(schema)
    if Node(schema).types != {"object"}:
        raise FieldError((), "must have `type: object`, with the arguments under `properties`")
    return schema


def check_schema(schema: dict[str, Any]) -> dict[str, Any]:
    check_size(schema, (), "schema")
    nodes = []
    for node in Node(schema).reach(Node.inner):
        _check_reference(node)
        _check_patterns(node)
        nodes.append(node)
    _check_identifiers(nodes)
    _check_combinations(nodes)
    try:
        jsonschema_rs.validator_for(schema, **nodes[0].options)
    except jsonschema_rs.ValidationError as error:
        raise FieldError(tuple(error.instance_path), _cause(error)) from None
    except ValueError as error:
        raise FieldError((), jsonvalues.shorten(str(error), 200)) from None
    return schema


def _cause(error: jsonschema_rs.ValidationError) -> str:
    keyword = error.instance_path[-1] if error.instance_path else None
    if keyword == "type":
        shown = jsonvalues.shorten(jsonvalues.dumps(error.instance), 60)
        return f'{shown} is not a JSON Schema type; use {", ".join(sorted(ALL_TYPES - {"null"}))} or "null"'
    if keyword == "required" and isinstance(error.instance, bool):
        return "belongs beside `properties`, as a list of names: required: [city]"
    if error.message.startswith("Unknown meta-schema"):
        return "$schema names no known draft; leave it out, or name draft 4, 6, 7, 2019-09 or 2020-12"
    return f"is not valid JSON Schema: {jsonvalues.shorten(error.message, 200)}"


def _check_reference(node: Node) -> None:
    for keyword in ("$dynamicRef", "$recursiveRef"):
        if keyword in node.keywords:
            raise FieldError((*node.path, keyword), "is not supported; use $ref")
    if "$ref" not in node.keywords:
        return
    place, reference = (*node.path, "$ref"), node.keywords["$ref"]
    if not isinstance(reference, str) or not (reference == "#" or reference.startswith("#/")):
        raise FieldError(
            place, 'must point inside this schema, in quotes, as "#/$defs/name" does; nothing is ever fetched'
        )
    try:
        found = isinstance(node.referred[0].schema, dict | bool)
    except (LookupError, ValueError, TypeError):
        found = False
    if not found:
        raise FieldError(place, f"{jsonvalues.shorten(reference, 80)!r} points to no schema")


def _check_identifiers(nodes: list[Node]) -> None:
    """An inner $id would make "#" mean one thing to the validator and another to the masks."""
    if any(node.referred for node in nodes):
        for node in nodes[1:]:
            for keyword in ("$id", "id"):
                if isinstance(name := node.keywords.get(keyword), str) and not name.startswith("#"):
                    raise FieldError((*node.path, keyword), "changes what $ref points to; remove it")


def _check_combinations(nodes: list[Node]) -> None:
    """References can make a short schema apply to one value without end, or billions of times."""
    graph = {node: node.alongside + node.one("not") for node in nodes}
    sizes: dict[Node, int] = {}
    chains: dict[Node, int] = {}
    try:
        for node in TopologicalSorter(graph).static_order():
            sizes[node] = 1 + sum(sizes[part] for part in graph[node])
            chains[node] = 1 + max((chains[part] for part in graph[node]), default=0)
            if sizes[node] > MAX_COMBINED or chains[node] > MAX_CHAIN:
                raise FieldError(node.path, "combines too many schemas for one value; simplify it")
    except CycleError as error:
        raise FieldError(error.args[1][0].path, "refers to itself with no field or item between") from None


def _check_patterns(node: Node) -> None:
    patterns: dict[Path, list[str]] = {("patternProperties", pattern): [pattern] for pattern in node.patterns}
    if isinstance(pattern := node.keywords.get("pattern"), str):
        patterns["pattern",] = [part for part, _ in conditions(pattern)]
    for place, parts in patterns.items():
        try:
            for part in parts:
                matcher(part)
        except ValueError:
            raise FieldError(
                node.path + place,
                "is not a regular expression that can be matched in linear time; check its syntax, and use "
                "no back-reference or look-around, other than look-aheads right after the ^ of a `pattern`",
            ) from None
