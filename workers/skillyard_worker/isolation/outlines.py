"""Reduces a large `ctx` request, in a helper process, to one that the event loop can take in at once."""

from typing import Any

from skillyard.sdk.jsonvalues import Unparsed, decode, dumps

MAX_GATHERED = 10_000


def outline(payload: bytes, max_bytes: int, max_nesting: int) -> Any:
    """The checked request, with each list or object in it left as text. A gather's calls are so one by one."""
    request = decode(payload, "request", max_bytes, max_nesting)[0]
    if not isinstance(request, dict) or len(request) > 100:
        return None
    return {name: _unparsed(name, item) for name, item in request.items()}


def _unparsed(name: str, item: Any) -> Any:
    if name == "calls" and isinstance(item, list):
        return [Unparsed(dumps(call)) for call in item[: MAX_GATHERED + 1]]  # one too many is refused
    return Unparsed(dumps(item)) if name == "value" or isinstance(item, dict | list) else item
