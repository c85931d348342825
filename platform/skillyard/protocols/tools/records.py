"""What passes between a model and its tools."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self
from uuid import UUID

from skillyard.auth.keys import Key
from skillyard.calls.requests import Request
from skillyard.errors import Code
from skillyard.manifest.schemas import InputSchema
from skillyard.sdk.content import Block, text_block
from skillyard.sdk.jsonvalues import dumps
from skillyard.server.engine import Engine
from skillyard.store.records import Call


@dataclass(frozen=True, slots=True)
class Tool:
    name: str
    description: str
    input_schema: dict[str, Any]  # in a form that providers accept; shared, so never changed in place
    output_schema: dict[str, Any] | None = None
    read_only: bool = False
    idempotent: bool = False
    hot: bool = False


@dataclass(frozen=True, slots=True)
class Turn:
    """On whose behalf a model's calls run, and under which budget."""

    engine: Engine
    key: Key
    request: Request
    traceparent: str | None = None
    is_resend: bool = False  # its built-in tools were counted the first time
    route_id: UUID | None = None  # the search that led to its calls


@dataclass(frozen=True, slots=True)
class ToolCall:
    """One call as the model wrote it."""

    name: str
    arguments: Any
    id: str | None = None
    problem: str | None = None  # why it cannot be read as a call at all
    expects_text: bool = False  # its format sends arguments as a string
    route_id: UUID | None = None


@dataclass(frozen=True, slots=True)
class Answer:
    """What the model is told."""

    blocks: list[Block]
    value: Any = None  # the same as JSON, for formats that carry it apart from text
    is_error: bool = False  # there is no result, or none yet
    is_result: bool = False  # `value` is the skill's own, and not our words about it
    notes: tuple[str, ...] = ()
    call: Call | None = None
    output_schema: dict[str, Any] | None = None  # that of the skill that gave the result

    @classmethod
    def of(cls, value: Any, *, is_error: bool = False, call: Call | None = None) -> Self:
        return cls([text_block(dumps(value))], value, is_error, call=call)

    @classmethod
    def refusal(cls, code: Code, message: str) -> Self:
        error = {"code": code, "message": message, "retryable": False}
        return cls.of({"status": "rejected", "error": error}, is_error=True)

    @property
    def blocks_and_notes(self) -> list[Block]:
        return [*self.blocks, *map(text_block, self.notes)]


@dataclass(frozen=True)
class Builtin:
    """A tool that the orchestrator answers itself. Its name starts with `skillyard_`, which no skill's may.

    `run` gets checked arguments. It gives an answer, a call to wait for, or a skill to call in its place,
    or raises `Rejection`. It must keep to what `turn.key` and `turn.request` may see.
    """

    tool: Tool
    run: Callable[[Turn, Mapping[str, Any]], Awaitable[Answer | Call | ToolCall]]
    allowance: int | None = 25  # uses in one request; None only where each use is charged as a call
    repeats: int = 3  # of those, with the same arguments
    always_offered: bool = True
    passes_on: str | None = None  # a field that holds a skill's arguments: as text, admission reads it

    @cached_property
    def input(self) -> InputSchema:
        return InputSchema(self.tool.input_schema)
