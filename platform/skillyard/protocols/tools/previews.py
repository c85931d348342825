"""A short value with the shape of a long one. It is always whole JSON, and says where it was cut."""

from itertools import islice
from typing import Any

from skillyard.sdk.jsonvalues import dumps, shorten

# Characters of a string, entries of a list, fields of an object, levels: from generous to bare.
_CUTS = [(1500, 10, 40, 3), (300, 5, 30, 4), (100, 3, 20, 4), (60, 2, 12, 3), (40, 1, 8, 2), (30, 1, 5, 1)]


def preview(value: Any, characters: int) -> Any:
    for cut in _CUTS:
        if len(dumps(short := _cut(value, *cut))) <= characters:
            return short
    return "…"


def _cut(value: Any, characters: int, entries: int, fields: int, levels: int) -> Any:
    if isinstance(value, str) and len(value) > characters:
        return f"{value[:characters]}… ({len(value) - characters:,} more characters)"
    if not (value and isinstance(value, list | dict)):
        return value
    if levels == 0:
        return f"… ({len(value):,} {'items' if isinstance(value, list) else 'fields'})"
    limits = characters, entries, fields, levels - 1
    if isinstance(value, list):
        rest = [f"… ({len(value) - entries:,} more items)"] if len(value) > entries else []
        return [_cut(item, *limits) for item in value[:entries]] + rest
    kept = {shorten(name, 60): _cut(item, *limits) for name, item in islice(value.items(), fields)}
    return kept | ({"…": f"{len(value) - fields:,} more fields"} if len(value) > fields else {})
