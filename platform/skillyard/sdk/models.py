"""JSON text for a skill's values, which may hold pydantic models. It never imports pydantic itself."""

import sys
from typing import Any

from skillyard.errors import Invalid, TooLarge
from skillyard.sdk import jsonvalues


def encode_with_models(value: Any, name: str, max_bytes: int, max_nesting: int) -> str:
    """As `jsonvalues.encode`, with models at any depth dumped as their schema describes them."""
    if pydantic := sys.modules.get("pydantic.main"):
        try:
            value = _dump(value, pydantic.BaseModel, max_nesting)
        except RecursionError:
            raise TooLarge(f"{name} is nested more than {max_nesting} levels deep") from None
        except ValueError as error:
            raise Invalid(f"{name} holds a model that is not JSON: {error}") from None
    return jsonvalues.encode(value, name, max_bytes=max_bytes, max_nesting=max_nesting)


def _dump(value: Any, model: Any, levels: int) -> Any:
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, dict | list | tuple) and levels == 0:
        raise RecursionError
    if isinstance(value, dict):
        return {key: _dump(item, model, levels - 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_dump(item, model, levels - 1) for item in value]
    return value.model_dump(mode="json", by_alias=True) if isinstance(value, model) else value
