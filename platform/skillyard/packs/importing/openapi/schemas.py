"""Turns OpenAPI's schemas into one JSON Schema for a skill's arguments.

Whatever changes makes the schema looser, never stricter, since the API checks each request itself.
"""

import math
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Any

from skillyard.manifest.placeholders import as_text
from skillyard.packs.importing.openapi.document import Document, Json, Unsupported, sequence, text
from skillyard.sdk.jsonvalues import dumps, shorten, storable

_COPIED = """
    type enum const format pattern minLength maxLength minimum maximum exclusiveMinimum exclusiveMaximum
    multipleOf minItems maxItems uniqueItems minProperties maxProperties dependentRequired minContains
    contentEncoding contentMediaType writeOnly deprecated"""
_KEYWORDS = frozenset(_COPIED.split())
_INSIDE = ("items", "prefixItems", "contains", "additionalProperties", "propertyNames", "unevaluatedItems")
_INSIDE_BY_NAME = ("properties", "patternProperties")
_ALONGSIDE = ("allOf", "anyOf", "oneOf")
# A looser schema inside one of these could make the whole stricter.
_UNSAFE = "not if dependentSchemas dependencies unevaluatedProperties maxContains $dynamicRef"
_CONDITIONS = _UNSAFE.split()
_RULES = {*_KEYWORDS, *_INSIDE, *_INSIDE_BY_NAME, *_ALONGSIDE, "required"} - {"deprecated", "writeOnly"}
_BEYOND_FIELDS = {"anyOf", "oneOf", "enum", "const", "patternProperties", "propertyNames", "minProperties"}
_BEYOND_FIELDS |= {"maxProperties", "dependentRequired", *_CONDITIONS}

_MOST_BYTES = 96 * 1024
_LONGEST_DESCRIPTION = 1000
_LONGEST_EXAMPLE = 200
# Tried in turn until the schema fits: how many levels keep their descriptions, and how many are kept at all.
_DETAILS = ((12, 12), (2, 12), (1, 12), (1, 6), (1, 4), (1, 3), (1, 2), (1, 1), (0, 1))


class Schemas:
    """Questions about the schemas of one document."""

    def __init__(self, document: Document) -> None:
        self.document = document
        self._holds_secret: dict[str, bool] = {}

    def parts(self, schema: Any, keywords: Collection[str] = ("allOf",)) -> list[Json]:
        """The schema, what it refers to, and what it lists under these keywords, each once."""
        found = [schema] if isinstance(schema, dict) else []
        seen = {id(schema)}
        for part in found:
            others = [other for keyword in keywords for other in sequence(part.get(keyword))]
            if "$ref" in part:
                with suppress(Unsupported):  # It is reported when the schema is converted.
                    others.append(self.document.target(part["$ref"]))
            found += [other for other in others if isinstance(other, dict) and id(other) not in seen]
            seen.update(map(id, others))
        return found

    def may_be(self, schema: Any, kind: str) -> bool:
        sign = {"array": "items", "object": "properties"}[kind]
        return any(
            sign in part or kind in sequence(part.get("type")) for part in self.parts(schema, _ALONGSIDE)
        )

    def is_file(self, schema: Any) -> bool:
        return any(
            part.get("format") == "binary" or ("contentMediaType" in part and "contentEncoding" not in part)
            for part in self.parts(schema, (*_ALONGSIDE, "items"))
        )

    def read_only(self, schema: Any) -> set[str]:
        fields = (field for part in self.parts(schema) for field in _properties(part).items())
        return {name for name, field in fields if any(part.get("readOnly") for part in self.parts(field))}

    def fields(self, schema: Any) -> tuple[Json, list[str]]:
        """The fields that a request may hold, and the names of those that it must."""
        parts, hidden = self.parts(schema), self.read_only(schema)
        found: Json = {}
        for name, field in (field for part in parts for field in _properties(part).items()):
            found[name] = {"allOf": [found[name], field]} if name in found else field
        required = [name for part in parts for name in _required(part) if name not in hidden]
        found |= {name: {} for name in required if name not in found}
        return {name: field for name, field in found.items() if name not in hidden}, required

    def holds_file(self, schema: Any) -> bool:
        fields = (field for part in self.parts(schema, _ALONGSIDE) for field in _properties(part).values())
        return self.is_file(schema) or any(map(self.is_file, fields))

    def is_only_fields(self, schema: Any) -> bool:
        """Whether its fields say all that there is to say about it."""
        parts = self.parts(schema)
        for part in parts:
            if _BEYOND_FIELDS & part.keys() or part.get("additionalProperties", False) is not False:
                return False
            try:
                self.document.resolved(part, "a schema")
            except Unsupported:
                return False
        return any(_properties(part) or part.get("additionalProperties") is False for part in parts)

    def holds_secret(self, schema: Any) -> bool:
        seen: set[str] = set()
        pending = [schema]
        while pending:
            if isinstance(value := pending.pop(), list):
                pending += value
            elif isinstance(value, dict):
                reference = text(value.get("$ref"))
                if _is_secret(value) or self._holds_secret.get(reference):
                    self._holds_secret[text(schema.get("$ref"))] = "$ref" in schema
                    return True
                pending += value.values()
                if reference and reference not in seen and reference not in self._holds_secret:
                    seen.add(reference)
                    with suppress(Unsupported):
                        pending.append(self.document.target(reference))
        self._holds_secret |= dict.fromkeys(seen, False)
        return False

    def input_schema(self, arguments: Json, required: list[str]) -> tuple[Json, list[str]]:
        """The schema of these arguments, and notes on what it lacks."""
        for described, depth in _DETAILS:
            conversion = _Conversion(self, described, depth)
            with suppress(_TooLarge):
                schema = conversion.root(arguments, required)
                if len(dumps(schema).encode(errors="replace")) <= _MOST_BYTES:
                    return schema, list(conversion.notes)
        raise Unsupported(f"its arguments alone need a schema of more than {_MOST_BYTES:,} bytes")


class _TooLarge(Exception):
    """Ends a conversion early, since a few references can reach most of a large document."""


class _Conversion:
    def __init__(self, schemas: Schemas, described: int, depth: int) -> None:
        self._schemas, self._described, self._depth = schemas, described, depth
        self._names: dict[str, str] = {}  # in $defs, by reference
        self._taken: set[str] = set()
        self._pending: list[tuple[str, Any, int]] = []
        self._count = 0
        self.notes: dict[str, None] = {}

    def root(self, arguments: Json, required: list[str]) -> Json:
        properties = {name: self._schema(self._opened(schema), 1) for name, schema in arguments.items()}
        # Converting a definition appends those that it refers to, so this loop reaches them all.
        definitions = {name: self._schema(target, level) for name, target, level in self._pending}
        extras = {"required": required, "$defs": definitions}
        return {"type": "object", "properties": properties} | {key: one for key, one in extras.items() if one}

    def _opened(self, schema: Any) -> Any:
        """An argument's own type is written in place, where a model sees it."""
        if isinstance(schema, dict) and schema.keys().isdisjoint(_RULES):
            with suppress(Unsupported):
                return self._schemas.document.resolved(schema, "a schema")
        return schema

    def _schema(self, given: Any, level: int, hidden: Collection[str] = ()) -> Any:
        self._count += 1
        if self._count > _MOST_BYTES // 8:
            raise _TooLarge
        if not isinstance(given, dict):
            if not isinstance(given, bool | None):
                shown = shorten(repr(given), 60)
                self.notes[f"Left for the API to check: {shown}, which is no schema"] = None
            return given if isinstance(given, bool) else {}
        if level > self._depth:
            self.notes[f"Left for the API to check, for size: values more than {self._depth} deep"] = None
            return {"writeOnly": True} if self._schemas.holds_secret(given) else {}
        schema = self._constraints(given) | dict(self._nested(given, level, hidden))
        if "$ref" in given:
            schema |= self._reference(given["$ref"], level)
        if given.get("nullable") is True:
            schema = _nullable(schema)
        if _is_secret(given):
            schema["writeOnly"] = True
        return self._annotations(given, level) | schema

    def _constraints(self, given: Json) -> Json:
        schema = {key: value for key, value in given.items() if key in _KEYWORDS and not _is_infinite(value)}
        for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
            if isinstance(schema.get(exclusive), bool) and schema.pop(exclusive) and bound in schema:
                schema[exclusive] = schema.pop(bound)
        if schema.get("type") == "string" and isinstance(choices := schema.get("enum"), list):
            schema["enum"] = [one if one is None else as_text(one) for one in choices]  # unquoted in YAML
        for keyword in (keyword for keyword in _CONDITIONS if keyword in given):
            self.notes[f"Left for the API to check: `{keyword}`"] = None
        return schema

    def _nested(self, given: Json, level: int, hidden: Collection[str]) -> Iterator[tuple[str, Any]]:
        hidden = {*hidden, *self._schemas.read_only(given)}
        for keyword in _INSIDE_BY_NAME:
            if isinstance(fields := given.get(keyword), dict):
                shown = (name for name in fields if name not in hidden)
                yield keyword, {name: self._schema(fields[name], level + 1) for name in shown}
        if required := [name for name in _required(given) if name not in hidden]:
            yield "required", required
        for keyword in (keyword for keyword in _INSIDE if keyword in given):
            inner = [self._schema(one, level + 1) for one in sequence(given[keyword]) or [None]]
            yield keyword, inner if isinstance(given[keyword], list) else inner[0]
        every, *unions = (
            [self._schema(one, level, hidden) for one in sequence(given.get(word))] for word in _ALONGSIDE
        )
        # Real documents' oneOf branches overlap, which would refuse what the API accepts.
        first, *others = [union for union in unions if union] or [[]]
        every += [{"anyOf": union} for union in others]
        yield from ((keyword, one) for keyword, one in (("allOf", every), ("anyOf", first)) if one)

    def _reference(self, reference: Any, level: int) -> Json:
        try:
            target = self._schemas.document.target(reference)
        except Unsupported as error:
            self.notes[f"Left for the API to check: {error}"] = None
            return {}
        if reference not in self._names:
            name = re.sub(r"[^A-Za-z0-9_.-]+", "_", reference.rpartition("/")[2])
            name = self._names[reference] = unused(name, self._taken)
            self._taken.add(name)
            self._pending.append((name, target, level))
        return {"$ref": f"#/$defs/{self._names[reference]}"}

    def _annotations(self, given: Json, level: int) -> Json:
        description = text(given.get("description"))
        if level > self._described:
            if description:
                self.notes[f"Left out, for size: descriptions more than {self._described} deep"] = None
            return {}
        if len(description) > _LONGEST_DESCRIPTION:
            self.notes[f"Arguments' descriptions are cut to {_LONGEST_DESCRIPTION:,} characters"] = None
        description = shorten(storable(description), _LONGEST_DESCRIPTION)
        # Skillyard would send a `default`, and so overwrite what a partial update meant to leave alone.
        if given.get("default") is not None and (default := _brief(given["default"])):
            description = f"{description} Default: {default}.".strip()
        offered = [given["example"]] if "example" in given else given.get("examples")
        examples = [one for one in offered if _brief(one)][:3] if isinstance(offered, list) else []
        return {key: one for key, one in (("description", description), ("examples", examples)) if one}


def unused(name: str, taken: Collection[str]) -> str:
    candidates = (f"{name}_{number}" if number > 1 else name for number in range(1, len(taken) + 2))
    return next(candidate for candidate in candidates if candidate not in taken)


def _nullable(schema: Json) -> Json:
    if schema.keys() & {"$ref", "allOf", "anyOf", "const"}:
        branches = schema["anyOf"] if schema.keys() == {"anyOf"} else [schema]
        return {"anyOf": [*branches, {"type": "null"}]}
    for keyword, null in (("type", "null"), ("enum", None)):
        if keyword in schema and null not in sequence(schema[keyword]):
            schema[keyword] = [*sequence(schema[keyword]), null]
    return schema


def _properties(schema: Json) -> Json:
    return fields if isinstance(fields := schema.get("properties"), dict) else {}


def _required(schema: Json) -> list[str]:
    """Some documents write `required: true` in the field itself, as JSON Schema once did."""
    listed = [] if isinstance(names := schema.get("required"), bool) else map(text, sequence(names))
    fields = _properties(schema).items()
    marked = (name for name, field in fields if isinstance(field, dict) and field.get("required") is True)
    return list(dict.fromkeys([*listed, *marked]))


def _is_secret(schema: Json) -> bool:
    return schema.get("writeOnly") is True or schema.get("format") == "password"


def _is_infinite(value: Any) -> bool:
    return isinstance(value, float) and not math.isfinite(value)


def _brief(value: Any) -> str:
    """The value as JSON, or nothing if that is long or cannot be stored."""
    with suppress(ValueError):
        if len(written := dumps(value)) <= _LONGEST_EXAMPLE and storable(written) == written:
            return written
    return ""
