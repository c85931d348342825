"""Hides `writeOnly` arguments, in calls that were rejected as much as in those that ran."""

from functools import cache
from typing import Any

from skillyard.manifest.schemas.nodes import Node, type_of
from skillyard.sdk.jsonvalues import dumps

MASK = "***"


class Masks:
    def __init__(self) -> None:
        self.holds_secret = cache(_holds_secret)

    def apply(self, nodes: list[Node], value: Any, secrets: list[str]) -> Any:
        """The value with its secrets masked, and added to `secrets`. Any branch that marks a value counts."""
        guarded = [node for node in nodes if self.holds_secret(node)]
        if not guarded:
            return value
        parts = [part for node in nodes for part in node.possible]
        # In a value of the wrong shape, such as an object sent as text, the secret could be anywhere.
        is_misshapen = isinstance(value, str | list | dict) and not any(
            type_of(value) in node.types for node in guarded
        )
        if is_misshapen or any(part.keywords.get("writeOnly") for part in parts):
            return hide(value, secrets)
        if isinstance(value, dict):
            return {key: self._inner(parts, key, item, secrets) for key, item in value.items()}
        if isinstance(value, list):
            return [self._inner(parts, index, item, secrets) for index, item in enumerate(value)]
        return value

    def _inner(self, parts: list[Node], key: str | int, item: Any, secrets: list[str]) -> Any:
        nodes = [child for part in parts for child in part.children(key) if child.schema is not False]
        if isinstance(key, int):
            nodes += [node for part in parts for node in part.one("contains", "unevaluatedItems")]
        elif not nodes:
            nodes = [
                node
                for part in parts
                for node in part.one("unevaluatedProperties")
                if node.schema is not False
            ]
            if not nodes and not any(key in part.required for part in parts):
                return hide(item, secrets)  # It may be a secret under a misspelt name.
        return self.apply(list(dict.fromkeys(nodes)), item, secrets)


def hide(value: Any, secrets: list[str]) -> str:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            hide(item, secrets)
    elif value is not None and value != "" and not isinstance(value, bool):
        secrets.append(value if isinstance(value, str) else dumps(value))
    return MASK


def _holds_secret(node: Node) -> bool:
    return any(part.keywords.get("writeOnly") for part in node.reach(Node.inner))
