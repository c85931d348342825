"""Reads arguments as a model meant them, where the schema leaves only one meaning."""

import json
import math
import re
from typing import Any

from skillyard import jsonvalues
from skillyard.errors import Invalid
from skillyard.registry.schemas.nodes import Node, Path, spell, type_of

_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,4299})(?P<inexact>(\.[0-9]+)?([eE][+-]?[0-9]+)?)")
_MAX_NESTING = 100


class Conversion:
    """One pass over one call's arguments, which are left as they are."""

    def __init__(self) -> None:
        # Items, and keys that the schema does not name, share one note: they are many, and may be data.
        self._notes: dict[tuple[Path, str], None] = {}

    @property
    def notes(self) -> list[str]:
        return [f"{spell(path)}: {what}" for path, what in self._notes]

    def apply(self, node: Node, value: Any, path: Path = ()) -> Any:
        if node.accepts(value):
            return value
        if (
            isinstance(value, str)
            and (read := _read(value, node.types, _MAX_NESTING - len(path))) is not None
        ):
            self._notes[path, f"read a string as {_article(type_of(read))}"] = None
            value = read
        if isinstance(value, dict):
            return self._fields(node.applying(value), value, path)
        if isinstance(value, list):
            return self._items(node.applying(value), value, (*path, "*"))
        return value

    def _items(self, parts: list[Node], items: list[Any], path: Path) -> list[Any]:
        items = list(items)
        for part in parts:
            for index, item in enumerate(items):
                if isinstance(item, str | dict | list):
                    for child in part.children(index):
                        items[index] = self.apply(child, items[index], path)
        return items

    def _fields(self, parts: list[Node], fields: dict[str, Any], path: Path) -> dict[str, Any]:
        required = {name for part in parts for name in part.required}
        converted = dict(fields)
        for part in parts:
            for name in list(converted):
                declared = part.properties.get(name)
                if converted[name] is not None:
                    for child in part.children(name):
                        converted[name] = self.apply(
                            child, converted[name], (*path, name if declared else "*")
                        )
                elif declared and name not in required and not declared.accepts(None):
                    self._notes[(*path, name), "dropped null for an optional field"] = None
                    del converted[name]
        return converted


def _article(kind: str) -> str:
    return f"an {kind}" if kind[0] in "aio" else f"a {kind}"


def _read(text: str, types: frozenset[str], levels: int) -> Any:
    """The one value of these types that the text spells, or None."""
    if "string" in types:
        return None
    if number := _NUMBER.fullmatch(text):
        if not number["inexact"]:
            return int(text) if "integer" in types else None
        return float(text) if "number" in types and math.isfinite(float(text)) else None
    if "boolean" in types and text.lower() in ("true", "false"):
        return text.lower() == "true"
    if {"{": "object", "[": "array"}.get(text.lstrip()[:1]) not in types:
        return None
    try:
        value = json.loads(text, object_pairs_hook=_unambiguous)
        jsonvalues.encode(value, "", max_bytes=8 * len(text), max_nesting=max(levels, 0))
    except (ValueError, RecursionError, Invalid):
        return None
    return value


def _unambiguous(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        raise ValueError("a key is given twice")
    return fields
