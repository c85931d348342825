"""What the runtimes of existing tools share: a call's values, and honest words for a failure."""

import json
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from skillyard.errors import SkillError
from skillyard.manifest.placeholders import CONTEXT, Values
from skillyard.sdk.context import Context
from skillyard.sdk.jsonvalues import dumps
from skillyard_worker.isolation.excerpts import excerpt
from skillyard_worker.runtimes import ToolFailed

_QUOTED_LENGTH = 1500


class Tool:
    """An entry that is all manifest."""

    is_async = keeps_state = keeps_processes = False

    def __init__(self, bundle: str, manifest: dict[str, Any]) -> None:
        self.bundle = bundle
        self.execute: dict[str, Any] = manifest["execute"]
        self.effects: str = manifest["effects"]

    def prepare(self, arguments: dict[str, Any]) -> Callable[[Context], Any]:
        return partial(self.run, arguments=arguments)

    def run(self, ctx: Context, arguments: dict[str, Any]) -> Any:
        raise NotImplementedError

    def secrets(self, ctx: Context) -> dict[str, str]:
        """Those that are set."""
        names = (*self.execute["secrets"], *self.execute["optional_secrets"])
        return {name: value for name in names if (value := ctx.secret(name))}

    def values(self, ctx: Context, arguments: dict[str, Any]) -> dict[str, Any]:
        values = {
            "args": arguments,
            **{f"args.{name}": value for name, value in arguments.items()},
            **{f"secrets.{name}": value for name, value in self.secrets(ctx).items()},
            **{f"ctx.{name}": getattr(ctx, name) for name in CONTEXT},
        }
        return {name: value for name, value in values.items() if value is not None}

    def reported(self, message: str) -> Exception:
        """For a tool that says it failed, but not that it did nothing. That matters only if it has effects."""
        return SkillError(message) if self.effects == "none" else ToolFailed(message)


def quote(text: str, values: Values) -> str:
    """A tool's own words, cut short. Any of the values may be secret, so none is cut through."""
    return excerpt(text.strip(), _QUOTED_LENGTH, _texts(dict(values)))


def read_json(data: bytes) -> Any:
    """Raises ValueError."""
    try:
        value = json.loads(data.decode("utf-8-sig"))
        dumps(value).encode()  # Python reads NaN and half a surrogate pair, which no result can hold.
        return value
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)
