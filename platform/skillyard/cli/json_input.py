"""JSON given to an option: inline, as @FILE, or as - for standard input."""

import json
import sys
from collections import Counter
from pathlib import Path
from typing import Any

from skillyard.errors import Invalid


def read_json(option: str, given: str) -> Any:
    inline = given != "-" and not given.startswith("@")
    source = option if inline else f"{option} {given}"
    try:
        return json.loads(given if inline else _read_bytes(given), object_pairs_hook=_without_duplicates)
    except OSError as error:
        raise Invalid(f"{source} cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise Invalid(f"{source} is not UTF-8 text. Save it as UTF-8.") from None
    except json.JSONDecodeError as error:
        hint = """ Quote it for the shell, as in '{"city": "Oslo"}', or give @FILE.""" if inline else ""
        place = f"line {error.lineno}, column {error.colno}"
        raise Invalid(f"{source} is not JSON: {error.msg} at {place}.{hint}") from None
    except RecursionError:
        raise Invalid(f"{source} is nested too deeply.") from None
    except ValueError as error:
        raise Invalid(f"{source}: {error}") from None


def read_arguments(given: str) -> dict[str, Any]:
    arguments = read_json("--args", given)
    if not isinstance(arguments, dict):
        raise Invalid('--args must be a JSON object, as in {"city": "Oslo"}.')
    return arguments


def _read_bytes(given: str) -> bytes:
    return sys.stdin.buffer.read() if given == "-" else Path(given[1:]).expanduser().read_bytes()


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {key!r} is given more than once. Keep one.")
    return members
