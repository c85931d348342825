"""What callers send about sessions, requests and calls."""

from typing import Annotated, Any
from uuid import UUID

from pydantic import BaseModel, ConfigDict, Field

from skillyard.calls.requests import Scope
from skillyard.common.settings import Settings

MAX_WAIT_SECONDS = 300

Label = Annotated[str, Field(min_length=1, max_length=256, pattern=r"^[^\x00]*$")]
Wait = Annotated[float, Field(ge=0, le=MAX_WAIT_SECONDS, description="Seconds to wait for the end.")]


def room_for(json_bytes: int) -> int:
    """A body may spell its JSON at greater length than the limits count it: with spaces, or `\\u` escapes."""
    return 3 * json_bytes + 64 * 1024


def room_for_arguments(settings: Settings) -> int:
    return room_for(settings.max_arguments_bytes)


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid")


class NewSession(Strict):
    user_id: Label | None = None
    pins: dict[Label, Label] | None = Field(None, description="Exact versions, by skill.")
    actions: list[Label] | None = Field(None, description="Globs that narrow the key's actions.")


class Limits(Strict):
    session_id: UUID | None = None
    user_id: Label | None = None
    max_calls: int | None = Field(None, strict=True, ge=1, le=100_000, description="25 unless given.")
    max_depth: int | None = Field(None, strict=True, ge=1, le=20, description="3 unless given.")
    deadline_seconds: float | None = Field(
        None, strict=True, gt=0, le=30 * 86_400, description="For each root call; 3600 unless given."
    )

    def scope(self, request_id: UUID | None) -> Scope:
        return Scope(
            request_id, self.session_id, self.user_id, self.max_calls, self.max_depth, self.deadline_seconds
        )


class NewRequest(Limits):
    id: UUID | None = Field(None, description="Made by the client, so that sending this twice is harmless.")


class CallContext(Limits):
    request_id: UUID | None = Field(None, description="Without it, a request is opened.")
    idempotency_key: Label | None = None
    route_id: UUID | None = Field(None, description="The search that led to this, for the routing log.")
    wait: Wait = 30


class NewCall(CallContext):
    skill: str
    arguments: Any = Field(default_factory=dict)
    version: Label | None = None


class Approval(Strict):
    arguments: dict[str, Any] | None = Field(None, description="Replaces the arguments whole.")


class Denial(Strict):
    reason: str | None = Field(None, max_length=2000)


class Resolution(Strict):
    happened: bool = Field(strict=True)
    result: Any = None
