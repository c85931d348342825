"""Encodes a request's body, converting dates, models and the like to the JSON that pydantic reads back."""

import dataclasses
import sys
from collections.abc import Mapping, Set
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from pathlib import PurePath
from typing import Any
from uuid import UUID

from skillyard.errors import Invalid
from skillyard.sdk import jsonvalues

# This only stops cycles. The server enforces the real limit, which is at most 200.
_MAX_NESTING = 210
_WRITTEN_AS_TEXT = (date, time, timedelta, UUID, Decimal)


def encode_body(body: Any) -> bytes:
    """JSON, or `Invalid` with the place of the value that has no JSON form."""
    try:
        return _encode(body)
    except Invalid:
        pass  # Plain JSON is the common case, so it is tried before the slower conversion.
    try:
        return _encode(_convert(body, _MAX_NESTING))
    except Invalid as problem:
        raise type(problem)(str(problem).removeprefix("the body.")) from None


def _encode(body: Any) -> bytes:
    return jsonvalues.encode(body, "the body", max_bytes=sys.maxsize, max_nesting=_MAX_NESTING).encode()


def _convert(value: Any, levels: int) -> Any:
    """Converts what has one obvious JSON form, and leaves the rest for `_encode` to refuse."""
    if levels == 0:
        raise Invalid(f"A value holds itself, or is nested more than {_MAX_NESTING} levels deep.")
    levels -= 1
    if isinstance(value, Enum):
        return _convert(value.value, levels)
    if isinstance(value, Mapping):
        return {_convert_key(key): _convert(item, levels) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_convert(item, levels) for item in value]
    if isinstance(value, Set):
        # In a fixed order, so that a resend from another process has the same arguments.
        return sorted((_convert(item, levels) for item in value), key=repr)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {
            field.name: _convert(getattr(value, field.name), levels) for field in dataclasses.fields(value)
        }
    if isinstance(value, PurePath):
        return str(value)
    if isinstance(value, _WRITTEN_AS_TEXT):
        return _as_pydantic_writes(value)
    return _convert_pydantic(value, levels) if "pydantic" in sys.modules else value


def _convert_key(key: Any) -> Any:
    return _convert(key, 2) if isinstance(key, (Enum, PurePath, *_WRITTEN_AS_TEXT)) else key


def _convert_pydantic(value: Any, levels: int) -> Any:
    from pydantic import AnyUrl, BaseModel, Secret, SecretBytes, SecretStr

    if isinstance(value, SecretStr | SecretBytes | Secret):
        return _convert(value.get_secret_value(), levels)
    if isinstance(value, BaseModel):
        # Not in JSON mode, which would send asterisks for a secret and null for NaN.
        return _as_pydantic_writes(_convert(value.model_dump(by_alias=True, round_trip=True), levels))
    return str(value) if isinstance(value, AnyUrl) else value


def _as_pydantic_writes(value: Any) -> Any:
    from pydantic_core import to_jsonable_python

    try:
        return to_jsonable_python(value, inf_nan_mode="constants")
    except ValueError:
        return value
