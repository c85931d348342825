"""Spares the SDK, which parses on the event loop, the arguments of a large `tools/call`."""

import json
from contextlib import suppress

from skillyard.sdk.jsonvalues import Unparsed


def take_arguments(body: bytes) -> tuple[bytes, str | None]:
    """The message without its arguments, and those as text. Any other message is left for the SDK to judge."""
    with suppress(ValueError, RecursionError):
        match message := json.loads(body):
            case {"method": "tools/call", "params": {"arguments": dict()} as params}:
                arguments = Unparsed.of(params.pop("arguments"))
                return json.dumps(message).encode(), arguments.text
    return body, None
