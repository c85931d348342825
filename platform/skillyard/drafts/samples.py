"""A plausible result from an output schema, to stand in for a step that a test run does not make."""

from typing import Any

from skillyard.manifest.schemas.nodes import ALL_TYPES, Node

_MOST_VALUES = 500
_DEEPEST = 8
_TEXTS = {
    "date": "2030-01-01",
    "date-time": "2030-01-01T09:00:00Z",
    "time": "09:00:00Z",
    "email": "someone@example.com",
    "uri": "https://example.com/",
    "uuid": "00000000-0000-4000-8000-000000000000",
}


def sample_of(schema: dict[str, Any] | None) -> Any:
    return _Sampler().value(Node(schema or {}), _DEEPEST)


class _Sampler:
    def __init__(self) -> None:
        self._left = _MOST_VALUES  # a schema may refer to itself

    def value(self, node: Node, depth: int) -> Any:
        self._left -= 1
        parts = list(node.reach(lambda part: part.certain + [_first(branches) for branches in part.unions]))
        keywords = {word: value for part in reversed(parts) for word, value in part.keywords.items()}
        stated = [*keywords.get("examples", ()), *(choice for part in parts for choice in part.choices or ())]
        for value in [*stated, keywords.get("default")]:
            if value is not None and node.accepts(value):
                return value
        types = ALL_TYPES.intersection(*(part.types for part in parts))
        if depth == 0 or self._left < 0:
            return None
        if "object" in types:
            fields = {name: field for part in parts for name, field in part.properties.items()}
            return {name: self.value(field, depth - 1) for name, field in fields.items()}
        if "array" in types:
            items = [item for part in parts for item in part.children(0)][:1]
            count = min(max(keywords.get("minItems", 1), 1), keywords.get("maxItems", 10), 10)
            return [self.value(item, depth - 1) for item in items * int(count)]
        if "string" in types:
            text = "sample".ljust(int(min(keywords.get("minLength", 0), 1000)), "-")
            return _TEXTS.get(keywords.get("format", ""), text[: int(keywords.get("maxLength", 1000))])
        if "integer" in types:
            bounds = (keywords.get(word, 0) for word in ("minimum", "maximum"))
            return next(
                (one for one in (1, *bounds, keywords.get("exclusiveMinimum", 0) + 1) if node.accepts(one)), 1
            )
        return True if "boolean" in types else None


def _first(branches: list[Node]) -> Node:
    return next((branch for branch in branches if branch.types != {"null"}), branches[0])
