"""Changes to an input schema that break callers: a field removed, renamed, retyped or newly required."""

from collections import deque
from collections.abc import Iterator
from typing import Any

from skillyard.errors import TooLarge
from skillyard.manifest.schemas.nodes import ALL_TYPES, Node, type_names

# The parts of a schema that describe one place in the arguments, in one branch of a union or another.
Place = frozenset[Node]

_MOST_COMPARISONS = 100_000
_ANYTHING = Node(True)


def breaking_changes(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    """One phrase for each field that callers of the old schema would now get wrong."""
    queue = deque([("", frozenset({Node(old)}), frozenset({Node(new)}))])
    seen: set[tuple[Place, Place]] = set()
    found: list[str] = []
    while queue:
        path, was, now = queue.popleft()
        if (was, now) in seen:
            continue
        seen.add((was, now))
        if len(seen) > _MOST_COMPARISONS:
            raise TooLarge(
                "The input schema is too intricate to compare with the last. Bump the major version."
            )
        if _types(was) - _types(now):
            found.append(f"`{path[1:]}` is retyped from {_words(_types(was))} to {_words(_types(now))}")
            continue
        before, after = _inside(was), _inside(now)
        for step in before:
            if step in after:
                queue.append((path + step, before[step], after[step]))
            elif step.startswith("."):
                found.append(f"`{(path + step)[1:]}` is removed or renamed")
        if "object" in _types(was):
            for name in sorted(_required(now) - _required(was)):
                found.append(f"`{f'{path}.{name}'[1:]}` is newly required")
    return found


def _types(place: Place) -> frozenset[str]:
    """A part that names no type only adds a constraint, as under `then`, to those that do."""
    named = [node.types for node in place if node.types != ALL_TYPES]
    return frozenset().union(*named) if named else ALL_TYPES


def _required(place: Place) -> set[str]:
    """The fields that an object must have, whichever branch it takes."""
    objects = [_required_by(node) for node in place if "object" in node.types]
    return set.intersection(*objects) if objects else set()


def _required_by(node: Node) -> set[str]:
    unions = (frozenset(branches) for part in node.certain for branches in part.unions)
    return set(node.required).union(*map(_required, unions))


def _inside(place: Place) -> dict[str, Place]:
    """The places one step down: ".name" for a field, "[]" or "[0]" for items, "{}" for a map's values."""
    found: dict[str, set[Node]] = {}
    for part in sorted({part for node in place for part in node.possible}, key=lambda part: str(part.path)):
        for step, node in _steps(part):
            found.setdefault(step, set()).add(node)
    if "array" in _types(place):
        found.setdefault("[]", {_ANYTHING})
    return {step: frozenset(nodes) for step, nodes in found.items()}


def _steps(part: Node) -> Iterator[tuple[str, Node]]:
    yield from ((f".{name}", node) for name, node in part.properties.items())
    yield from ((f"[{index}]", node) for index, node in enumerate(part.listed("prefixItems", "items")))
    yield from (("[]", node) for node in part.one("items"))
    yield from (("{}", node) for node in part.one("additionalProperties") if node.keywords)


def _words(types: frozenset[str]) -> str:
    return "any type" if types == ALL_TYPES else type_names(types) or "nothing"
