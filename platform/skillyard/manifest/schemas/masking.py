"""Hides `writeOnly` arguments, of rejected calls too, and restores them in arguments that an approver has edited."""

import json
from collections import defaultdict
from typing import Any

from skillyard.common.scrubbing import MASK
from skillyard.errors import Invalid
from skillyard.manifest.schemas.nodes import Node, type_of
from skillyard.sdk.jsonvalues import dumps


def mask(nodes: list[Node], value: Any, secrets: list[str]) -> Any:
    """The value with its secrets masked, and added to `secrets`. Any branch that marks a value counts."""
    types = [node.types for node in nodes if node.holds_secret]
    if not types:
        return value
    # In a value of the wrong shape, such as an object sent as text, the secret could be anywhere.
    is_misshapen = isinstance(value, str | list | dict) and not any(type_of(value) in some for some in types)
    if is_misshapen or any(node.is_secret for node in nodes):
        return hide(value, secrets)
    parts = [part for node in nodes for part in node.possible]
    if isinstance(value, dict):
        return {key: _mask_member(parts, key, item, secrets) for key, item in value.items()}
    if isinstance(value, list):
        return [_mask_member(parts, index, item, secrets) for index, item in enumerate(value)]
    return value


def _mask_member(parts: list[Node], key: str | int, item: Any, secrets: list[str]) -> Any:
    nodes = [child for part in parts for child in part.children(key) if child.schema is not False]
    if isinstance(key, int):
        nodes += [node for part in parts for node in part.one("contains", "unevaluatedItems")]
    elif not nodes:
        extras = (node for part in parts for node in part.one("unevaluatedProperties"))
        nodes = [node for node in extras if node.schema is not False]
        if not nodes and not any(key in part.required for part in parts):
            return hide(item, secrets)  # It may be a secret under a misspelt name.
    return mask(list(dict.fromkeys(nodes)), item, secrets)


def hide(value: Any, secrets: list[str]) -> str:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            hide(item, secrets)
    elif value is not None and value != "" and not isinstance(value, bool):
        secrets.append(value if isinstance(value, str) else dumps(value))
    return MASK


def unmask(edited: Any, masked: Any, real: Any) -> Any:
    """Puts the real value back wherever the approver left a masked one unchanged. It never guesses."""
    if dumps(edited) == dumps(masked):
        return real
    if isinstance(edited, dict):
        known = masked.keys() & real.keys() if isinstance(masked, dict) else set()
        return {
            key: unmask(item, masked[key], real[key]) if key in known else _as_typed(item, masked, real)
            for key, item in edited.items()
        }
    if isinstance(edited, list) and isinstance(masked, list) and masked != real:
        return _unmask_items(edited, masked, real)
    return _as_typed(edited, masked, real)


def _unmask_items(edited: list[Any], masked: list[Any], real: list[Any]) -> list[Any]:
    """Items may be dropped or moved, so they are matched by their masked text, or by position if just one changed."""
    places = defaultdict(list)
    for place, item in enumerate(masked):
        places[_canonical(item)].append(place)
    texts = [_canonical(item) for item in edited]
    changed = [place for place, item in enumerate(masked[: len(texts)]) if _canonical(item) != texts[place]]
    if len(edited) == len(masked) and (
        not changed or (len(changed) == 1 and texts[changed[0]] not in places)
    ):
        return [unmask(*items) for items in zip(edited, masked, real, strict=True)]
    return [
        real[places[text][0]] if len(places[text]) == 1 else _as_typed(item, masked, real)
        for item, text in zip(edited, texts, strict=True)
    ]


def _as_typed(edited: Any, masked: Any, real: Any) -> Any:
    if MASK in dumps(edited) and masked != real:
        raise Invalid(
            f"The call still awaits approval. It is not clear which secret a {MASK} in the edit stands for. "
            "Write its value out, change one item of a list and move none, or deny the call."
        )
    return edited


def _canonical(value: Any) -> str:
    return json.dumps(value, sort_keys=True)
