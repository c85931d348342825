"""Puts the secrets back into arguments that an approver has edited. It never guesses which goes where."""

import json
from collections import defaultdict
from typing import Any

from skillyard.common.scrubbing import MASK
from skillyard.errors import Invalid
from skillyard.sdk.jsonvalues import dumps


def unmask(edited: Any, masked: Any, real: Any) -> Any:
    """An approver edits what they saw. Where that was masked and is left alone, the real value goes back."""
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
    """Items may be dropped or moved, so each is known by how it looked. Only a lone changed one is by its place."""
    places = defaultdict(list)
    for place, item in enumerate(masked):
        places[_look(item)].append(place)
    looks = [_look(item) for item in edited]
    changed = [place for place, item in enumerate(masked[: len(looks)]) if _look(item) != looks[place]]
    if len(edited) == len(masked) and (
        not changed or (len(changed) == 1 and looks[changed[0]] not in places)
    ):
        return [unmask(*items) for items in zip(edited, masked, real, strict=True)]
    return [
        real[places[look][0]] if len(places[look]) == 1 else _as_typed(item, masked, real)
        for item, look in zip(edited, looks, strict=True)
    ]


def _as_typed(edited: Any, masked: Any, real: Any) -> Any:
    if MASK in dumps(edited) and masked != real:
        raise Invalid(
            f"The call still awaits approval. It is not clear which secret a {MASK} in the edit stands for. "
            "Write its value out, change one item of a list and move none, or deny the call."
        )
    return edited


def _look(value: Any) -> str:
    return json.dumps(value, sort_keys=True)
