"""Strict JSON: a value that would not survive a round trip is refused, with its path and the cause."""

import json
import math
import sys
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from skillyard.errors import Invalid, TooLarge
from skillyard.sdk import conversion
from skillyard.sdk.conversion import NotJson

_encoder = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":"))
# Python reads no integer of more than 4,300 digits back.
_LARGEST_INTEGER = 10**4300 - 1
_TOO_MANY_DIGITS, _TO_ZEROS = b"0" * 4301, bytes.maketrans(b"123456789", b"0" * 9)
_SCALARS = frozenset({str, int, float, bool, type(None)})


@dataclass(frozen=True, slots=True)
class Unparsed:
    """A possibly large value, kept as JSON text so that only a helper process or a runner parses it."""

    text: str

    @classmethod
    def of(cls, value: Any) -> "Unparsed":
        """Wraps a result of `json.loads`. NaN and infinity are kept, so that `encode` can name their path."""
        # As ASCII, because one emoji makes Python keep all of a text in four bytes a character.
        return cls(json.dumps(value, separators=(",", ":")))


def dumps(value: Any) -> str:
    """Compact text for a value already known to be JSON."""
    return _encoder.encode(value)


def encode(value: Any, name: str, *, max_bytes: int, max_nesting: int) -> str:
    """Compact text for any value, or `Invalid`. `name` starts the path in the message."""
    if text := _plain_text(value, name, max_bytes, max_nesting):
        return text
    try:
        _check(value, max_nesting)
    except NotJson as problem:
        raise Invalid(f"{name}{''.join(reversed(problem.path))} {problem}") from None
    except _TooDeep:
        raise TooLarge(f"{name} is nested more than {max_nesting} levels deep") from None
    require_size(text := dumps(value), name, max_bytes)
    return text


def encode_with_models(value: Any, name: str, max_bytes: int, max_nesting: int) -> str:
    """As `encode`, but models, dates, arrays and the like are converted, at any depth."""
    if text := _plain_text(value, name, max_bytes, max_nesting):
        return text
    try:
        value = conversion.to_json(value)
    except RecursionError:
        raise TooLarge(f"{name} is nested more than {max_nesting} levels deep") from None
    return encode(value, name, max_bytes=max_bytes, max_nesting=max_nesting)


def encode_result(value: Any, max_bytes: int, max_nesting: int) -> bytes:
    """As `encode_with_models`. pydantic writes plain values three times as fast, if it is loaded anyway."""
    if (pydantic := sys.modules.get("pydantic_core")) and _is_plain([value], max_nesting):
        with suppress(Exception):  # a lone surrogate, or a skill's own older pydantic
            data: bytes = pydantic.to_json(value, inf_nan_mode="constants")
            # pydantic does not refuse these. They may be mere text, which the slow way finds out.
            is_suspect = (
                b"NaN" in data or b"Infinity" in data or _TOO_MANY_DIGITS in data.translate(_TO_ZEROS)
            )
            if len(data) <= max_bytes and not is_suspect:
                return data
    return encode_with_models(value, "result", max_bytes, max_nesting).encode()


def _plain_text(value: Any, name: str, max_bytes: int, max_nesting: int) -> str | None:
    """The fast path. None for a value that needs a slower walk, to convert it or to find its fault."""
    if _is_plain([value], max_nesting):
        with suppress(ValueError):
            require_size(text := dumps(value), name, max_bytes)
            return text
    return None


def require_size(text: str, name: str, max_bytes: int) -> None:
    if (size := len(text) if text.isascii() else len(text.encode())) > max_bytes:
        raise TooLarge(f"{name} is {size:,} bytes as JSON; the limit is {max_bytes:,}")


def decode(data: bytes, name: str, max_bytes: int, max_nesting: int) -> tuple[Any, str]:
    """The value and its compact text, or `Invalid`."""
    try:
        value = json.loads(data.decode())
    except (ValueError, RecursionError):
        raise Invalid(f"{name} is not JSON") from None
    return value, encode(value, name, max_bytes=max_bytes, max_nesting=max_nesting)


def parse_large(data: bytearray) -> Any:
    """Of text that is known to be JSON. pydantic takes little over half the time, if it is loaded anyway."""
    if pydantic := sys.modules.get("pydantic_core"):
        with suppress(Exception):  # nested more deeply than it reads, or a skill's own older pydantic
            return pydantic.from_json(data)
    return json.loads(data)


def parse_or_none(data: bytes) -> Any:
    try:
        return json.loads(data)
    except (ValueError, RecursionError):
        return None


def storable(text: str) -> str:
    """Text that Postgres accepts: NUL and lone surrogates are written as escapes."""
    return text.replace("\0", "\\x00").encode(errors="backslashreplace").decode()


def shorten(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 1] + "…"


def abridge(text: str, length: int = 2000) -> str:
    """Cuts out the middle of a long message, whose point is usually at its start or its end."""
    return text if len(text) <= length else f"{text[: length // 2]}\n{text[1 - length // 2 :]}"


class _TooDeep(Exception):
    pass


def _is_plain(items: Iterable[Any], levels: int) -> bool:
    """Whether the items hold only JSON's own types, within `levels` of nesting."""
    for item in items:
        if (kind := type(item)) in _SCALARS:
            continue
        if kind is dict:
            for key in item:
                if type(key) is not str:
                    return False
        elif kind is not list:
            return False
        if levels == 0 or not _is_plain(item.values() if kind is dict else item, levels - 1):
            return False
    return True


def _check(value: Any, levels: int) -> None:
    if isinstance(value, str):
        _check_text(value)
    elif isinstance(value, dict | list | tuple):
        if levels == 0:
            raise _TooDeep
        keyed = isinstance(value, dict)
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if keyed:
                _check_key(key)
            try:
                _check(item, levels - 1)
            except NotJson as problem:
                problem.path.append(f".{shorten(storable(str(key)), 60)}" if keyed else f"[{key}]")
                raise
    elif isinstance(value, float):
        if not math.isfinite(value):
            raise NotJson(f"is {'NaN' if math.isnan(value) else 'infinite'}, which JSON cannot hold")
    elif isinstance(value, int):
        if abs(value) > _LARGEST_INTEGER:
            raise NotJson("is an integer of more than 4,300 digits")
    elif value is not None:
        raise value if isinstance(value, NotJson) else NotJson.of(value)


def _check_key(key: Any) -> None:
    if not isinstance(key, str):
        raise NotJson(f"has a key of type {type(key).__name__}; JSON keys are strings")
    _check_text(key)


def _check_text(text: str) -> None:
    if text.isascii():
        return
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise NotJson(f"holds a lone surrogate (U+{ord(text[error.start]):04X}), which is not text") from None
