"""The frames on a channel: a header, a JSON object, and a payload that is passed on without escaping."""

import json
import struct
from typing import Any, NamedTuple

# The token comes first, so that stray bytes are known for what they are before any size is believed.
HEADER = struct.Struct("!16sII")
LOADING = bytes(16)  # the token before the first job

# What the worker tells a template: a pid to reap, or FORK with a channel and a log attached.
ORDER = struct.Struct("!q")
FORK = 0

MAX_MESSAGE_BYTES = 1024 * 1024
MAX_REQUESTS_IN_FLIGHT = 64
# A request wraps a skill's value in a few keys and levels of its own.
ENVELOPE_BYTES = 64 * 1024
ENVELOPE_LEVELS = 3


class Frame(NamedTuple):
    token: bytes
    message: dict[str, Any]
    payload: bytes = b""

    def pack(self) -> bytes:
        message = json.dumps(self.message).encode()
        return HEADER.pack(self.token, len(message), len(self.payload)) + message + self.payload
