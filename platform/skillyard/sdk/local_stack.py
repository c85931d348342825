"""Reads the addresses that `skillyard up` writes in its home, for the client and for the server's settings."""

import json
from pathlib import Path

from skillyard.errors import SkillyardError

DEFAULT_HOME = Path(".skillyard")
ADDRESSES_FILE = "addresses.json"


def read_address(home: Path, name: str) -> str:
    try:
        return str(json.loads((home / ADDRESSES_FILE).read_bytes())[name])
    except (FileNotFoundError, NotADirectoryError, KeyError):
        raise SkillyardError(
            f"SKILLYARD_{name.upper()} is not set, and no local stack is running in {home}. "
            "Set it, or run `skillyard up`."
        ) from None
